import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np


class Dial(gym.Env):
    """Its return follows from its arguments, so that a search's right answer is known."""

    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, x=0.0, noise=0.0, crashes=False, pause=0.0, note=""):
        self.x, self.noise, self.crashes, self.pause = x, noise, crashes, pause
        with Path("pids").open("a") as pids:
            print(os.getpid(), file=pids)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        time.sleep(self.pause)
        if self.crashes:
            print("the dial broke", flush=True)
            os._exit(3)
        reward = -((self.x - 3) ** 2) + self.noise * self.np_random.normal()
        return np.zeros(1, np.float32), reward, True, False, {"distance": abs(self.x - 3)}
