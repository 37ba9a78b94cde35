"""One wild value does not end learning, and the unit of the rewards does not matter."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import lit_rl
from lit_rl.networks.normalizer import Normalizer, RewardScale
from tests.helpers import Watched, assert_same_weights, fit


class Sign(gym.Env):
    """Ten steps, each paying `unit` for the sign of the first number. Chance scores 5."""

    observation_space, action_space = Box(-np.inf, np.inf, (3,)), Discrete(2)

    def __init__(self, unit=1.0, wild=None, at=0, unpaid_steps=0):
        self.unit, self.wild, self.at, self.unpaid_steps, self.steps = (
            unit,
            wild,
            at,
            unpaid_steps,
            0,
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1, 3).astype(np.float32)
        return self.x, {}

    def step(self, action):
        self.steps += 1
        reward = self.unit * (action == (self.x[0] > 0)) * (self.steps > self.unpaid_steps)
        wild = self.wild if self.steps == self.at else None
        seen = self.reset()[0] + np.float32([1e6 * (wild == "observation"), 0, 0])
        return seen, -1e9 if wild == "reward" else reward, self.steps % 10 == 0, False, {}


@pytest.mark.parametrize(
    ("wild", "at", "unpaid_steps"),
    [
        ("observation", 5, 0),
        ("observation", 55, 0),
        ("reward", 5, 0),
        ("reward", 55, 0),
        ("reward", 5, 40),
    ],
)
def test_ppo_learns_after_an_outlier_in_every_env(wild, at, unpaid_steps):
    model = {"lr": 3e-3, "rollout_steps": 32, "epochs": 4, "minibatch_size": 128, "gamma": 0.5}
    data = {"num_envs": 8, "env_kwargs": {"wild": wild, "at": at, "unpaid_steps": unpaid_steps}}
    run, _ = fit(Sign, 4096, model=model, data=data)
    sound = {"at": 0, "unpaid_steps": 0}
    assert lit_rl.evaluate(run.last_checkpoint, env=Sign, env_kwargs=sound)["return_mean"] > 9


@pytest.mark.parametrize("normalize", [{}, {"rewards": True, "value_targets": False}], ids=str)
@pytest.mark.parametrize("unpaid_steps", [0, 70])
def test_the_unit_of_the_rewards_changes_no_weight(unpaid_steps, normalize):
    def trained(unit):
        data = {"env_kwargs": {"unit": unit, "unpaid_steps": unpaid_steps}}
        return fit(Sign, 512, model={"normalize": normalize}, data=data)[1].policy.network

    # Powers of two scale without rounding.
    expected = trained(1.0).state_dict()
    for unit in (2.0**-40, 2.0**30):
        assert_same_weights(trained(unit).state_dict(), expected)


@pytest.mark.parametrize("size", [1, 8, 100])
def test_statistics_pass_over_a_glitch_but_follow_a_new_range(size):
    normalizer, noise = Normalizer((2,)), torch.randn(5000, 2).double()
    noise[1010, 0] = 1e6
    noise[1500:, 1] *= 1e4
    for batch in noise.split(size):
        normalizer.update(batch)
    assert normalizer.std[0].item() == pytest.approx(1, abs=0.1)
    assert normalizer.std[1].item() == pytest.approx(1e4, rel=0.4)


def test_a_sensor_that_is_stuck_for_a_whole_batch_does_no_lasting_harm():
    normalizer, readings = Normalizer((1,)), torch.randn(100, 128, 1)
    readings[50] = -99_999
    for batch in readings:
        normalizer.update(batch)
    assert normalizer.std.item() == pytest.approx(2**0.5, abs=0.1)


def test_a_rare_feature_that_is_otherwise_constant_counts_in_full():
    normalizer, touches = Normalizer((1,)), torch.zeros(400, 1)
    touches[7] = 50
    normalizer.update(touches)
    assert normalizer.std.item() == pytest.approx(touches.std(correction=0).item())


def test_a_reward_that_keeps_coming_is_no_outlier():
    scale, rewards = RewardScale(), torch.tensor([[-0.5] * 9 + [1000.0]]).double()
    assert [scale.update_limit(rewards) and scale.limit for _ in range(6)] == [50] * 4 + [
        100_000
    ] * 2


class Prize(Sign):
    """Each step costs a little, and one step pays 100."""

    def step(self, action):
        seen, _, *rest = super().step(action)
        return seen, 100.0 if self.steps == 50 else -0.01, *rest


def test_a_rare_prize_is_learnt_as_it_is_and_leaves_the_scale_as_it_was():
    run, ppo = fit(Prize, 384, algorithm=Watched, model={"epochs": 1}, keep_every=128)
    assert [row["reward_max"] for row in run.metrics()] == pytest.approx([-0.01, 100, -0.01])
    assert run.metrics()[1]["advantage_max"] == pytest.approx(100, abs=0.5)
    samples, _ = ppo.seen[1]
    assert 1 < samples.value_target.max() < 10
    units = [lit_rl.load(x).value_scale.std for x in sorted(run.dir.glob("checkpoints/step-*"))]
    assert units[0] == units[1] == pytest.approx(units[2], rel=0.5)
