"""The interface of every env back end."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space

from lit_rl.envs.commands import Command, NeedsPlainEnvs
from lit_rl.envs.spaces.agents import SHARED, STATUS
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.envs.step import Step
from lit_rl.utils.errors import InputError


class EnvBatch(ABC):
    """Copies of one env, stepped together, with same-step autoreset."""

    name: str  # back ends of one name can restore each other's state
    num_envs: int
    observation_space: Space
    action_space: Space
    summary: str  # how they are stepped, and why not in a faster way
    unsaved_statistics: Sequence[str] = ()  # a refusal for each wrapper that has some
    time_limit = 0  # the most steps of an episode, if the env declares that
    gives_tensors = False  # whether the user's env does, in place of NumPy arrays
    stacked_frames = 1  # if above 1, the first axis of an observation is a frame stack

    @abstractmethod
    def reset(self, seeds: Sequence[int]) -> Arrays: ...

    @abstractmethod
    def step(self, samples: np.ndarray) -> Step:
        """Apply the policy's action vectors [envs, width]."""

    def command(self, command: Command) -> list[Any]:
        """Return one result for each env, or a single result from a batched env."""
        raise NeedsPlainEnvs(
            f"These envs are stepped natively, which can't change {command.name} once training has "
            "begun. Set data.backend to in_process."
        )

    def use_cores(self, free: int) -> None:  # noqa: B027
        """Other programs leave this many cores. Following that must change no result."""

    def check_statistics(self) -> None:
        """Refuse envs with running statistics that would not go with the policy."""
        if self.unsaved_statistics:
            raise InputError(self.unsaved_statistics[0])

    def statistics(self) -> dict[str, Any]:
        """The running statistics of the env's own transforms, which the policy depends on."""
        return {}

    def load_statistics(self, saved: Mapping[str, Any], frozen: bool = False) -> None:  # noqa: B027
        """If `frozen`, the statistics stop updating until the next load."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """The episodes in progress, as arrays and primitives."""

    @abstractmethod
    def restore(self, state: dict[str, Any]) -> None:
        """Go back to a `state` of this back end, or raise `CannotRestore`."""

    @abstractmethod
    def close(self) -> None: ...


_PUBLIC_NAMES = {STATUS: "reward", SHARED: "the input of data.agents.critic"}


def is_finite(arrays: Arrays) -> bool:
    for array in arrays.values():
        if array.dtype.kind == "f" and 0 in np.isfinite(array).tobytes():  # quicker than `all`
            return False
    return True


def check_finite(arrays: Arrays, when: str, rows_an_env: int = 1) -> None:
    """Like `refuse_non_finite`, but for a batch. The error names the faulty env."""
    for key, array in arrays.items():
        if not is_finite({key: array}):
            index = np.argwhere(~np.isfinite(array))[0, 0] // rows_an_env
            raise InputError(
                f"Env {index}, {when}: {_PUBLIC_NAMES.get(key, key)} is NaN or infinite"
            )
