"""Saving any env's state without pickling it: record the episode's seed and actions to replay.

The env may be a robot or a broker. So the record also has a checksum of each thing that the env
gave, and a replay stops at the first that differs.
"""

import struct
import zlib
from array import array
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from lit_rl.utils.errors import CannotRestore, first_line

MAX_STEPS = 100_000
BEFORE_RESET = -1
ANOTHER_WAY = "the env led to a different state than it did the first time"


@dataclass
class EpisodeTrace:
    seed: int | None  # the seed of the episode's reset, if it had one
    generator: dict[str, Any] | None  # otherwise, the state of `np_random` before the reset
    samples: bytearray = field(default_factory=bytearray)
    checksums: array = field(default_factory=lambda: array("I"))  # of the reset, and of each step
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

    def record_result(self, observation: Mapping[str, np.ndarray], reward: float = 0.0) -> None:
        if self.steps <= MAX_STEPS:
            self.checksums.append(checksum(observation, struct.pack("d", reward)))

    def state(self) -> dict[str, Any]:
        samples = np.frombuffer(self.samples, np.float32).copy()
        copies = {"samples": samples, "checksums": np.array(self.checksums, np.int64)}
        return vars(self) | copies | {"settings": list(self.settings)}


def checksum(observation: Mapping[str, np.ndarray], reward: bytes) -> int:
    total = zlib.crc32(reward)
    for part in observation.values():
        total = zlib.crc32(part.tobytes(), total)
    return total


@contextmanager
def replaying() -> Iterator[None]:
    """Turn any error into `CannotRestore`: an env that diverges may reject the old actions."""
    try:
        yield
    except CannotRestore:
        raise
    except (Exception, SystemExit) as error:
        raise CannotRestore(f"the env does not repeat an episode ({first_line(error)})") from None


def generator_state(env: gym.Env) -> dict[str, Any] | None:
    """None if the env has put something other than a NumPy Generator in `np_random`."""
    generator = env.unwrapped.np_random
    return dict(generator.bit_generator.state) if hasattr(generator, "bit_generator") else None
