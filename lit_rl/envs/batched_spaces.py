"""Telling a batched env from a single one, and finding the spaces of one of its copies."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from lit_rl.envs.commands import layers_of
from lit_rl.utils.errors import InputError


def is_batched(env: Any) -> bool:
    """A `VectorEnv`, or a simulator with the same attributes. Isaac Lab's is a `gym.Env`."""
    if isinstance(env, VectorEnv):
        return True
    if hasattr(type(env), "step_and_maybe_reset"):  # a TorchRL batch forwards any attribute
        return False
    inner = getattr(env, "unwrapped", env) if isinstance(env, gym.Env) else env
    if not (hasattr(inner, "num_envs") and hasattr(inner, "single_action_space")):
        return False
    if not (isinstance(env, gym.Env) and hasattr(inner, "action_space")):
        return True
    # A wrapper may have made a single env of it.
    return _shapes(env.action_space) != _shapes(inner.single_action_space)


def single_space(env: Any, name: str) -> spaces.Space:
    """One copy's `observation_space` or `action_space`. A wrapper may set only the batched one."""
    layers = list(layers_of(env))
    for layer, inner in zip(layers, [*layers[1:], None], strict=True):
        if (single := getattr(layer, f"single_{name}", None)) is not None:
            return _as_gymnasium(single, name)
        if inner is not None and getattr(layer, name, None) is not getattr(inner, name, None):
            return _unbatched(getattr(layer, name), name)
    raise InputError(f"A batched env needs single_{name}, which is that of one copy")


def _as_gymnasium(space: Any, name: str) -> spaces.Space:
    """Convert mjlab's spaces, which imitate Gymnasium's but do not subclass them."""
    if isinstance(space, spaces.Space):
        return space
    if isinstance(members := getattr(space, "spaces", space), Mapping):
        return spaces.Dict([(key, _as_gymnasium(x, name)) for key, x in members.items()])
    if not all(hasattr(space, key) for key in ("low", "high", "shape", "dtype")):
        raise InputError(f"single_{name} must be a Gymnasium space, not {space!r:.60}")
    low, high = (np.full(space.shape, bound, np.float32) for bound in (space.low, space.high))
    if space.dtype == "uint8":
        low, high = low.clip(0), high.clip(max=255)
    return spaces.Box(low, high, space.shape, np.dtype(space.dtype).type)


def _unbatched(space: spaces.Space, name: str) -> spaces.Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _unbatched(x, name)) for key, x in space.items()])
    if isinstance(space, spaces.Box) and space.shape:
        return spaces.Box(space.low[0], space.high[0], space.shape[1:], space.low.dtype.type)
    raise InputError(f"A wrapper that changes {name} must also set single_{name}")


def _shapes(space: Any) -> Any:
    members = getattr(space, "spaces", None)
    if members is None:
        return getattr(space, "shape", None)
    return [_shapes(x) for x in (members.values() if isinstance(members, Mapping) else members)]
