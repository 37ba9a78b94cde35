"""Held noise for PPO, the bonus for unusual observations, and wide bounds."""

import math
from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
from lightning import Callback
from scipy import stats
from torch import nn

import lit_rl
from lit_rl.algorithms.novelty import novelty
from lit_rl.networks.action_range import size_correlation
from lit_rl.networks.distributions import ILLEGAL, Categorical, Gaussian, Hybrid
from tests.agent_envs import Signal
from tests.auto.envs import Chain, Fuel, Target
from tests.helpers import (
    Batches,
    assert_compiled_equals_eager,
    assert_same_weights,
    curve,
    fit,
    weights,
)

BOTH = {"exploration": {"max_hold": 8, "bonus": 1.0}}


def test_given_noise_inverts_the_cumulative_distribution():
    noise = torch.tensor([[0.0, 0.0], [0.3, 0.24], [0.975, 0.26], [0.5, 1.0]])
    logits = torch.tensor([ILLEGAL, 0, math.log(3), ILLEGAL]).expand(4, 1, 4)
    policy = Hybrid(Gaussian(torch.ones(4, 1), torch.tensor([math.log(2)])), Categorical(logits))
    numbers, choices = policy.sample(noise).T
    assert numbers[0].isfinite()
    assert numbers[1:].tolist() == pytest.approx(stats.norm(1, 2).ppf(noise[1:, 0]), abs=1e-4)
    assert choices.tolist() == [1, 1, 2, 2]


@pytest.mark.parametrize(("max_hold", "low", "high"), [(1, -0.1, 0.1), (16, 0.5, 0.8)])
def test_ppo_holds_its_noise_and_keeps_its_spread(max_hold, low, high):
    model = {"exploration": {"max_hold": max_hold}, "rollout_steps": 1000, "epochs": 1}
    fit(partial(Target, length=999), 1, model=model, callbacks=[batches := Batches()])
    action = batches.seen[0]["action"][..., 0]
    assert low < np.corrcoef(action[:, 1:].flatten(), action[:, :-1].flatten())[0, 1] < high
    assert action.std() == pytest.approx(math.exp(-0.5), rel=0.15)


def test_novelty_is_from_the_third_nearest_reference():
    references = torch.tensor([[0.0, 0], [3, 4], [6, 8], [0, 1]])
    found = novelty(torch.tensor([[0.0, 0], [6, 8]]), references)
    assert found.tolist() == pytest.approx([math.log(6), math.log1p(math.hypot(6, 7))])


def test_the_bonus_fades_by_half_of_the_budget():
    class Weights(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            seen.append(module.novelty_bonus.weight)

    seen = []
    fit(Chain, 8 * 128, model={"exploration": {"bonus": 2.0}}, callbacks=[Weights()])
    assert seen == [2, 1.5, 1, 0.5, 0, 0, 0, 0]


@pytest.mark.parametrize(("env", "weight"), [(Target, 0), (Fuel, 1), (Chain, 1)])
def test_there_is_no_bonus_where_rewards_are_a_guide(env, weight):
    assert fit(env, 128, model={"exploration": {"bonus": 1.0}})[1].novelty_bonus.weight == weight


@pytest.mark.parametrize(("bonus", "score"), [(0.0, 0), (1.0, 1)])
def test_only_with_the_bonus_does_ppo_find_a_far_reward(bonus, score):
    model = {"exploration": {"bonus": bonus}, "lr": 3e-3, "minibatch_size": 128, "epochs": 4}
    run, _ = fit(Chain, 10_000, model=model, data={"num_envs": 8})
    assert max(row.get("reward_max", 0) for row in run.metrics()) == score


def test_sacs_bonus_is_centred_and_favours_what_is_rare():
    _, sac = fit(
        Chain,
        400,
        algorithm=lit_rl.SAC,
        model={"exploration": {"bonus": 1.0, "bonus_steps": 10**6}},
    )
    drawn, _ = sac.replay_buffer.sample(64, 8, 1.0)
    samples = sac._prepared(drawn)
    assert samples.reward.mean() == pytest.approx(0, abs=1e-6)
    assert samples.reward.std() == pytest.approx(0.1, rel=0.01)
    assert samples.reward[samples.next_observation["observation"].argmax()] > 0


@pytest.mark.parametrize("algorithm", [lit_rl.PPO, lit_rl.SAC])
def test_it_resumes_exactly(algorithm):
    class Stop(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            trainer.should_stop |= module.env_steps >= 128

    train = partial(fit, "lit_rl.tasks:Parking-v0", 512, algorithm=algorithm, model=BOTH)
    whole, _ = train()
    train(run_dir="parts", callbacks=[Stop()])
    resumed, _ = train(run_dir="parts")
    assert curve(resumed) == curve(whole)
    assert_same_weights(weights(resumed), weights(whole))


def test_it_compiles(notices, inductor_only_with_all):
    assert_compiled_equals_eager(notices, partial(Target, 100), 1024, model=BOTH)


class OwnDistribution(lit_rl.Network):
    def __init__(self, spec):
        super().__init__()
        self.layer = nn.Linear(1, 1)

    def actor(self, observation):
        return torch.distributions.Normal(self.layer(observation["observation"]), 1)


def test_it_is_refused_where_it_would_do_nothing():
    with pytest.raises(lit_rl.InputError, match="gives a tensor"):
        fit(Target, model=BOTH | {"network": {"class_path": OwnDistribution}})
    with pytest.raises(lit_rl.InputError, match="one agent"):
        fit(Signal, model=BOTH)


@pytest.mark.parametrize("noise", [0.0, 0.1, 0.3, 1.0])
def test_the_size_correlation_is_spearmans(noise):
    actions = torch.randn(500, 3)
    rewards = (-actions.norm(dim=1) + noise * torch.randn(500)).round(decimals=1)
    expected = stats.spearmanr(actions.norm(dim=1), rewards).statistic
    assert size_correlation(actions, rewards) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("bound", "unit"), [(100, 1), (10_000, 1), (100, 100)])
def test_ppo_learns_whether_or_not_wide_bounds_are_meant(bound, unit):
    env = partial(Target, bound, unit)
    model = {"lr": 2e-3, "gamma": 0.5, "epochs": 4, "rollout_steps": 64}
    run, ppo = fit(env, 6000, model=model)
    assert (ppo.policy.action_range.factor == 1) == (unit == bound)
    assert lit_rl.evaluate(run.last_checkpoint, env=env)["return_mean"] > 8.5
    if (bound, unit) == (100, 1):
        x = np.float32([[0.5]])
        exported = onnxruntime.InferenceSession(lit_rl.export(run.last_checkpoint, "a.onnx"))
        action = exported.run(None, {"observation": x})[0][0]
        assert action == pytest.approx(lit_rl.load(run.last_checkpoint).act(x[0]), abs=1e-4)


def test_a_mere_cost_of_effort_leaves_the_whole_range():
    run, ppo = fit(partial(Fuel, 100), 1500)
    assert ppo.policy.action_range.factor == 1
    assert run.metrics()[-1]["updates"] > 0
