"""Saving any env's state without pickling it: record the episode's seed and actions to replay."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from lit_rl.errors import CannotRestore, first_line

MAX_STEPS = 100_000
BEFORE_RESET = -1
ANOTHER_WAY = "replaying the saved actions led to a different state"


@dataclass
class EpisodeTrace:
    seed: int | None  # the seed of the episode's reset, if it had one
    generator: dict[str, Any] | None  # otherwise, the state of `np_random` before the reset
    samples: bytearray = field(default_factory=bytearray)
    steps: int = 0
    total_reward: float = 0.0
    settings: list[tuple[int, str, Any]] = field(default_factory=list)  # (step, name, value)

    @classmethod
    def before_reset(cls, env: gym.Env, seed: int | None) -> "EpisodeTrace":
        return cls(seed, generator_state(env) if seed is None else None)

    def record(self, sample: np.ndarray) -> None:
        self.steps += 1
        if self.steps <= MAX_STEPS:
            self.samples += sample.tobytes()

    def state(self) -> dict[str, Any]:
        samples = np.frombuffer(self.samples, np.float32).copy()
        return vars(self) | {"samples": samples, "settings": list(self.settings)}


@contextmanager
def replaying() -> Iterator[None]:
    """Turn any error into `CannotRestore`: an env that diverges may reject the old actions."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise CannotRestore(f"the env does not repeat an episode ({first_line(error)})") from None


def generator_state(env: gym.Env) -> dict[str, Any] | None:
    """None if the env has put something other than a NumPy Generator in `np_random`."""
    generator = env.unwrapped.np_random
    return dict(generator.bit_generator.state) if hasattr(generator, "bit_generator") else None
