"""A goal env's `info` as bytes, which replay keeps to compute rewards for other goals."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from lit_rl.utils.limits import MAX_DEPTH

STEP_INFO = "step_info"  # the key in a batch, under `next`, and in a record
MAX_ITEMS = 256  # in an array or a string
# These hold only for the real goal. Without them, a reward that reads one is refused.
_ABOUT_THE_GOAL = re.compile(r"success|^dist(ance)?$|(?<!achieved_)goal")


def has_goals(space: Space) -> bool:
    return isinstance(space, spaces.Dict) and {"achieved_goal", "desired_goal"} <= {*space.keys()}


def encode_info(info: Mapping[Any, Any]) -> bytes:
    """JSON of its numbers, short arrays and short strings; empty if it has none."""
    return json.dumps(kept).encode() if (kept := _plain(info)) else b""


def decode_infos(padded: np.ndarray) -> np.ndarray:
    """A dict for each row of bytes, which zeros may follow."""
    texts = (row.tobytes().rstrip(b"\0") or b"{}" for row in padded)
    return np.array(json.loads(b"[" + b",".join(texts) + b"]", object_hook=_with_arrays), object)


def _plain(info: Mapping[Any, Any], depth: int = 0) -> dict[str, Any]:
    kept: dict[str, Any] = {}
    for key, value in info.items():
        if not isinstance(key, str) or _ABOUT_THE_GOAL.search(key):
            continue
        if isinstance(value, Mapping) and depth < MAX_DEPTH:
            kept[key] = _plain(value, depth + 1)
        elif isinstance(value, int | float) or (isinstance(value, str) and len(value) <= MAX_ITEMS):
            kept[key] = value
        elif math.prod(getattr(value, "shape", ())) <= MAX_ITEMS:
            with suppress(TypeError, ValueError, RuntimeError):
                if (array := np.asarray(value)).dtype.kind in "biuf" and array.size <= MAX_ITEMS:
                    kept[key] = array.tolist()
    return kept


def _with_arrays(info: dict[str, Any]) -> dict[str, Any]:
    return {key: np.array(x) if isinstance(x, list) else x for key, x in info.items()}
