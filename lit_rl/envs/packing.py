"""A step as built-in values, to send between processes. Arrays take ten times as long to pickle."""

from typing import Any

import numpy as np

from lit_rl.envs.batch import Step
from lit_rl.envs.spaces.parts import Arrays

PackedArray = tuple[tuple[int, ...], str, bytes]


def pack(array: np.ndarray) -> PackedArray:
    return array.shape, array.dtype.str, array.tobytes()


def unpack(packed: PackedArray) -> np.ndarray:
    """The result is read-only."""
    return np.ndarray(*packed)


def pack_step(step: Step) -> tuple[Any, ...]:
    following = _pack_all(step.next_observation)
    latest = _pack_all(step.observation) if step.final_info else None
    flat = pack(step.reward), pack(step.terminated), pack(step.truncated)
    life_lost = None if step.life_lost is None else pack(step.life_lost)
    return latest, following, flat, step.final_info, life_lost, step.goal_info


def unpack_step(packed: tuple[Any, ...]) -> Step:
    latest, following, flat, final_info, life_lost, goal_info = packed
    following = _unpack_all(following)
    latest = following if latest is None else _unpack_all(latest)
    reward, terminated, truncated = map(unpack, flat)
    outcome = reward, terminated, truncated, final_info
    life_lost = life_lost and unpack(life_lost)
    return Step(latest, following, *outcome, life_lost, goal_info=goal_info)


def _pack_all(arrays: Arrays) -> dict[str, PackedArray]:
    return {key: pack(array) for key, array in arrays.items()}


def _unpack_all(packed: dict[str, PackedArray]) -> Arrays:
    return {key: unpack(item) for key, item in packed.items()}
