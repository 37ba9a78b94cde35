"""Saving any env's state without pickling it: record the episode's seed and actions to replay.

The env may be a robot or a broker. So the record also has a checksum of each thing that the env
gave, and a replay stops at the first that differs.
"""

import struct
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from lit_rl.envs.commands import Command
from lit_rl.envs.single import Result, SingleEnv
from lit_rl.envs.spaces.actions import ActionCodec
from lit_rl.envs.spaces.observations import ObservationCodec
from lit_rl.utils.errors import CannotRestore, first_line

MAX_STEPS = 100_000
BEFORE_RESET = -1
_MOST_BYTES_NOTED = 2**22
_BYTES_A_RESULT = 150  # besides the observation's own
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

    def add(self, sample: bytes, result: Result) -> None:
        data, reward, _, _ = result
        self.steps += 1
        self.total_reward += reward
        if self.steps <= MAX_STEPS:
            self.samples += sample
            self.checksums.append(_checksum(data, reward))

    def state(self) -> dict[str, Any]:
        samples = np.frombuffer(self.samples, np.float32).copy()
        copies = {"samples": samples, "checksums": np.array(self.checksums, np.int64)}
        return vars(self) | copies | {"settings": list(self.settings)}


class Traces:
    """The traces of several envs. Reset and command the envs through this.

    A step of them all is only noted. It goes into the traces when they are needed, by which time
    many of its episodes have ended.
    """

    def __init__(
        self, envs: Sequence[SingleEnv], observations: ObservationCodec, actions: ActionCodec
    ) -> None:
        self._envs, self._observations, self._actions = envs, observations, actions
        self._traces = [EpisodeTrace(None, None) for _ in envs]
        self._settings: list[dict[str, Any]] = [{} for _ in envs]  # the latest values, by name
        self._noted: list[tuple[bytes, list[Result]]] = []
        self._starts = [0] * len(envs)  # where each env's episode starts among the noted steps
        self._bytes_noted = 0

    def note_step(self, samples: np.ndarray) -> list[Result]:
        """Return a list, to which the caller appends each env's result before any reset of it."""
        if self._bytes_noted > _MOST_BYTES_NOTED:
            self._settle()
        self._bytes_noted += (len(self._envs[0].data) + _BYTES_A_RESULT) * len(samples)
        results: list[Result] = []
        self._noted.append((samples.tobytes(), results))
        return results

    def reset(self, index: int, seed: int | None = None) -> None:
        env = self._envs[index]
        trace = EpisodeTrace(seed, generator_state(env.env) if seed is None else None)
        trace.settings += [(BEFORE_RESET, *item) for item in self._settings[index].items()]
        self._traces[index], self._starts[index] = trace, len(self._noted)
        env.reset(seed)
        trace.checksums.append(_checksum(env.data, 0.0))

    def command(self, index: int, command: Command) -> Any:
        result = command.apply(self._envs[index].env)
        if command.is_setting:
            self._settle()
            trace = self._traces[index]
            self._settings[index][command.name] = value = command.arguments[0]
            trace.settings.append((trace.steps, command.name, value))
        return result

    def state(self, index: int) -> dict[str, Any]:
        """The episode's trace, with the observation and RNG state that a replay must reach."""
        self._settle()
        env = self._envs[index]
        now = {"observation": env.observation, "np_random": generator_state(env.env)}
        return self._traces[index].state() | now

    def restore(self, index: int, saved: dict[str, Any]) -> None:
        if saved["steps"] > MAX_STEPS:
            raise CannotRestore(f"an episode is longer than {MAX_STEPS:,} steps")
        with replaying():
            expected = saved["checksums"]
            # Without a checksum for each step, the env must first repeat ever longer beginnings.
            while len(expected) <= saved["steps"]:
                self._replay(index, saved, expected, steps=2 * len(expected))
                expected = self._traces[index].state()["checksums"]
            self._replay(index, saved, expected, saved["steps"])
        if not data_equivalence(self.state(index), saved | {"checksums": expected}, exact=True):
            raise CannotRestore(ANOTHER_WAY)

    def _settle(self) -> None:
        if not self._noted:
            return
        width = len(self._noted[0][0]) // len(self._envs)
        for index, (trace, start) in enumerate(zip(self._traces, self._starts, strict=True)):
            own = slice(index * width, (index + 1) * width)
            for samples, results in self._noted[start:]:
                if index < len(results):  # or an earlier env failed in that step
                    trace.add(samples[own], results[index])
        self._noted, self._starts, self._bytes_noted = [], [0] * len(self._envs), 0

    def _replay(self, index: int, saved: dict[str, Any], expected: np.ndarray, steps: int) -> None:
        env, settings = self._envs[index], defaultdict(list)
        for step, *setting in saved["settings"]:
            settings[step].append(Command.setting(*setting))

        def check_and_set(step: int) -> None:
            if 0 <= step < len(expected) and self._traces[index].checksums[step] != expected[step]:
                raise CannotRestore(ANOTHER_WAY)
            for command in settings[step]:
                self.command(index, command)

        self._settings[index] = {}
        check_and_set(BEFORE_RESET)
        if saved["generator"] is not None:
            self.reset(index, 0)  # some envs set themselves up in their first, seeded reset
            env.env.unwrapped.np_random.bit_generator.state = saved["generator"]
        self.reset(index, saved["seed"])
        check_and_set(0)
        samples = saved["samples"].reshape(saved["steps"], self._actions.width)[:steps]
        for sample, action in zip(samples, self._actions.decode(samples), strict=True):
            if not self._observations.allows(env.observation, sample):
                raise RuntimeError("an action has become illegal")
            self._traces[index].add(sample.tobytes(), result := env.step(action))
            if any(result[2:]):
                raise RuntimeError("it ended early")
            check_and_set(self._traces[index].steps)


def _checksum(data: bytes, reward: float) -> int:
    return zlib.crc32(data, zlib.crc32(struct.pack("d", reward)))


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
