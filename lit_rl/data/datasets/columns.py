"""Which of a log's columns hold what, and the spaces that they suggest."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from lit_rl.data.datasets.tables import Table
from lit_rl.envs.spaces.nesting import Path, name_of, walk
from lit_rl.envs.spaces.observations import MASK
from lit_rl.utils.errors import InputError, suggestion

# The usual names of each role, as Gymnasium, Gym, Minari and D4RL have them.
_USUAL = {
    "observation": "observations?|obs",
    "action": "actions?",
    "reward": "rewards?",
    "episode": "episode|episode_id",
    "terminated": "terminated|terminations|terminals?|dones?",
    "truncated": r"truncated|truncations|timeouts?|TimeLimit\.truncated",
    "next_observation": "next_(?:observations?|obs)",
    MASK: "action_masks?",
}
_MOST_OPTIONS = 16  # whole actions with a wider range are taken for numbers

Parts = dict[Path, list[str]]  # the columns of each part of a space


class Columns:
    """`given` is `data.columns`. A role that it leaves out goes by the usual names."""

    def __init__(self, table: Table, given: Mapping[str, Any]) -> None:
        for role in given.keys() - _USUAL.keys():
            hint = suggestion(role, _USUAL) or f" It takes {', '.join(_USUAL)}."
            raise InputError(f"data.columns has no key {role}.{hint}")
        self._table, self._given = table, given

    def one(self, role: str) -> str | None:
        if role in self._given:
            if not isinstance(name := self._given[role], str | int | None):
                raise InputError(f"data.columns.{role} must be one column's name")
            return None if name is None else str(name)
        names = [x for x in self._table.columns if re.fullmatch(_USUAL[role], x, re.I)]
        # `done` may cover both kinds of end, so any other name is better.
        return min(names, key=lambda name: name.lower().startswith("done"), default=None)

    def done(self) -> str | None:
        names = (x for x in self._table.columns if re.fullmatch("dones?", x, re.I))
        return next(names, None) if self._given.get("terminated", True) else None

    def parts(self, role: str, space: Space | None, is_needed: bool = True) -> Parts:
        """By the path in `space`, or without one by what the names suggest."""
        if role in self._given:
            found = _as_parts(self._given[role], ())
        else:
            found = self._by_usual_names(role, space)
        if not found and is_needed:
            raise InputError(
                f"no column is known to hold the {role}. Name them in data.columns.{role}."
                f"{self._table.listing()}"
            )
        if space is None or not found:
            return found
        paths, by_name = (
            [path for path, _ in walk(space)],
            {name_of(k): x for k, x in found.items()},
        )
        if paths != [()] and (listed := found.get(())):  # each is named as its part is
            by_name = {name: [name] for name in listed}
        if lacking := [name_of(x) or "whole" for x in paths if name_of(x) not in by_name]:
            form = "a list of columns" if paths == [()] else f"{{{lacking[0]}: COLUMN, ...}}"
            raise InputError(f"the {role} is {space}, so give data.columns.{role} as {form}")
        return {path: by_name[name_of(path)] for path in paths}

    def arrays(self, role: str, parts: Parts, space: Space | None) -> dict[Path, np.ndarray]:
        """Each part's columns side by side, in the shape of its space."""
        members: dict[Path, Any] = {} if space is None else dict(walk(space))
        arrays = {}
        for path, names in parts.items():
            columns = [self._table.numbers(name) for name in names]
            flat = [x.reshape(len(x), -1) for x in columns]
            array = columns[0] if len(columns) == 1 else np.concatenate(flat, axis=1)
            # A spreadsheet writes 1.0 as 1, and a blank row makes floats of whole numbers.
            if space is None and all(x.ndim == 1 for x in columns) and role == "action":
                array = (
                    array if (array % 1).any() or abs(array).max() > 2**31 else array.astype(int)
                )
            if (member := members.get(path)) is not None:
                if member.shape is None or isinstance(member, spaces.Text):
                    raise InputError(
                        f"a table can't hold a {type(member).__name__}. Give lists of steps."
                    )
                is_turned = array.ndim > 2 and array.shape[1:] != member.shape
                if array[0].size != math.prod(member.shape) or (
                    is_turned and len(member.shape) > 1
                ):
                    raise InputError(
                        f"{', '.join(names)!s:.100} gives the shape {array.shape[1:]} in each row, "
                        f"but {name_of((role, *path))} is {member}"
                    )
                array = array.reshape(len(array), *member.shape)
            arrays[path] = array
        return arrays

    def _by_usual_names(self, role: str, space: Space | None) -> Parts:
        """`action`, or `action_0` and `action_1`, or `observation/KEY`, or the space's own keys."""
        numbered: dict[Path, list[tuple[int, str]]] = {}
        keys = (
            [re.escape(name_of(path)) for path, _ in walk(space) if path]
            if space is not None
            else []
        )
        key = "|".join(sorted(keys, key=len, reverse=True)) or r".*?\D.*?"
        pattern = rf"(?i:{_USUAL[role]})(?:[/_. \[]?(?P<a>\d+)\]?|/(?P<key>{key})(?:/(?P<b>\d+))?)?"
        if keys:  # a Tuple's keys are numbers too
            pattern = rf"(?i:{_USUAL[role]})(?P<a>)/(?P<key>{key})(?:/(?P<b>\d+))?"
        for name in self._table.columns:
            if match := re.fullmatch(pattern, name):
                path = tuple(match["key"].split("/")) if match["key"] else ()
                numbered.setdefault(path, []).append((int(match["a"] or match["b"] or -1), name))
        if numbered or space is None or role not in ("observation", "action"):
            for columns in numbered.values():
                if len(columns) > 1 and min(columns)[0] < 0:
                    raise InputError(
                        f"it has both {min(columns)[1]} and {max(columns)[1]}. "
                        f"Give data.columns.{role}."
                    )
            return {path: [name for _, name in sorted(x)] for path, x in numbered.items()}
        names = {path: name_of(path) for path, _ in walk(space)}
        return (
            {k: [x] for k, x in names.items()}
            if {*names.values()} <= {*self._table.columns}
            else {}
        )


