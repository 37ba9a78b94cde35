"""Copies that stay at an episode's end are refused. Episodes that are really short are not."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import EnvBase

import lit_rl
from tests.helpers import slow
from tests.quick_runs import quick_fit


class Simulator:
    """`ends` says which copies terminate, and `restarts` which of those the step resets."""

    single_observation_space, single_action_space = spaces.Box(0, np.inf, (1,)), spaces.Discrete(2)

    def __init__(self, num_envs, ends, restarts=lambda env: True, mode=None):
        self.num_envs, self.ends, self.restarts, self.steps = num_envs, ends, restarts, 0
        self.metadata = {"autoreset_mode": mode}

    def reset(self, seed=None, options=None):
        if options is None:
            self.time, self.place = torch.zeros(2, self.num_envs)
        else:
            options.get("reset_mask")
        return self.time[:, None], {}

    def step(self, action):
        self.time, self.place = self.time + 1, self.place + 2 * action - 1
        self.steps, self.action = self.steps + 1, action
        ends = self.ends(self)
        self.time[rows := ends & self.restarts(self)] = 0
        self.place[rows] = 0
        return self.time[:, None], ends.float(), ends, ends & False, {}


def after(steps):
    return lambda env: env.time >= steps


def never(env):
    return False


STUCK = {
    "undeclared": {"ends": after(5), "restarts": never},
    **{
        mode: {"ends": after(5), "restarts": never, "mode": mode}
        for mode in ("SameStep", "NextStep", "Disabled")
    },
    "wanders back": {"ends": lambda env: env.place.abs() >= 3, "restarts": never},
    "one copy, late": {
        "ends": after(5),
        "restarts": lambda env: torch.arange(env.num_envs) + (env.steps < 200) > 0,
    },
    "some end at once": {
        "ends": lambda env: env.time > 5 * (torch.arange(env.num_envs) % 2),
        "restarts": never,
    },
}
SHORT = {
    "bandit": after(1),
    "cards": lambda env: torch.rand(env.num_envs) < 0.7,
    "may quit": lambda env: (env.action == 0) | (env.time == 9),
}
MODEL = {"rollout_steps": 32, "epochs": 1, "minibatch_size": 4096, "hidden_sizes": [4], "lr": 0.3}


@pytest.mark.parametrize("kind", STUCK)
def test_an_end_that_stays_set_is_refused(kind):
    with pytest.raises(lit_rl.InputError, match="reset_mask"):
        quick_fit(lambda num_envs: Simulator(num_envs, **STUCK[kind]), 1024, model=MODEL)


@pytest.mark.parametrize(
    ("kind", "num_envs"),
    [*((kind, 4) for kind in SHORT), ("cards", 64), slow("bandit", 64), slow("may quit", 64)],
)
def test_episodes_of_one_step_are_not(kind, num_envs):
    def make(num_envs):
        return Simulator(num_envs, SHORT[kind])

    run, _ = quick_fit(make, 512 * num_envs, model=MODEL, data={"num_envs": num_envs})
    assert run.metrics()[-1]["length_mean"] < 2


@pytest.mark.parametrize("collector", ["fast", "torchrl"])
def test_a_torchrl_env_whose_reset_leaves_its_clock(collector):
    class Stuck(EnvBase):
        def __init__(self, num_envs):
            super().__init__(batch_size=[num_envs])
            self.time, column = torch.zeros(num_envs, 1), (num_envs, 1)
            self.observation_spec = Composite(observation=Unbounded(column), shape=[num_envs])
            self.action_spec, self.reward_spec = Bounded(-1, 1, column), Unbounded(column)

        def _reset(self, _):
            return TensorDict(observation=self.time * 0, batch_size=self.batch_size)

        def _step(self, _):
            self.time = self.time + 1
            outcome = {"observation": self.time, "reward": self.time * 0, "done": self.time >= 5}
            return TensorDict(outcome, self.batch_size)

        def _set_seed(self, seed):
            pass

    with pytest.raises(lit_rl.InputError, match="_reset"):
        quick_fit(Stuck, 256, data={"collector": collector})
