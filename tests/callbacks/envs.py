"""Envs for worker processes, which start quickly because this file imports no torch."""

from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Wage(gym.Env):
    """Each step earns `pay`, and leads to what `Walk` calls place 1."""

    observation_space = spaces.Dict(policy=spaces.Box(0, 1, (1,)))
    action_space = spaces.Discrete(2)
    pay = 1.0

    def reset(self, *, seed=None, options=None):
        return {"policy": np.float32([0])}, {}

    def step(self, action):
        return {"policy": np.float32([1])}, self.pay, True, False, {}

    def double(self, times=1):
        self.pay *= 2**times
        return self.pay


class BreaksOnce(Wage):
    def step(self, action):
        if self.pay == 12 and not Path("broke").exists():
            Path("broke").touch()
            raise OSError("the simulator has gone")
        return super().step(action)
