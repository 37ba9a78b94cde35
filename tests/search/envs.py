import os
import resource
import signal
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


class Unlucky(Dial):
    """Each step takes the first line out of the file `faults`, and suffers that."""

    def step(self, action):
        fault, *later = Path("faults").read_text().splitlines() or [""]
        Path("faults").write_text("\n".join(later))
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "memory":
            np.zeros(2**60, np.uint8)
        if fault == "disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        return super().step(action)


class FailsAtTheEnd(Dial):
    """As an evaluation env, it fails after its first episode while the file `broken` exists."""

    def __init__(self, x=0.0, is_scored=False):
        super().__init__(x)
        self.is_scored = is_scored

    def step(self, action):
        if self.is_scored and Path("scored").exists() and Path("broken").exists():
            raise ConnectionError("the judge has gone")
        if self.is_scored:
            Path("scored").touch()
        return super().step(action)


class Guarded(Dial):
    """It works only with its secrets."""

    def __init__(self, x=0.0, api_key="", url=""):
        super().__init__(x)
        if not (api_key.endswith("SECRET") and api_key in url):
            raise ValueError("Access denied")
