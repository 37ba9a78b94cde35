"""Saving any env's state without pickling it: keep how its episode went, and replay that."""

from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

MAX_STEPS = 100_000


@dataclass
class EpisodeTrace:
    seed: int | None  # that the episode was reset with, or else:
    generator: dict[str, Any] | None  # the state of `np_random` just before the reset
    samples: bytearray = field(default_factory=bytearray)
    steps: int = 0
    total_reward: float = 0.0

    @classmethod
    def before_reset(cls, env: gym.Env, seed: int | None) -> "EpisodeTrace":
        return cls(seed, generator_state(env) if seed is None else None)

    def record(self, sample: np.ndarray) -> None:
        self.steps += 1
        if self.steps <= MAX_STEPS:
            self.samples += sample.tobytes()

    def state(self) -> dict[str, Any]:
        return vars(self) | {"samples": np.frombuffer(self.samples, np.float32).copy()}


def generator_state(env: gym.Env) -> dict[str, Any] | None:
    """None if the env has put something other than a NumPy Generator in `np_random`."""
    generator = env.unwrapped.np_random
    return dict(generator.bit_generator.state) if hasattr(generator, "bit_generator") else None
