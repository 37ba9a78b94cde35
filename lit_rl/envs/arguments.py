"""Saving an env's arguments in a config: as plain data, but objects and secrets as hashes."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from joblib.hashing import NumpyHasher

from lit_rl.utils.config_values import path_of
from lit_rl.utils.errors import InputError
from lit_rl.utils.secrets import named_items, public_part
from lit_rl.utils.trees import tree_leaves

MOST_NUMBERS = 1000  # in the arrays of one argument, so that config.yaml stays small
_OBJECT, SECRET = "<object>", "secret"
_NAMED_OBJECT = re.compile(r"<\w+(\.[\w<>]+)+>")  # as `as_data` writes one
_PLAIN = (type(None), bool, int, float, str)


class _NotData(Exception):
    pass


def recorded(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Convert to dicts, lists and primitives. `restored` rebuilds the values, or raises."""
    return {name: _recorded(name, value) for name, value in arguments.items()}


def restored(arguments: Mapping[str, Any], where: str, remedy: str) -> dict[str, Any]:
    """Undo `recorded`. A value that is not in recorded form is returned as the same object."""
    found = {}
    for name, value in arguments.items():
        try:
            found[name] = _decoded(value)
        except _NotData as kind:
            raise InputError(
                f"{where}.{name} was a {kind}, which a run does not keep. {remedy}"
            ) from None
    return found


def recorded_wrappers(entries: Sequence[Any]) -> list[Any]:
    return [x | {"init_args": recorded(x["init_args"])} if _has_args(x) else x for x in entries]


def restored_wrappers(entries: Sequence[Any], remedy: str) -> list[Any]:
    return [
        x | {"init_args": restored(x["init_args"], "data.wrappers: init_args", remedy)}
        if _has_args(x)
        else x
        for x in entries
    ]


def is_hashed(value: Any) -> bool:
    """Whether a recorded value is, or holds, an object or a secret."""
    try:
        _decoded(value)
    except _NotData:
        return True
    return False


def same(old: Any, new: Any, with_secrets: bool = True) -> bool:
    """Whether two recorded values mean the same, as a tuple and its list do."""
    old, new = _without_type(old), _without_type(new)
    if isinstance(old, list) and isinstance(new, list):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if not (isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys()):
        return old == new or repr(old) == repr(new)  # a NaN does not equal itself
    if _OBJECT in old and (old["fingerprint"] is None or ("public" in old and not with_secrets)):
        new = new | {"fingerprint": old["fingerprint"]}
    return all(same(old[key], new[key], with_secrets) for key in old)


def same_task(old: Any, new: Any) -> bool:
    if isinstance(old, dict) and isinstance(new, dict):
        old, new = (x | {"render_mode": None} for x in (old, new))
    return same(old, new, with_secrets=False)


def _without_type(value: Any) -> Any:
    match value:
        case {"<tuple>": plain} | {"<path>": plain}:
            return plain
        case {"<array>": _} | {"<tensor>": _}:
            return _decoded(value).tolist()
    return value


def relative_files(arguments: Any) -> dict[str, str]:
    """Map each value that is an existing relative path to its absolute path."""
    names = (x for x in tree_leaves(arguments) if isinstance(x, str | Path))
    return {str(x): os.path.abspath(x) for x in names if os.path.exists(x) and not os.path.isabs(x)}


def _has_args(entry: Any) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("init_args"), Mapping)


def _recorded(name: str, value: Any) -> Any:
    try:
        return _encoded(name, value, sizes=[])
    except _NotData:
        return {_OBJECT: path_of(value), "fingerprint": fingerprint(value)}


def _encoded(name: Any, value: Any, sizes: list[int]) -> Any:
    if isinstance(value, dict) and _OBJECT in value:  # it is recorded already
        return value
    if (public := public_part(name, value)) is not None:
        return {_OBJECT: SECRET, "fingerprint": fingerprint(value), "public": public}
    if type(value) in _PLAIN:
        return value
    if isinstance(value, np.generic) and _is_plain(value.dtype):
        return value.item()
    if isinstance(value, Path):
        return {"<path>": str(value)}
    if type(value) in (list, tuple):
        items = [_encoded(flag, item, sizes) for flag, item in named_items(value)]
        return items if isinstance(value, list) else {"<tuple>": items}
    is_dict = isinstance(value, Mapping) and not hasattr(value, "__missing__")
    if is_dict and all(type(key) in _PLAIN for key in value):
        return {key: _encoded(key, item, sizes) for key, item in value.items()}
    is_tensor = type(value) is torch.Tensor and value.is_cpu and value.dtype != torch.bfloat16
    if type(array := value.detach().numpy() if is_tensor else value) is np.ndarray:
        sizes.append(array.size)
        if _is_plain(array.dtype) and sum(sizes) <= MOST_NUMBERS:
            form = {"dtype": array.dtype.str, "shape": list(array.shape)}
            return {"<tensor>" if is_tensor else "<array>": array.ravel().tolist(), **form}
    raise _NotData


def _is_plain(dtype: np.dtype) -> bool:
    return dtype.kind == "U" or (dtype.kind in "biuf" and dtype.itemsize <= 8)


def _decoded(value: Any) -> Any:
    match value:
        case {"<object>": kind}:
            raise _NotData(kind)
        case str() if _NAMED_OBJECT.fullmatch(value):
            raise _NotData(value[1:-1])
        case {"<path>": path}:
            return Path(path)
        case {"<tuple>": items}:
            return tuple(map(_decoded, items))
        case {"<array>": items, "dtype": dtype, "shape": shape}:
            return np.array(items, dtype).reshape(shape)
        case {"<tensor>": items, "dtype": dtype, "shape": shape}:
            return torch.from_numpy(np.array(items, dtype).reshape(shape))
    if type(value) not in (dict, list):
        return value
    keys = list(value) if isinstance(value, dict) else range(len(value))
    changed = {key: new for key in keys if (new := _decoded(value[key])) is not value[key]}
    if not changed:  # the user may keep a reference, to read what the env writes to it
        return value
    return value | changed if isinstance(value, dict) else [changed.get(x, value[x]) for x in keys]


class _Hasher(NumpyHasher):
    def save(self, value: Any) -> None:
        if isinstance(value, frozenset) and any(isinstance(x, str) for x in value):
            value = set(value)  # joblib sorts only a set, and each process orders text its own way
        # A pickled tensor contains its memory address, which would change the hash.
        super().save(value.numpy(force=True) if torch.is_tensor(value) else value)


def fingerprint(value: Any) -> str | None:
    """A hash of the value, or None if it can't be pickled, like a lambda or a connection."""
    try:
        return _Hasher().hash(value)
    except Exception:  # pickling runs the object's own code
        return None
