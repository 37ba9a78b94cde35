"""What one process's envs gave in a step, and how such shares become the arrays of a `Step`.

A share holds built-in values where it can. They cost least to gather and to send to another
process, and NumPy is then called once for all the envs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lit_rl.envs.batch import Step
from lit_rl.envs.spaces.observations import concatenate
from lit_rl.envs.spaces.parts import Arrays

Form = tuple[str, tuple[int, ...], np.dtype]  # the key, shape and dtype of a lone Box
Observations = bytes | Arrays  # bytes if they are those of a lone Box, without a mask
End = tuple[bool, bool, dict[str, float]]  # terminated, truncated and the final numbers of `info`


class Outcomes(NamedTuple):
    reached: Observations
    latest: Observations | None  # after the resets, if there were any
    rewards: Sequence[float]
    ends: dict[int, End]
    life_lost: list[bool] | None = None
    goal_info: Sequence[bytes] = ()


def as_step(shares: Sequence[Outcomes], form: Form | None) -> Step:
    reached, latest, rewards, ends, lost, goal_info = shares[0]
    parts, restarted = [reached], [reached if latest is None else latest]
    for share in shares[1:]:
        reached, latest, more_rewards, more_ends, more_lost, more_info = share
        parts.append(reached)
        restarted.append(reached if latest is None else latest)
        if more_ends:
            ends = ends | {len(rewards) + index: end for index, end in more_ends.items()}
        lost = None if lost is None or more_lost is None else lost + more_lost
        rewards, goal_info = (*rewards, *more_rewards), (*goal_info, *more_info)
    following = as_arrays(parts, form)
    terminated, truncated = np.zeros(len(rewards), bool), np.zeros(len(rewards), bool)
    final_info = {}
    for index, end in ends.items():
        terminated[index], truncated[index], final_info[index] = end
    return Step(
        as_arrays(restarted, form) if ends else following,
        following,
        np.array(rewards),
        terminated,
        truncated,
        final_info,
        None if lost is None else np.array(lost),
        None,
        tuple(goal_info),
    )


def as_arrays(parts: Sequence[Observations], form: Form | None) -> Arrays:
    """Join the observations of shares."""
    if form is not None and dict not in map(type, parts):
        key, shape, dtype = form
        return {key: np.frombuffer(bytearray().join(parts), dtype).reshape(-1, *shape)}  # type: ignore[arg-type]
    arrays = [x if isinstance(x, dict) else as_arrays([x], form) for x in parts]
    return arrays[0] if len(arrays) == 1 else concatenate(arrays)
