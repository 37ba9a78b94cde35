"""Carrying a recurrent policy's state from one step to the next, as part of the observation.

Rollouts, evaluation, bootstrapping and resuming then need no special case for it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lit_rl.envs.batch import EnvBatch, Step
from lit_rl.envs.spaces.observations import MEMORY
from lit_rl.envs.spaces.parts import Arrays


def with_memory(envs: EnvBatch, width: int) -> EnvBatch:
    return _WithMemory(envs, width) if width else envs


class _WithMemory(EnvBatch):
    """Splits the recurrent state off the end of each action vector. It is zero at a reset."""

    def __init__(self, envs: EnvBatch, width: int) -> None:
        self._envs, self._width = envs, width
        self.name, self.num_envs = envs.name, envs.num_envs

    def reset(self, seeds: Sequence[int]) -> Arrays:
        return self._envs.reset(seeds) | {
            MEMORY: np.zeros((self.num_envs, self._width), np.float32)
        }

    def step(self, samples: np.ndarray) -> Step:
        actions, memory = np.split(samples, [-self._width], axis=1)
        step = self._envs.step(actions)
        kept = np.where((step.terminated | step.truncated)[:, None], np.float32(0), memory)
        return step._replace(
            observation=step.observation | {MEMORY: kept},
            next_observation=step.next_observation | {MEMORY: memory},
        )

    def state(self) -> dict[str, Any]:
        return self._envs.state()

    def restore(self, state: dict[str, Any]) -> None:
        self._envs.restore(state)

    def close(self) -> None:
        self._envs.close()
