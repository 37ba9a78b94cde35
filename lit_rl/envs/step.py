"""One step of a batch of envs.

It holds built-in values where it can. They cost least to gather and to send to another process,
and a collector then calls NumPy once for all the steps of a batch.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from lit_rl.envs.spaces.observations import concatenate
from lit_rl.envs.spaces.parts import Arrays

Form = tuple[str, tuple[int, ...], np.dtype]  # the key, shape and dtype of a lone Box
Observations = bytes | Arrays  # bytes if they are those of a lone Box, without a mask


class End(NamedTuple):
    terminated: bool
    truncated: bool
    info: dict[str, float]  # the last values and the sums


class Step(NamedTuple):
    """Each array is [envs, ...] and belongs to the caller. A property makes its array anew."""

    reached: Observations  # the action's result; at an episode's end, the final observation
    latest: Observations  # to act on next; after an autoreset, the new episode's first
    rewards: Any  # a sequence of floats
    ends: dict[int, End]  # by index, for exactly the envs whose episode ended
    life_lost: Any = None  # a flag for each env, if it counts lives
    goal_info: Sequence[bytes] = ()  # for a goal env, each copy's encoded `info`
    info: Sequence[dict[str, float]] = ()  # each env's numbers, if its recipe `reports_info`
    form: Form | None = None
    failed: np.ndarray | None = None  # if envs that fail are restarted; they count as truncated

    @property
    def observation(self) -> Arrays:
        return as_arrays(self.latest, self.form)

    @property
    def next_observation(self) -> Arrays:
        return as_arrays(self.reached, self.form)

    @property
    def reward(self) -> np.ndarray:
        return np.asarray(self.rewards)

    @property
    def terminated(self) -> np.ndarray:
        return self._flags([index for index, end in self.ends.items() if end.terminated])

    @property
    def truncated(self) -> np.ndarray:
        return self._flags([index for index, end in self.ends.items() if end.truncated])

    @property
    def done(self) -> np.ndarray:
        return self._flags(list(self.ends))

    def for_a_pipe(self) -> tuple:
        """The fields that `joined` needs. A plain tuple is pickled several times as fast."""
        return self[:-2]

    def _flags(self, indices: list[int]) -> np.ndarray:
        flags = np.zeros(len(self.rewards), bool)
        if indices:
            flags[indices] = True
        return flags


def as_arrays(observations: Observations, form: Form | None) -> Arrays:
    if isinstance(observations, dict):
        return observations
    assert form is not None
    key, shape, dtype = form
    return {key: np.frombuffer(bytearray(observations), dtype).reshape(-1, *shape)}


def joined(shares: Sequence[tuple], form: Form | None) -> Step:
    """One step from those of consecutive shares of the envs, each as `for_a_pipe` gives it."""
    reached, latest, all_rewards, all_ends, lost, goal_info, info = zip(*shares, strict=True)
    rewards, ends = (), {}
    for more_rewards, more_ends in zip(all_rewards, all_ends, strict=True):
        for index, end in more_ends.items():
            ends[len(rewards) + index] = end
        rewards += more_rewards
    following = _joined(reached, form)
    return Step(
        following,
        _joined(latest, form) if ends else following,
        rewards,
        ends,
        None if None in lost else [*chain(*lost)],
        [*chain(*goal_info)],
        [*chain(*info)],
        form,
    )


def _joined(parts: Sequence[Any], form: Form | None) -> Observations:
    if dict in map(type, parts):
        return concatenate([as_arrays(part, form) for part in parts])
    return b"".join(parts)
