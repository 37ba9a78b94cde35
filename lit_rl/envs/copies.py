"""Checking that the copies of an env are separate, and alike."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import gymnasium as gym

from lit_rl.envs.spaces.description import describe_space, without_bounds
from lit_rl.utils.errors import InputError

_OPEN: WeakValueDictionary[int, gym.Env] = WeakValueDictionary()  # for training and evaluation


def claim(env: Any) -> None:
    """Raise if another open copy has the same inner env. Call `release` after closing it."""
    if id(inner := _innermost(env)) in _OPEN:
        raise InputError(
            "The env's function gave the same object twice, so the copies would disturb each "
            "other. Make a new env in each call. If there can be only one, set data.num_envs to "
            "its size, and data.eval_on_training_envs to true or eval_every to 0."
        )
    _OPEN[id(inner)] = inner


def release(env: Any) -> None:
    _OPEN.pop(id(_innermost(env)), None)


def _innermost(env: Any) -> Any:
    inner = getattr(env, "unwrapped", env)
    return inner.env.unwrapped if getattr(type(inner), "holds_agents", False) else inner


def check_alike(spaces: Sequence[tuple[Any, Any]], what: str) -> None:
    """Check that all copies have the same spaces. Only observation bounds may differ."""
    first = spaces[0]
    for index, other in enumerate(spaces):
        for name, ours, theirs in zip(("observation", "action"), first, other, strict=True):
            if ours is theirs:
                continue
            described = [describe_space(ours), describe_space(theirs)]
            if name == "observation":
                described = without_bounds(described, keep_dtype=True)
            if described[0] != described[1]:
                raise InputError(
                    f"The {name} space of {what} {index} is {theirs}, but that of {what} 0 is "
                    f"{ours}. One policy serves them all, so make them equal with a wrapper."
                )
