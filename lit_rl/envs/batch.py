"""The interface of every env back end."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from lit_rl.envs.commands import Command, NeedsPlainEnvs
from lit_rl.errors import InputError
from lit_rl.spaces.parts import Arrays


class Step(NamedTuple):
    """One step of every env. Each array is [envs, ...] and belongs to the caller."""

    observation: Arrays  # to act on next: a new episode's first, where one ended
    next_observation: Arrays  # what the action led to: the final one, where an episode ended
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    final_info: dict[int, dict[str, float]]  # by index, for exactly the envs whose episode ended
    life_lost: np.ndarray | None = None  # if the env counts lives
    failed: np.ndarray | None = None  # if envs that fail are restarted; they count as truncated


class EnvBatch(ABC):
    """Copies of one env, stepped together. An env resets within the step that ends its episode."""

    name: str  # back ends of one name can restore each other's state
    num_envs: int
    observation_space: Space
    action_space: Space
    summary: str  # how they are stepped, and why not in a faster way
    warnings: Sequence[str] = ()  # about the env, for whoever trains on it
    stacked_frames = 1  # if more, an observation's first axis holds this many latest frames

    @abstractmethod
    def reset(self, seeds: Sequence[int]) -> Arrays: ...

    @abstractmethod
    def step(self, samples: np.ndarray) -> Step:
        """Apply the policy's action vectors [envs, width]."""

    def command(self, command: Command) -> list[Any]:
        """The result from each env, or a single one from an env that is a batch."""
        raise NeedsPlainEnvs(
            f"These envs are stepped natively, which can't change {command.name} once training has "
            "begun. Set data.backend to in_process."
        )

    def statistics(self) -> dict[str, Any]:
        """What the env's own transforms have learnt, without which the policy would act wrongly."""
        return {}

    def load_statistics(self, saved: Mapping[str, Any], frozen: bool = False) -> None:  # noqa: B027
        """If `frozen`, they stay as they are until they are next loaded."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """The episodes in progress, as arrays and primitives."""

    @abstractmethod
    def restore(self, state: dict[str, Any]) -> None:
        """Go back to a `state` of this back end, or raise `CannotRestore`."""

    @abstractmethod
    def close(self) -> None: ...


def check_finite(arrays: Arrays, when: str, rows_an_env: int = 1) -> None:
    """As `refuse_non_finite`, for a batch, whose faulty env it names."""
    for key, array in arrays.items():
        if array.dtype.kind == "f" and np.count_nonzero(np.isfinite(array)) < array.size:
            index = np.argwhere(~np.isfinite(array))[0, 0] // rows_an_env
            raise InputError(f"Env {index}, {when}: {key} is NaN or infinite")
