"""`data.restart_failed_envs`, with real workers that raise, die and hang."""

import os
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import lit_rl
from lit_rl.envs.backends import Backend
from lit_rl.envs.commands import Command
from lit_rl.envs.recipe import EnvRecipe
from lit_rl.policy.playing import play
from lit_rl.utils.errors import RunError
from tests.envs import Clock
from tests.jobs import helper_processes
from tests.quick_runs import quick_fit, warnings_in

RESTART = {"restart_failed_envs": True, "num_envs": 2}
FAULTS = {
    "ZeroDivisionError": lambda: 1 / 0,
    "SystemExit": lambda: sys.exit(0),
    "status 7": lambda: os._exit(7),
    "step_timeout": lambda: time.sleep(100),
    "NaN": lambda: ([0], np.nan, False, False, {}),
}


def failing(fault, indices, at=3):
    """These copies fail at this step of an episode, once each."""

    class Flaky(Clock):
        def __init__(self, env_index):
            super().__init__(terminal=5)
            self.mark = Path(f"failed-{env_index}") if env_index in indices else Path()

        def step(self, action):
            if self.time + 1 == at and not self.mark.exists():
                self.mark.touch()
                return fault()
            return super().step(action)

        def set_terminal(self, terminal):
            self.terminal = terminal

    return Flaky


@pytest.mark.parametrize("cause", FAULTS)
def test_only_the_failed_envs_episode_is_truncated(cause, notices):
    backend = Backend(step_timeout=2, restarts=True)
    with closing(backend.open(EnvRecipe(failing(FAULTS[cause], [1])), 2, 1)) as envs:
        envs.command(Command("set_terminal", (4,)))
        envs.reset([0, 1])
        *_, cut, _, _, _, last = [envs.step(np.zeros((2, 1), np.float32)) for _ in range(7)]
    assert cut.truncated.tolist() == cut.failed.tolist() == [False, True]
    assert (cut.terminated.tolist(), cut.reward.tolist()) == ([False, False], [1, 0])
    assert cut.next_observation["observation"].tolist() == [[3], [2]]
    assert cut.observation["observation"].tolist() == [[3], [0]]
    assert last.terminated.tolist() == [False, True]  # the new env got the earlier call
    assert cause in notices.text
    assert not helper_processes()


def test_failures_are_counted_and_an_evaluation_plays_its_episode_again(notices):
    env = failing(FAULTS["ZeroDivisionError"], [0, 1, 2])  # the last is one for evaluation
    keys = {"data": RESTART, "eval_every": 16, "eval_episodes": 1, "run_dir": "run"}
    quick_fit(env, 16, **keys)
    rows = quick_fit(env, 32, **keys)[0].metrics()
    assert Path("failed-2").exists()
    assert [(x["env_failures"], x["eval_return_min"]) for x in rows] == [(2, 5), (2, 5)]
    assert {(x["return_mean"], x["length_mean"]) for x in rows} == {(5, 5)}  # only whole episodes
    assert sorted("evaluation" in x for x in warnings_in(notices)[:3]) == [False, False, True]


def test_an_env_that_always_fails_ends_the_run():
    class Broken(Clock):
        def reset(self, *, seed=None, options=None):
            raise OSError("no licence")

    with pytest.raises(RunError, match=r"(?s) 10 .*no licence"):
        quick_fit(Broken, data=RESTART | {"num_envs": 1, "step_timeout": 1})


def test_bad_input_is_not_a_failure_to_outlive():
    with pytest.raises(lit_rl.InputError, match=r"observation.*\(2,\)"):
        quick_fit(
            failing(lambda: ([1, 2], 0, False, False, {}), [0]), data=RESTART | {"num_envs": 1}
        )
    for key, value in {"backend": "in_process", "collector": "torchrl"}.items():
        with pytest.raises(lit_rl.InputError, match=f"restart_failed_envs.*{key}"):
            quick_fit(data=RESTART | {key: value})


def test_a_slow_reset_is_named_as_one():
    class Slow(Clock):
        def reset(self, *, seed=None, options=None):
            time.sleep(2)

    with pytest.raises(RunError, match=r"0\.5 s.* reset"):
        quick_fit(Slow, data={"backend": "workers", "num_envs": 1, "step_timeout": 0.5})


def test_an_evaluation_seed_that_always_fails_gives_way_to_another():
    class Diverging(Clock):
        def reset(self, *, seed=None, options=None):
            self.is_doomed, self.terminal = seed == 7, 3
            return super().reset(seed=seed)

        def step(self, action):
            assert not self.is_doomed
            return super().step(action)

    policy = lit_rl.PPO().build_policy(Clock.observation_space, Clock.action_space)
    with closing(Backend(restarts=True).open(EnvRecipe(Diverging), 1, 1)) as envs:
        assert [episode.length for episode in play(policy, envs, [7], 9)] == [3]
