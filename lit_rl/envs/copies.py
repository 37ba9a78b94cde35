"""Checking that the copies of an env are separate, and alike."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import gymnasium as gym
from gymnasium import wrappers

from lit_rl.errors import InputError
from lit_rl.spaces.description import describe_space, without_bounds

_OPEN: WeakValueDictionary[int, gym.Env] = WeakValueDictionary()  # for training and evaluation
_WITH_STATISTICS = {
    wrappers.NormalizeObservation: (
        "Its statistics reach no evaluation, checkpoint or export. "
        "Remove it: model.normalize.observations does the same."
    ),
    wrappers.NormalizeReward: (
        "Returns are then not the env's own. Remove it: PPO has model.normalize.rewards."
    ),
}


def claim(env: gym.Env) -> None:
    """Refuse an env that another open copy is, or wraps. Call `release` once it is closed."""
    if id(env.unwrapped) in _OPEN:
        raise InputError(
            "The env's function gave the same object twice, so the copies would disturb each "
            "other. Make a new env in each call, or set data.num_envs to 1 and eval_every to 0."
        )
    _OPEN[id(env.unwrapped)] = env.unwrapped


def release(env: gym.Env) -> None:
    _OPEN.pop(id(env.unwrapped), None)


def check_alike(spaces: Sequence[tuple[Any, Any]], what: str) -> None:
    """Each copy's observation and action spaces. Only the bounds of observations may differ."""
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


def running_statistics(env: gym.Env) -> list[str]:
    """A warning for each wrapper whose state would silently change what the policy is given."""
    warnings = []
    while isinstance(env, gym.Wrapper):
        for kind, effect in _WITH_STATISTICS.items():
            if isinstance(env, kind) and env.get_wrapper_attr("update_running_mean"):
                warnings.append(f"The env is wrapped in {kind.__name__}. {effect}")
        env = env.env
    return warnings
