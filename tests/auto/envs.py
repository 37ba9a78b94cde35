import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Target(gym.Env):
    """Ten steps of 1 - |action - 0.8 x| / unit, where x is drawn anew for each."""

    observation_space = spaces.Box(-1, 1, (1,))
    steps_taken = 0

    def __init__(self, bound=1.0, unit=1.0, seconds=0.0, length=10):
        self.action_space = spaces.Box(-bound, bound, (1,))
        self.unit, self.seconds, self.length = unit, seconds, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def observe(self):
        self.x = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.x

    def pay(self, action):
        return 1 - abs(float(action[0]) / self.unit - 0.8 * float(self.x[0]))

    def step(self, action):
        Target.steps_taken += 1
        time.sleep(self.seconds) if self.seconds else None
        reward, self.time = self.pay(action), self.time + 1
        return self.observe(), reward, False, self.time == self.length, {}


class Fuel(Target):
    def pay(self, action):
        return -abs(float(action[0]))


class Late(Target):
    """The target is that of two steps ago."""

    def reset(self, **keys):
        self.seen = [0.0, 0.0]
        return super().reset(**keys)

    def pay(self, action):
        self.seen.append(float(self.x[0]))
        return -abs(float(action[0]) - self.seen[-3])


class Told(Target):
    observation_space = spaces.Dict(x=Target.observation_space, note=spaces.Text(9))

    def observe(self):
        return {"x": super().observe(), "note": "hit it"}


class Chain(gym.Env):
    """A random walk almost never reaches the far end, which alone pays."""

    observation_space, action_space = spaces.Box(0, 40, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.place, self.time = max(0, self.place + 2 * int(action) - 1), self.time + 1
        has_arrived = self.place == 40
        return np.float32([self.place]), float(has_arrived), has_arrived, self.time == 50, {}
