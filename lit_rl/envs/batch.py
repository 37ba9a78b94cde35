"""The interface of every env back end."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from lit_rl.spaces.observations import Arrays


class Step(NamedTuple):
    """One step of every env. Each array is [envs, ...] and belongs to the caller."""

    observation: Arrays  # to act on next: a new episode's first, where one ended
    next_observation: Arrays  # what the action led to: the final one, where an episode ended
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    final_info: dict[int, dict[str, float]]  # by index, for exactly the envs whose episode ended


class EnvBatch(ABC):
    """Copies of one env, stepped together. An env resets within the step that ends its episode."""

    num_envs: int
    observation_space: Space
    action_space: Space
    summary: str  # how they are stepped, and why not in a faster way

    @abstractmethod
    def reset(self, seeds: Sequence[int]) -> Arrays: ...

    @abstractmethod
    def step(self, samples: np.ndarray) -> Step:
        """Apply the policy's action vectors [envs, width]."""

    @abstractmethod
    def close(self) -> None: ...


def numbers_in(info: Mapping[Any, Any]) -> dict[str, float]:
    """The finite scalars of an `info`, flags included."""
    numeric = int | float | np.integer | np.floating | np.bool_
    return {
        str(key): float(value)
        for key, value in info.items()
        if isinstance(value, numeric) and math.isfinite(value)
    }
