from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import lit_rl
from tests.envs import Clock
from tests.helpers import assert_same_weights, fit, slow, snapshot, weights


def test_the_cadence_does_not_change_training():
    data = {"wrappers": ["tests.envs.GlobalNoise"]}
    runs = [fit(steps=512, eval_every=x, eval_episodes=2, data=data)[0] for x in (0, 100, 300)]
    for run in runs[1:]:
        assert_same_weights(weights(run), weights(runs[0]))


def test_a_cadence_that_the_batch_does_not_divide_fires_every_time():
    run, _ = fit(
        "Clock-v0", 1100, eval_every=250, model={"rollout_steps": 10}, data={"num_envs": 6}
    )
    evaluated = [row["env_steps"] for row in run.metrics() if "eval_return_mean" in row]
    assert evaluated == [300, 540, 780, 1020, 1140]


def test_short_episodes_are_not_favoured():
    class ShortOrLong(Clock):
        def reset(self, *, seed=None, options=None):
            result = super().reset(seed=seed)
            self.terminal = self.np_random.choice([2, 50])
            if seed is not None:  # and not an episode that only fills the wait for the others
                lengths[seed] = self.terminal
            return result

    lengths = {}
    run, _ = fit(ShortOrLong, 1, data={"num_envs": 8})
    lengths.clear()
    assert lit_rl.evaluate(run, 20, env=ShortOrLong)["lengths"] == list(lengths.values())
    assert set(lengths.values()) == {2, 50}


def test_an_endless_episode_stops_at_the_cap_and_says_so(notices):
    run, _ = fit("Endless-v0", eval_every=1000, eval_max_steps=50, eval_episodes=3)
    assert run.metrics()[-1]["eval_return_mean"] == 50
    assert [x for x in notices.records if x.levelname == "WARNING" and " 50 " in x.message]
    assert lit_rl.evaluate(run, 1, max_steps=7)["lengths"] == [7]


def test_evaluation_has_its_own_env_arguments():
    data = {"env_kwargs": {"terminal": 2}, "eval_env_kwargs": {"terminal": 4}}
    run, _ = fit("Clock-v0", eval_every=1000, data=data)
    row = run.metrics()[-1]
    assert (row["return_mean"], row["eval_return_mean"]) == (2, 4)
    assert (row["info/time"], row["eval_info/time"]) == (2, 4)
    assert lit_rl.evaluate(run)["info"] == {"time": 4, "success": 1}


class Year(Clock):
    def step(self, action):
        _, _, is_over, *rest = super().step(action)
        return np.float32([0]), 100.0 * is_over, is_over, *rest


@pytest.mark.parametrize("has_limit", [True, False])
@pytest.mark.parametrize("usual_cap", [50, slow(30_000)])
def test_an_episode_that_is_known_to_end_is_played_to_its_end(has_limit, usual_cap, monkeypatch):
    if usual_cap == 50:
        monkeypatch.setattr("lit_rl.policy.playing.MAX_EPISODE_STEPS", usual_cap)
    length = usual_cap + 10
    limit = {
        "class_path": "gymnasium.wrappers.TimeLimit",
        "init_args": {"max_episode_steps": length},
    }
    steps, wrappers = (1, [limit]) if has_limit else (length, [])
    data = {"num_envs": 1, "wrappers": wrappers, "env_kwargs": {"terminal": length}}
    model = {"rollout_steps": steps, "minibatch_size": steps, "epochs": 1, "hidden_sizes": []}
    keys = {"data": data, "eval_every": steps, "eval_episodes": 1}
    run, _ = fit(f"{__name__}:Year", steps, model=model, **keys)
    assert run.metrics()[-1]["eval_return_mean"] == 100
    if wrappers:
        assert lit_rl.evaluate(run, 1)["return_mean"] == 100


class Terrain:
    """Its 256 copies start together. A step pays 0 in the first, rising to 1 in the last."""

    single_observation_space, single_action_space = Box(0, 1, (1,)), Discrete(2)
    num_envs = 256

    def reset(self, seed=None, options=None):
        self.time = 0
        return torch.zeros(256, 1), {}

    def step(self, action):
        self.time = (self.time + 1) % 10
        ended, pay = torch.full((256,), self.time == 0), torch.linspace(0, 1, 256)
        return torch.full((256, 1), self.time / 10), pay, ended & False, ended, {"pay": pay}


def on_terrain(data, **keys):
    model = {"rollout_steps": 4, "minibatch_size": 1024, "epochs": 1}
    return fit(Terrain, 1024 * 7, model=model, data={"num_envs": 256} | data, **keys)[0]


def test_means_cover_every_env_of_a_large_batch():
    run = on_terrain({}, eval_every=1024 * 7)
    row, returns = run.metrics()[-1], np.linspace(0, 10, 256)
    assert (row["return_mean"], row["eval_return_mean"]) == pytest.approx((5, 5))
    assert (row["return_std"], row["info/pay"]) == pytest.approx((returns.std(), 0.5))
    assert lit_rl.evaluate(run, 10, env=Terrain)["return_mean"] == pytest.approx(5, abs=0.5)


def test_evaluating_on_the_only_simulator_lets_training_episodes_end():
    rows = on_terrain({"eval_on_training_envs": True}, eval_every=1024).metrics()
    assert ["eval_return_mean" in row for row in rows] == [0, 0, 1, 0, 0, 1, 1]
    assert rows[-1]["episodes"] == 512
    assert rows[-1]["eval_return_mean"] == pytest.approx(5)


class FailsWhenScored(Clock):
    def __init__(self, scored=False):
        super().__init__(terminal=3)
        self.scored = scored

    def step(self, action):
        if self.scored and Path("broken").exists():
            raise ConnectionError("the simulator has gone")
        return super().step(action)


@pytest.mark.parametrize("eval_process", [False, slow(True)])
def test_a_last_evaluation_that_failed_is_played_by_the_next_launch(eval_process):
    keys = {"run_dir": "run", "eval_every": 1000, "eval_process": eval_process}
    keys["data"] = {"eval_env_kwargs": {"scored": True}}
    Path("broken").touch()
    with pytest.raises((ConnectionError, lit_rl.RunError)):
        fit(FailsWhenScored, **keys)
    Path("broken").unlink()
    run, _ = fit(FailsWhenScored, **keys)
    assert [row.get("eval_return_mean") for row in run.metrics()] == [None, 3]
    assert_same_weights(lit_rl.load(run.best_checkpoint).state_dict(), weights(run))
    before = snapshot(run)
    assert snapshot(fit(FailsWhenScored, **keys)[0]) == before


def test_a_loaded_policy_is_refused_with_what_to_give():
    with pytest.raises(lit_rl.InputError, match="run's path"):
        lit_rl.evaluate(fit()[1].policy, env="CartPole-v1")
