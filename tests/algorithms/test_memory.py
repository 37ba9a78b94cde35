"""Recurrent PPO."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch

import lit_rl
from lit_rl.algorithms.rollout import Rollout
from lit_rl.networks.memory import Memory
from lit_rl.utils.seeding import Stream, spawn_seed
from tests.helpers import Batches, Watched, fit, slow
from tests.onnx_checks import shaken

RECALL = "lit_rl.tasks:Recall-v0"


def remembering(kind="gru", shared=False, **model):
    network = {"memory": kind, "memory_size": 16, "sequence_length": 8, "shared": shared}
    return {"hidden_sizes": [16], "network": network} | model


@pytest.mark.parametrize(("kind", "layer"), [("gru", torch.nn.GRU), ("lstm", torch.nn.LSTM)])
def test_a_sequence_equals_torchs_own_layer_run_on_each_episode(kind, layer):
    memory, oracle, x = Memory(kind, 3, 5, sequence_length=6), layer(3, 5), torch.randn(12, 3)
    oracle.load_state_dict(
        {f"{name}_l0": weight for name, weight in memory.cell.state_dict().items()}
    )
    continues = torch.arange(12) != 4
    stored = (
        torch.randn(12, memory.state_width)
        * (torch.arange(12) % 6 > 0)[:, None]
        * continues[:, None]
    )
    x.requires_grad_()
    found = memory(x, stored, continues)[0][:, 3:]
    expected = torch.cat([oracle(part)[0] for part in x.split([4, 2, 6])])
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y[[3, 5]].sum(), x) for y in (found, expected))
    )


@pytest.mark.parametrize(
    ("env", "kwargs", "kind", "precision"),
    [
        ("Dice-v0", {}, "gru", "32-true"),
        ("Dice-v0", {}, "lstm", "bf16-mixed"),
        ("tests.space_envs:Everything", {}, "lstm", "32-true"),
        ("tests.space_envs:Legal", {"way": "info"}, "gru", "32-true"),
        (
            "tests.space_envs:Quiz",
            {"clue": "grey", "answer": "dict", "length": 5},
            "gru",
            "32-true",
        ),
    ],
    ids=str,
)
def test_the_first_ratio_is_1_with_episodes_that_end_in_mid_sequence(env, kwargs, kind, precision):
    model, data = remembering(kind, lr=0.01), {"env_kwargs": kwargs}
    _, ppo = fit(env, 384, algorithm=Watched, model=model, data=data, precision=precision)
    for samples, terms in ppo.seen[:: ppo.epochs]:
        assert not samples.observation["continues"].view(-1, 8)[:, 1:].all()
        assert terms["ratio"][0] == pytest.approx(1, abs=1e-5)
        assert terms["approx_kl"][0] < 1e-7 < terms["approx_kl"][1]


@pytest.mark.parametrize(("kind", "shared"), [("gru", False), ("lstm", True)])
def test_learning_sees_what_acting_saw_and_bootstraps_from_the_whole_episode(kind, shared):
    """Against a replay of each episode from its start, a step at a time."""
    batches, model = (
        Batches(),
        remembering(kind, shared, lr=1e-30, normalize={"observations": False}),
    )
    _, ppo = fit("Dice-v0", 256, model=model, data={"num_envs": 4}, callbacks=[batches])
    steps, network, expected = torch.cat(batches.seen, 1), ppo.policy.network, torch.zeros(3, 4, 64)
    for env, time in np.ndindex(4, 64):
        step = steps[env, time][None]
        if time == 0 or steps["next", "done"][env, time - 1]:
            memory = torch.zeros(1, ppo.policy.memory_width)
        seen = {"observation": step["observation"], "memory": memory}
        distribution, memory = network.distribution_and_memory(seen)
        after = network.value({"observation": step["next", "observation"], "memory": memory})
        log_prob = distribution.log_prob(step["action"])
        expected[:, env, time] = torch.cat([log_prob, network.value(seen), after]).detach()
    last = batches.seen[-1]
    assert (last["next", "truncated"] & ~last["next", "terminated"]).any()
    rollout = Rollout(last, ppo.policy, last["next", "reward"][..., 0])
    log_probs, values = rollout.log_probs_and_values()
    found = torch.stack([log_probs.view(4, 32), values, rollout.next_values(values)])
    torch.testing.assert_close(found, expected[..., 32:])


@pytest.mark.parametrize(
    ("kind", "scores"), [("gru", (0.95, 1)), slow("lstm", (0.95, 1)), (None, (0, 0.4))]
)
def test_recall_needs_memory(kind, scores):
    model = remembering(kind, lr=1e-2, epochs=4, minibatch_size=256)
    run, _ = fit(RECALL, 12_000 if kind else 4000, model=model, data={"num_envs": 16})
    assert (
        scores[0] <= lit_rl.evaluate(run.last_checkpoint, episodes=100)["return_mean"] <= scores[1]
    )


@pytest.mark.parametrize("kind", [slow("gru"), "lstm"])
def test_act_evaluate_and_onnx_carry_the_state_alike(kind):
    checkpoint = shaken(fit("Dice-v0", model=remembering(kind))[0])
    policy, env = lit_rl.load(checkpoint), gym.make("Dice-v0")
    session, returns = onnxruntime.InferenceSession(lit_rl.export(checkpoint, "a.onnx")), []
    for episode in range(5):
        observation, _ = env.reset(seed=spawn_seed(0, Stream.SCORING, episode))
        memory, ends = np.zeros((1, policy.memory_width // 2), np.float32), [False]  # the actor's
        policy.reset()
        returns.append(0)
        while not any(ends):
            exported, memory = session.run(
                None, {"observation": observation[None], "memory": memory}
            )
            np.testing.assert_allclose(action := policy.act(observation), exported[0], atol=1e-4)
            observation, reward, *ends, _ = env.step(action)
            returns[-1] += reward
    assert lit_rl.evaluate(checkpoint, 5)["returns"] == pytest.approx(returns, abs=1e-4)
    assert (policy.act(observation) != policy.act(observation)).any()


@pytest.mark.parametrize(
    ("model", "data", "expected"),
    [
        ({"rollout_steps": 12}, {}, "sequence_length"),
        (
            {"rollout_steps": 2**20, "network": {"memory": "lstm", "memory_size": 4096}},
            {},
            "would take about",
        ),
        ({}, {"collector": "torchrl"}, "collector fast"),
    ],
)
def test_what_memory_cannot_work_with_is_refused(model, data, expected):
    with pytest.raises(lit_rl.InputError, match=expected):
        fit(model=remembering(**model), data=data)
