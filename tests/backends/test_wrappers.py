"""Wrappers that belong to the task, and those that do not."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import ClipReward, NormalizeObservation

import lit_rl
from lit_rl.experiments.cli.main import main
from tests.quick_runs import quick_fit

CLIP = {"class_path": ClipReward, "init_args": {"max_reward": 0.5}}


class Doubles(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


class Shapes(Doubles):
    training_only = True


class Centres(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.mean, self.count = np.zeros(1, np.float32), 0

    def observation(self, observation):
        self.count += 1
        self.mean += (observation - self.mean) / self.count
        return observation - self.mean


class Smooths(gym.ObservationWrapper):
    mean = 0.0

    def observation(self, observation):
        self.mean = 0.99 * self.mean + 0.01 * observation
        return observation - self.mean


class SmoothsEachEpisode(Smooths):
    def reset(self, **keys):
        self.mean = 0.0
        return super().reset(**keys)


class Standardizes(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.mean, self.n_features = np.ones(1, np.float32), 1

    def observation(self, observation):
        return observation - self.mean


class Biases(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.noise_mean, self.step_count = 0.5, 0

    def observation(self, observation):
        self.step_count += 1
        return observation + self.noise_mean


class OnlyLogs(Centres):
    scales_by_statistics = False

    def observation(self, observation):
        super().observation(observation)
        return observation


@pytest.mark.parametrize(
    ("data", "trained", "scored"),
    [
        ({"wrappers": [CLIP]}, 2.5, 5),
        ({"wrappers": [Doubles, Shapes]}, 20, 10),
        ({"wrappers": [Doubles], "eval_wrappers": []}, 10, 5),
        ({"wrappers": [CLIP], "eval_wrappers": [CLIP]}, 2.5, 2.5),
    ],
)
def test_a_score_is_not_under_a_wrapper_that_only_helps_training(data, trained, scored):
    run, _ = quick_fit("Clock-v0", 32, data=data, eval_every=32)
    (row,) = run.metrics()
    assert (row["return_mean"], row["eval_return_mean"]) == (trained, scored)
    assert lit_rl.evaluate(run, 2)["return_mean"] == scored


def test_nor_under_one_that_the_envs_function_applies():
    def make():
        return Doubles(Shapes(ClipReward(gym.make("Clock-v0"), max_reward=0.5)))

    run, _ = quick_fit(make, 32, eval_every=32)
    assert (
        run.metrics()[0]["eval_return_mean"]
        == lit_rl.evaluate(run, 2, env=make)["return_mean"]
        == 10
    )
    assert lit_rl.evaluate(run, 2, env=make, wrappers=[Doubles])["return_mean"] == 20


def test_with_eval_wrappers_nothing_is_taken_out_of_the_envs_function():
    def make():
        return ClipReward(gym.make("Clock-v0"), max_reward=0.5)

    run, _ = quick_fit(make, 32, data={"eval_wrappers": []}, eval_every=32)
    assert run.metrics()[0]["eval_return_mean"] == 2.5
    assert lit_rl.evaluate(run, 2, env=make)["returns"] == [2.5, 2.5]


def test_such_a_wrapper_is_refused_where_evaluation_could_not_leave_it_out():
    with pytest.raises(lit_rl.InputError, match="eval_wrappers"):
        lit_rl.EnvDataModule("Clock-v0", wrappers=[CLIP], eval_on_training_envs=True)


@pytest.mark.parametrize(
    ("env", "data", "key"),
    [
        ("Clock-v0", {"wrappers": [NormalizeObservation]}, "observations"),
        ("Clock-v0", {"wrappers": [Centres], "collector": "torchrl"}, "observations"),
        ("Clock-v0", {"wrappers": [Smooths]}, "observations"),
        ("Clock-v0", {"wrappers": [gym.wrappers.NormalizeReward], "backend": "split"}, "rewards"),
        (lambda: NormalizeObservation(gym.make("Clock-v0")), {}, "observations"),
    ],
)
def test_running_statistics_are_refused_with_the_key_to_use(env, data, key):
    with pytest.raises(lit_rl.InputError, match=f"model.normalize.{key}"):
        quick_fit(env, data=data, run_dir="run")
    assert not Path("run").exists()


def test_check_and_a_resume_that_adds_them_refuse_them_too():
    wrappers = "--data.wrappers=[gymnasium.wrappers.NormalizeObservation]"
    with pytest.raises(SystemExit, match="2"):
        main(["check", "--config=ppo_default", wrappers])
    quick_fit(run_dir="run")
    with pytest.raises(lit_rl.InputError, match=r"model\.normalize\.rewards"):
        quick_fit(steps=128, run_dir="run", data={"wrappers": [gym.wrappers.NormalizeReward]})


def test_a_mean_that_is_fixed_or_lasts_an_episode_or_is_only_logged_is_no_fault():
    wrappers = [SmoothsEachEpisode, Standardizes, Biases, OnlyLogs]
    assert (
        quick_fit("Clock-v0", 32, data={"wrappers": wrappers})[0].metrics()[-1]["return_mean"] == 5
    )


def test_frozen_statistics_are_no_fault():
    def make():
        env = NormalizeObservation(gym.make("Clock-v0"))
        env.update_running_mean = False
        return env

    assert quick_fit(make)[0].metrics()[-1]["return_mean"] == 5
