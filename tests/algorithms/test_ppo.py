import math
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.modules import IndependentNormal, ProbabilisticActor
from torchrl.objectives import ClipPPOLoss

import lit_rl
from tests.helpers import Batches, Watched, fit, slow, untrained

RAW = {"normalize": {"observations": False, "value_targets": False}}


def minibatch_of(observation, action, old_log_prob, old_value, value_target, advantage):
    """A minibatch for PPO's loss, as docs/public.md lists it."""
    return SimpleNamespace(
        observation={"observation": observation},
        action=action,
        old_log_prob=old_log_prob,
        old_value=old_value,
        value_target=value_target,
        advantage=advantage,
    )


@pytest.mark.parametrize("value_clip", [None, 0.2])
def test_loss_and_gradient_equal_torchrls(value_clip):
    objective = {"entropy_coef": 0.02, "value_coef": 0.7, "value_clip": value_clip}
    ppo = untrained(lit_rl.PPO, Box(-1, 1, (5,)), Box(-1, 1, (3,)), objective=objective)
    network, observation, action = ppo.policy.network, torch.randn(200, 5), torch.randn(200, 3)
    with torch.no_grad():
        distribution, value = network({"observation": observation})
    old_log_prob = distribution.log_prob(action).detach() + 0.3 * torch.randn(200)
    old_value, target, advantage = value + 0.3 * torch.randn(200), *torch.randn(2, 200)

    def gaussian(observation):
        mean, log_std = network({"observation": observation})[0]
        return mean, log_std.exp().expand_as(mean)

    actor = ProbabilisticActor(
        TensorDictModule(gaussian, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=IndependentNormal,
        return_log_prob=True,
    )
    critic = TensorDictModule(
        lambda x: network({"observation": x})[1][:, None], ["observation"], ["state_value"]
    )
    options = {"entropy_coeff": 0.02, "critic_coeff": 0.7, "clip_value": value_clip}
    oracle = ClipPPOLoss(actor, critic, loss_critic_type="l2", functional=False, **options)
    columns = {"advantage": advantage, "value_target": target, "state_value": old_value}
    batch = {"observation": observation, "action": action, "action_log_prob": old_log_prob}
    theirs = oracle(TensorDict(batch | {k: v[:, None] for k, v in columns.items()}, [200]))
    expected = theirs["loss_objective"] + theirs["loss_critic"] + theirs["loss_entropy"]

    ours = ppo.loss(minibatch_of(observation, action, old_log_prob, old_value, target, advantage))
    assert 0.2 < ours["clip_fraction"] < 0.8
    torch.testing.assert_close(ours["policy_loss"], theirs["loss_objective"])
    torch.testing.assert_close(ours["loss"], expected)
    gradients = [torch.autograd.grad(x, list(ppo.parameters())) for x in (ours["loss"], expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("terminal", "expected"),
    # With V(t) = t and gamma 0.5, step t's error is 1.5 - 0.5 t; a terminal at 5 takes 2.5 more.
    [
        (None, [1.5 + 0.5 + 0.125 - 0.03125, 1.1875, 0.375, -0.25, -0.5]),
        (5, [1.9375, 0.875, -0.25, -1.5, -3]),
    ],
)
def test_a_time_out_bootstraps_from_the_final_observation(terminal, expected):
    class KnownCritic(Watched):
        def on_train_start(self):
            super().on_train_start()
            nn.init.ones_(self.policy.network.value_head.weight)

    advantages = {"gae_lambda": 1, "normalize": False}
    model = RAW | {"gamma": 0.5, "hidden_sizes": [], "rollout_steps": 15, "advantages": advantages}
    data = {"num_envs": 1, "env_kwargs": {"terminal": terminal}}
    _, ppo = fit("Clock-v0", 15, algorithm=KnownCritic, model=model, data=data)
    samples, _ = ppo.seen[0]
    assert samples.advantage.tolist() == pytest.approx(expected * 3)
    assert (samples.value_target - samples.advantage).tolist() == [0, 1, 2, 3, 4] * 3


@pytest.mark.parametrize(("terminal", "expected"), [(None, 5), (1, 1)])
@pytest.mark.parametrize("value_targets", [False, True])
def test_the_critic_learns_the_true_value(terminal, expected, value_targets):
    def without_the_time(env):
        return gym.wrappers.TransformObservation(env, np.zeros_like, None)

    model = {"gamma": 0.8, "lr": 1e-2, "epochs": 4, "normalize": {"value_targets": value_targets}}
    data = {"env_kwargs": {"terminal": terminal}, "wrappers": [without_the_time]}
    run, _ = fit("Clock-v0", 3000, model=model, data=data)
    assert run.metrics()[-1]["value_mean"] == pytest.approx(expected, rel=0.1)


def test_a_rollout_of_65_trains_on_every_sample_without_nan():
    class Counting(lit_rl.PPO):
        def loss(self, minibatch):
            seen.append(minibatch.observation["observation"])
            return super().loss(minibatch)

    seen = []
    model = {"rollout_steps": 65, "minibatch_size": 64, "epochs": 1}
    run, ppo = fit(steps=65, algorithm=Counting, model=model, data={"num_envs": 1})
    assert [len(minibatch) for minibatch in seen] == [64, 64]
    assert len(torch.cat(seen).unique(dim=0)) == 65
    assert math.isfinite(run.metrics()[0]["loss"])
    assert all(weight.isfinite().all() for weight in ppo.parameters())


def test_a_batch_of_one_sample_has_no_nan():
    run, ppo = fit(steps=3, model={"rollout_steps": 1}, data={"num_envs": 1})
    assert all(math.isfinite(row["loss"]) for row in run.metrics())
    assert all(weight.isfinite().all() for weight in ppo.parameters())


class WithDropout(lit_rl.Network):
    """It notes each output of its actor."""

    def __init__(self, spec):
        super().__init__()
        encoder, head = spec.encoder(), nn.Linear(16, spec.outputs)
        head.weight.data *= 0.01
        self.layers = nn.Sequential(encoder, nn.Linear(encoder.width, 16), nn.Dropout(0.5), head)
        self.outputs = []

    def actor(self, observation):
        self.outputs.append(self.layers(observation))
        return self.outputs[-1]


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_the_first_minibatchs_ratio_is_one(env):
    class Noting(Watched):
        def on_train_batch_start(self, *_):
            acted.append(torch.stack(self.policy.network.outputs[-32:], dim=1).flatten(0, 1))

        def optimize(self, samples, *arguments, **keywords):
            if len(learnt) < len(acted):
                learnt.append(self.policy.network.actor(samples.observation))
            return super().optimize(samples, *arguments, **keywords)

    acted, learnt = [], []
    _, ppo = fit(env, 640, algorithm=Noting, model={"lr": 0.01, "network": WithDropout})
    torch.testing.assert_close(learnt[1:], acted[1:])
    # The first batch sets the normaliser up, while the policy barely depends on its input.
    torch.testing.assert_close(learnt[0], acted[0], atol=0.1, rtol=0)
    for _, terms in ppo.seen[:: ppo.epochs]:
        assert terms["ratio"][0].item() == pytest.approx(1, abs=1e-6)
        assert abs(terms["approx_kl"][0]) < 1e-7 < terms["approx_kl"][1]


def test_the_kl_limit_ends_a_batch_early():
    limited, _ = fit(model={"lr": 0.01, "epochs": 10, "target_kl": 1e-6})
    free, _ = fit(model={"lr": 0.01, "epochs": 10})
    assert [(row["epochs"], row["updates"]) for row in limited.metrics()] == [(1, 2), (1, 4)]
    assert [(row["epochs"], row["updates"]) for row in free.metrics()] == [(10, 20), (10, 40)]


@pytest.mark.parametrize("recompute", [False, True])
def test_advantages_are_recomputed_and_normalised_on_request(recompute):
    _, ppo = fit(steps=1, algorithm=Watched, model={"advantages": {"recompute": recompute}})
    first, second = (samples.advantage for samples, _ in ppo.seen)
    assert torch.equal(first, second) != recompute
    assert [second.mean(), second.std(correction=0)] == pytest.approx([0, 1], abs=1e-5)


def test_rewards_are_scaled_by_the_spread_of_discounted_sums():
    model = {"gamma": 0.5, "rollout_steps": 6, "normalize": {"rewards": True}}
    run, _ = fit("Clock-v0", 120, model=model)
    spread = np.std([1, 1.5, 1.75, 1.875, 1.9375])
    assert run.metrics()[-1]["reward_mean"] == pytest.approx(1 / spread)
    assert run.metrics()[-1]["return_mean"] == 5
    assert lit_rl.load(run.last_checkpoint).reward_scale.std.item() == pytest.approx(spread)


def test_returns_that_barely_vary_are_not_magnified():
    def with_noise(env):
        return gym.wrappers.TransformObservation(env, lambda x: x + np.random.rand(1), None)

    data = {"env_kwargs": {"terminal": 1}, "wrappers": [with_noise]}
    run, ppo = fit("Clock-v0", algorithm=Watched, data=data)
    samples, _ = ppo.seen[-1]
    assert samples.value_target.tolist() == pytest.approx([100] * 128)  # each return is 1
    assert run.metrics()[-1]["value_loss"] < 1e5


def test_the_saved_normaliser_has_seen_each_observation_once():
    run, _ = fit(steps=384, callbacks=[spy := Batches()])
    seen = torch.cat(spy.seen)["observation"].flatten(0, 1).double()
    moments = lit_rl.load(run.last_checkpoint).normalizers[0].moments
    torch.testing.assert_close(tuple(moments), (384, seen.mean(0), seen.var(0, correction=0)))


def test_the_learning_rate_warms_up_and_falls():
    optimizer = {"warmup_steps": 256, "final_lr_factor": 0.2, "decay_steps": 512}
    run, _ = fit(steps=768, model={"lr": 0.01, "optimizer": optimizer})
    expected = [0.005, 0.01, 0.01, 0.006, 0.002, 0.002]
    assert [row["lr"] for row in run.metrics()] == pytest.approx(expected)


@pytest.mark.parametrize("collector", ["fast", slow("torchrl")])
@pytest.mark.parametrize(("env", "good"), [("Aim-v0", -0.1), ("Corridor-v0", 0.99)])
def test_it_learns(env, good, collector):
    run, _ = fit(env, 3000, model={"lr": 2e-3, "epochs": 4}, data={"collector": collector})
    assert lit_rl.evaluate(run.last_checkpoint)["return_mean"] > good


def test_the_bounds_penalty_counts_only_bounded_means_outside_their_bounds():
    low, high = np.float32([0, -3, -np.inf]), np.float32([10, 3, np.inf])
    ppo = untrained(lit_rl.PPO, Box(-1, 1, (1,)), Box(low, high), objective={"bounds_coef": 0.1})
    ppo.policy.network.action_head.mean.bias.data.copy_(torch.tensor([-3, 0.9, 7]))
    terms = ppo.loss(minibatch_of(torch.zeros(4, 1), torch.zeros(4, 3), *torch.zeros(4, 4)))
    assert terms["bounds_loss"].item() == pytest.approx(4)
    rest = terms["policy_loss"] + terms["value_loss"] / 4
    assert terms["loss"].item() == pytest.approx(rest.item() + 0.4)


OWN_CRITIC = {"critic_hidden_sizes": [7, 9], "critic_activation": "elu", "layer_norm": True}


@pytest.mark.parametrize(
    "network",
    [{}, {"memory": "lstm"}, {"class_path": "tests.networks_of_users.OnlyActor"}],
    ids=str,
)
def test_the_critic_has_layers_of_its_own(network):
    run, _ = fit(model={"network": OWN_CRITIC | network})
    loaded = lit_rl.load(run).network
    critic = loaded.built_in_critic[1] if "class_path" in network else loaded.critic
    assert list(map(type, critic)) == [nn.Linear, nn.LayerNorm, nn.ELU] * 2
    assert [layer.out_features for layer in critic[::3]] == [7, 9]
    with pytest.raises(lit_rl.InputError, match=r"critic_activation.*elu"):
        fit(model={"network": OWN_CRITIC | network | {"critic_activation": None}}, init_from=run)


@pytest.mark.parametrize("key", OWN_CRITIC)
@pytest.mark.parametrize(
    "network", [{"shared": True}, {"class_path": "tests.networks_of_users.OnlyCritic"}]
)
def test_a_key_for_a_critic_that_is_not_there_is_refused(key, network):
    with pytest.raises(lit_rl.InputError, match=f"model.network.{key}"):
        fit(model={"network": {key: OWN_CRITIC[key]} | network})


def test_no_feature_is_divided_by_less_than_the_least_standard_deviation():
    model, spy = {"normalize": {"min_std": 0.3}}, Batches()
    run, ppo = fit(steps=128, algorithm=Watched, model=model, callbacks=[spy])
    seen, found = (
        spy.seen[0]["observation"].flatten(0, 1),
        ppo.seen[0][0].observation["observation"],
    )
    std = seen.std(0, correction=0)
    assert std.min() < 0.3 < std.max()
    least = 0.3 * (seen.amax(0) - seen.amin(0)).clamp(max=1)
    assert (least > std).any()
    torch.testing.assert_close(found, (seen - seen.mean(0)) / std.maximum(least))
    with pytest.raises(lit_rl.InputError, match="min_std"):
        fit(init_from=run)
