"""Spaces as plain data, so that a checkpoint can hold them without pickling."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from lit_rl.errors import InputError


def describe_space(space: Space) -> dict[str, Any]:
    if isinstance(space, spaces.Box):
        bounds = {"low": _compact(space.low), "high": _compact(space.high)}
        return {"type": "Box", "shape": list(space.shape), "dtype": str(space.dtype), **bounds}
    if isinstance(space, spaces.Discrete):
        sizes = {"n": int(space.n), "start": int(space.start)}
        return {"type": "Discrete", "dtype": str(space.dtype), **sizes}
    raise InputError(f"{space} is not a supported space")


def rebuild_space(description: dict[str, Any]) -> Space:
    match description:
        case {"type": "Box", "shape": shape, "dtype": dtype, "low": low, "high": high}:
            return spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), dtype=dtype)
        case {"type": "Discrete", "n": n, "start": start, "dtype": dtype}:
            return spaces.Discrete(n, start=start, dtype=dtype)
    raise InputError(f"{description} does not describe a space")


def without_bounds(description: Any) -> Any:
    """What a network's shape depends on."""
    if isinstance(description, list):
        return [without_bounds(item) for item in description]
    if not isinstance(description, dict):
        return description
    ignored = ("low", "high", "dtype")
    return {key: without_bounds(item) for key, item in description.items() if key not in ignored}


def _compact(bound: np.ndarray) -> Any:
    """One number if all are alike, as an image's bounds are."""
    return bound.flat[0].item() if len(np.unique(bound)) == 1 else bound.tolist()
