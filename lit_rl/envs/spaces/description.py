"""Spaces as plain data, so that a checkpoint can hold them without pickling."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from lit_rl.envs.spaces.agents import Agents, Group
from lit_rl.utils.errors import InputError


def describe_space(space: Space) -> dict[str, Any]:
    if isinstance(space, spaces.Box):
        bounds = {"low": _compact(space.low), "high": _compact(space.high)}
        return {"type": "Box", "shape": list(space.shape), "dtype": str(space.dtype), **bounds}
    if isinstance(space, spaces.Discrete):
        sizes = {"n": int(space.n), "start": int(space.start)}
        return {"type": "Discrete", "dtype": str(space.dtype), **sizes}
    if isinstance(space, spaces.MultiDiscrete):
        lists = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        return {"type": "MultiDiscrete", "dtype": str(space.dtype), **lists}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    if isinstance(space, spaces.Dict):
        members = [[_plain_key(key), describe_space(item)] for key, item in space.items()]
        return {"type": "Dict", "members": members}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "members": [describe_space(item) for item in space.spaces]}
    if isinstance(space, spaces.Sequence):
        item = describe_space(space.feature_space)
        return {"type": "Sequence", "item": item, "stack": space.stack}
    if isinstance(space, spaces.Graph):
        edge = None if space.edge_space is None else describe_space(space.edge_space)
        return {"type": "Graph", "node": describe_space(space.node_space), "edge": edge}
    if isinstance(space, Agents):
        groups = [
            [name, x.agents, *map(describe_space, (x.observation_space, x.action_space)), x.frozen]
            for name, x in space.groups.items()
        ]
        shared = None if space.shared_space is None else describe_space(space.shared_space)
        flags = {"is_turn_based": space.is_turn_based, "has_ids": space.has_ids}
        flags |= {"is_pooled": True} if space.is_pooled else {}
        return {"type": "Agents", "groups": groups, "shared": shared, **flags}
    raise InputError(f"{space} is not a supported space")


def rebuild_space(description: dict[str, Any]) -> Space:
    match description:
        case {"type": "Box", "shape": shape, "dtype": dtype, "low": low, "high": high}:
            return spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), dtype=dtype)
        case {"type": "Discrete", "n": n, "start": start, "dtype": dtype}:
            return spaces.Discrete(n, start=start, dtype=dtype)
        case {"type": "MultiDiscrete", "nvec": nvec, "start": start, "dtype": dtype}:
            return spaces.MultiDiscrete(nvec, start=start, dtype=dtype)
        case {"type": "MultiBinary", "n": n}:
            return spaces.MultiBinary(n)
        case {"type": "Dict", "members": members}:
            return spaces.Dict([(key, rebuild_space(item)) for key, item in members])
        case {"type": "Tuple", "members": members}:
            return spaces.Tuple([rebuild_space(item) for item in members])
        case {"type": "Sequence", "item": item, "stack": stack}:
            return spaces.Sequence(rebuild_space(item), stack=stack)
        case {"type": "Graph", "node": node, "edge": edge}:
            return spaces.Graph(rebuild_space(node), edge and rebuild_space(edge))
        case {"type": "Agents", "groups": groups, "shared": shared, **flags}:
            rebuilt = {
                name: Group(agents, rebuild_space(seen), rebuild_space(done), frozen)
                for name, agents, seen, done, frozen in groups
            }
            return Agents(rebuilt, shared_space=shared and rebuild_space(shared), **flags)
    raise InputError(f"{description} does not describe a space")


def without_bounds(description: Any, keep_dtype: bool = False) -> Any:
    """Drop the bounds, and by default the dtype: a network's shape depends on neither.

    Pooling goes too, since a policy does that for itself.
    """
    if isinstance(description, list):
        return [without_bounds(item, keep_dtype) for item in description]
    if not isinstance(description, dict):
        return description
    ignored = ("low", "high", "is_pooled", *["dtype"] * (not keep_dtype))
    return {
        key: without_bounds(item, keep_dtype)
        for key, item in description.items()
        if key not in ignored
    }


def _compact(bound: np.ndarray) -> Any:
    """One number if all are alike, as an image's bounds are."""
    return bound.flat[0].item() if len(np.unique(bound)) == 1 else bound.tolist()


def _plain_key(key: Any) -> Any:
    """Convert a key, such as an enum member, to an equal built-in that a checkpoint can hold."""
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, int | np.integer):
        return int(key)
    if isinstance(key, tuple):
        return tuple(map(_plain_key, key))
    raise InputError(f"The Dict key {key!r} can't be saved: use text, integers or tuples of them")
