"""A user's network with a state, and the size of an off-policy batch."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import lit_rl
from tests.helpers import Batches, Watched, assert_same_weights, fit, weights

RECALL = "lit_rl.tasks:Recall-v0"


class Remembers(lit_rl.Network):
    memory_size = 16

    def __init__(self, spec):
        super().__init__()
        self.encoder = spec.encoder()
        self.cell = nn.GRUCell(self.encoder.width, self.memory_size)
        self.head = nn.Linear(self.memory_size, spec.outputs)

    def next_memory(self, observation, memory):
        return self.cell(self.encoder(observation), memory)

    def actor(self, observation):
        return self.head(observation["next_memory"])


class WithCritic(Remembers):
    def __init__(self, spec):
        super().__init__(spec)
        self.value = nn.Linear(self.memory_size, 1)

    def critic(self, observation):
        return self.value(observation["next_memory"])


def network(kind):
    return {"network": {"class_path": kind, "sequence_length": 8}}


def test_ppo_learns_from_the_memory_that_it_acted_with_and_solves_recall():
    model = network(WithCritic) | {"lr": 2e-2, "epochs": 4, "minibatch_size": 256}
    run, ppo = fit(RECALL, 10_000, algorithm=Watched, model=model, data={"num_envs": 16})
    for _, terms in ppo.seen[:: ppo.epochs]:
        assert terms["ratio"][0] == pytest.approx(1, abs=1e-4)
    assert lit_rl.evaluate(run.last_checkpoint, 100)["return_mean"] >= 0.95  # chance: 0.25


class Counts(lit_rl.Network):
    """Its memory is the number of observations of the episode so far."""

    memory_size = 1

    def __init__(self, spec):
        super().__init__()
        self.head = nn.Linear(1, spec.outputs)

    def next_memory(self, observation, memory):
        return memory + 1

    def actor(self, observation):
        return self.head(observation["next_memory"])


class Checks(lit_rl.OffPolicy):
    def loss(self, minibatch):
        network, wrong = self.policy.network, 0
        for seen in (minibatch.observation, minibatch.next_observation):
            wrong += (network.with_memory(seen)["next_memory"] != seen["observation"] + 1).sum()
        loss = network.actor(network.with_memory(minibatch.observation)).square().mean()
        follows = minibatch.observation["continues"].float().mean()
        return {"loss": loss, "wrong": wrong, "follows": follows}


@pytest.mark.parametrize("n_step", [1, 3])
def test_a_sequence_from_replay_has_the_memory_of_its_whole_episode(n_step):
    model = network(Counts) | {"normalize": {"observations": False}, "replay": {"n_step": n_step}}
    (row,) = fit("Clock-v0", algorithm=Checks, model=model)[0].metrics()
    assert row["wrong"] == 0
    assert row["follows"] == pytest.approx(7 / 8 * 4 / 5, abs=0.03)  # an episode has five steps


def test_dqn_resumes_exactly_and_acts_alike_in_act_act_batch_and_onnx():
    keys = {"algorithm": lit_rl.DQN, "model": network(Remembers) | {"epsilon_steps": 100}}
    unbroken, _ = fit("CartPole-v1", 256, **keys)
    fit("CartPole-v1", 128, run_dir="run", **keys)
    assert_same_weights(
        weights(fit("CartPole-v1", 256, run_dir="run", **keys)[0]), weights(unbroken)
    )
    one, batch = (lit_rl.load(unbroken.last_checkpoint) for _ in "12")
    session = onnxruntime.InferenceSession(lit_rl.export(unbroken.last_checkpoint))
    memory, actions = np.zeros((1, 16), np.float32), []
    for seen in np.random.default_rng(0).normal(size=(40, 1, 4)).astype(np.float32):
        exported, memory = session.run(None, {"observation": seen, "memory": memory})
        actions.append(one.act(seen[0]))
        assert actions[-1] == batch.act_batch(seen)[0] == exported[0]
    assert set(actions) == {0, 1}


class Forgets(lit_rl.OffPolicy):
    def loss(self, minibatch):
        return {"loss": self.policy.network.actor(minibatch.observation).square().mean()}


def test_a_loss_that_would_leave_the_memory_untrained_is_refused():
    with pytest.raises(lit_rl.InputError, match="with_memory"):
        fit(algorithm=Forgets, model=network(Remembers))


class WrongSize(WithCritic):
    def next_memory(self, observation, memory):
        return memory[:, :1]


@pytest.mark.parametrize(
    ("algorithm", "model", "named"),
    [
        (lit_rl.PPO, network(Remembers), "critic"),
        (lit_rl.PPO, network(WrongSize), "memory_size"),
        (lit_rl.PPO, network(WithCritic) | {"rollout_steps": 12}, "rollout_steps"),
        (lit_rl.DQN, network(Remembers) | {"batch_size": 12}, "batch_size"),
        (lit_rl.DQN, network(Remembers) | {"replay": {"prioritized": True}}, "prioritized"),
        (lit_rl.SAC, {"network": {"class_path": Remembers, "memory": "gru"}}, "built-in"),
    ],
)
def test_what_a_memory_cannot_work_with_is_refused_before_a_run_is_made(algorithm, model, named):
    env = "Pendulum-v1" if algorithm is lit_rl.SAC else "CartPole-v1"
    with pytest.raises(lit_rl.InputError, match=named):
        fit(env, algorithm=algorithm, model=model, run_dir="run")
    assert not lit_rl.Run("run").dir.exists()


@pytest.mark.parametrize(
    ("model", "envs", "steps"),
    [
        ({"updates_per_step": 2}, 4, 32),
        ({"updates_per_step": 0.01}, 4, 64),
        ({"updates_per_step": 0.25, "buffer_size": 400}, 4, 5),
        ({"updates_per_step": 40}, 8, 1),
        ({"updates_per_step": 0.5, "rollout_steps": 1}, 1, 1),
    ],
)
def test_an_off_policy_batch_has_many_steps_and_the_updates_that_they_earn(model, envs, steps):
    total = 3 * envs * steps
    dqn = lit_rl.DQN(learning_starts=total // 3, hidden_sizes=[4], compile=False, **model)
    fit(steps=total, model=dqn, data={"num_envs": envs}, callbacks=[batches := Batches()])
    assert [x.shape for x in batches.seen] == [torch.Size([envs, steps])] * 3
    assert dqn.updates == int(2 * envs * steps * dqn.updates_per_step)
