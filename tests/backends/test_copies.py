"""Copies of an env may be one object, may differ, or may need to know which they are."""

import itertools
import re
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import lit_rl
from lit_rl.experiments.cli.main import main
from tests.envs import Client, Clock, Dice, Differs
from tests.jobs import run_job, write_config
from tests.quick_runs import quick_fit


@pytest.mark.parametrize(
    "wrap", [lambda env: env, partial(gym.wrappers.TimeLimit, max_episode_steps=5)]
)
@pytest.mark.parametrize(("num_envs", "eval_every"), [(2, 0), (1, 100)])
def test_one_object_for_two_copies_is_refused(wrap, num_envs, eval_every):
    env = Clock()
    with pytest.raises(lit_rl.InputError, match=r"data\.num_envs"):
        quick_fit(lambda: wrap(env), data={"num_envs": num_envs}, eval_every=eval_every)
    run, _ = quick_fit(lambda: wrap(env), 8, data={"num_envs": 1})
    assert lit_rl.evaluate(run, 1, env=lambda: env, max_steps=3)["lengths"] == [3]


@pytest.mark.parametrize("backend", ["in_process", "workers"])
@pytest.mark.parametrize(
    ("name", "other"), [("action_space", Box(-2, 2, (2,))), ("observation_space", Discrete(3))]
)
def test_copies_with_other_spaces_are_refused(backend, name, other):
    kwargs = {"name": name, "spaces": [getattr(Dice, name), other]}
    with pytest.raises(lit_rl.InputError, match=re.escape(str(other))):
        quick_fit(partial(Differs, **kwargs), data={"backend": backend, "num_envs": 2})


def test_the_bounds_of_observations_may_differ_between_copies_and_in_evaluation():
    tops = itertools.count(10)

    def make():
        env = gym.wrappers.TimeLimit(Dice(), 5)
        env.observation_space = Box(-(top := next(tops)), top, (3,))
        return env

    run, _ = quick_fit(make, eval_every=32, eval_episodes=1)
    assert "eval_return_mean" in run.metrics()[-1]
    assert len(lit_rl.evaluate(run, 2, env=make)["returns"]) == 2


gym.register("Client-v0", Client)


def used_indices():
    return sorted(int(path.name.removeprefix("used-")) for path in Path().glob("used-*"))


@pytest.mark.parametrize(
    ("env", "data"),
    [
        ("Client-v0", {}),
        (Client, {"backend": "workers", "num_workers": 2}),
        (Client, {"collector": "torchrl"}),
    ],
)
def test_each_open_copy_has_its_own_index(env, data):
    quick_fit(env, 32, data=data, eval_every=32, eval_episodes=2)
    assert used_indices() == [0, 1, 2, 3, 4, 5]


def test_ranks_have_their_own_indices_too():
    env = "tests.envs:Client"
    run_job(write_config(env=env, trainer={"devices": 2}, total_steps=128))
    assert used_indices() == [*range(8), 8, 9, 12]


@pytest.mark.parametrize(
    ("env", "kwargs"), [(partial(Client, env_index=7), {}), (Client, {"env_index": 7})]
)
def test_an_index_that_the_user_gives_is_kept(env, kwargs):
    quick_fit(env, 8, data={"num_envs": 1, "env_kwargs": kwargs})
    assert used_indices() == [7]


def test_an_env_that_allows_no_further_copy_names_the_remedy():
    with pytest.raises(lit_rl.InputError, match="eval_every"):
        quick_fit(partial(Client, env_index=0), data={"num_envs": 1}, eval_every=100)


class SharesAWorld(Clock):
    world = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.world[:] = self.np_random.random()
        return self.world, {}

    def step(self, action):
        return self.world, *super().step(action)[1:]


@pytest.mark.parametrize(
    ("env", "warns"),
    [
        ("tests.backends.test_copies:SharesAWorld", True),
        ("Dice-v0", False),
        ("Unrepeatable-v0", False),
    ],
)
def test_check_notices_a_shared_simulator(env, warns, capsys):
    limit = "{class_path: gymnasium.wrappers.TimeLimit, init_args: {max_episode_steps: 4}}"
    main(["check", "--config=ppo_default", f"--data.env={env}", f"--data.wrappers=[{limit}]"])
    assert ("share a simulator" in capsys.readouterr().out) == warns