def _as_parts(given: Any, path: Path) -> Parts:
    if isinstance(given, Mapping):
        return {
            k: x for key, part in given.items() for k, x in _as_parts(part, (*path, key)).items()
        }
    names = given if isinstance(given, list | tuple) else [given] * (given is not None)
    return {path: list(map(str, names))} if names else {}


def space_of(arrays: Mapping[Path, np.ndarray], is_action: bool) -> Space:
    """For a log without an env."""
    if () in arrays:
        return _action_space(arrays[()]) if is_action else _observation_space(arrays[()])
    keys = dict.fromkeys(path[0] for path in arrays)
    inside = {key: {k[1:]: x for k, x in arrays.items() if k[0] == key} for key in keys}
    return spaces.Dict([(key, space_of(x, is_action)) for key, x in inside.items()])


def _observation_space(array: np.ndarray) -> Space:
    if array.dtype == np.uint8 and array.ndim > 2:
        return spaces.Box(0, 255, array.shape[1:], np.uint8)
    return spaces.Box(-np.inf, np.inf, array.shape[1:] or (1,))


def _action_space(array: np.ndarray) -> Space:
    """A few whole numbers are choices."""
    low, high = (np.asarray(x, float) for x in (array.min(0), array.max(0)))
    if array.dtype.kind == "f" or (high - low).max() >= _MOST_OPTIONS:
        near = [np.array(x, np.float32, ndmin=1) for x in (low, high)]  # and then rounded outwards
        return spaces.Box(
            np.where(near[0] > low, np.nextafter(near[0], -np.inf), near[0]),
            np.where(near[1] < high, np.nextafter(near[1], np.inf), near[1]),
        )
    start = np.where(high < _MOST_OPTIONS, np.minimum(0, low), low).astype(int)
    counts = high.astype(int) - start + 1
    if array[0].size == 1:
        return spaces.Discrete(counts.item(), start=start.item())
    return spaces.MultiDiscrete(counts, start=start)
