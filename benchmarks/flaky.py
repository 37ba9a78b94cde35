"""Envs that fail: when they are told to, or by chance. Workers import this without torch."""

import os
import random
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

CRASHES = ("raise", "exit", "nan", "die")


class CrashOnRequest(gym.Wrapper):
    """The copy whose index names a file `crash-N` in the working folder fails as the file says."""

    def __init__(self, id: str, env_index: int) -> None:
        super().__init__(gym.make(id))
        self._request = Path(f"crash-{env_index}")

    def step(self, action: Any) -> Any:
        observation, *rest = self.env.step(action)
        with suppress(FileNotFoundError):
            how = self._request.read_text()
            self._request.unlink()
            observation = _fail(how, observation)
        return observation, *rest


class CrashByChance(gym.Wrapper):
    """Each step fails with this chance, in one of the ways of `CRASHES`, whatever the seed."""

    def __init__(self, env: gym.Env, chance: float = 1 / 2000) -> None:
        super().__init__(env)
        self._chance, self._random = chance, random.SystemRandom()

    def step(self, action: Any) -> Any:
        observation, *rest = self.env.step(action)
        if self._random.random() < self._chance:
            observation = _fail(self._random.choice(CRASHES), observation)
        return observation, *rest


def _fail(how: str, observation: Any) -> Any:
    if how == "raise":
        raise ConnectionError("the simulator lost contact")
    if how == "exit":
        sys.exit(0)
    if how == "die":
        os._exit(1)
    return observation * np.nan
