"""The numbers in an env's `info`: their last values in an episode, and their sums over it."""

import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from lit_rl.utils.limits import MAX_DEPTH
from lit_rl.utils.notices import log

T = TypeVar("T")
MAX_KEYS = 200
_LONGEST_KEY = 200
STEP_NUMBERS = "step_numbers"  # under a batch's `next`: the numbers that an algorithm asks for
_SUM = "<sum>"  # the key prefix of an episode's sum
_SCALARS = (float, int, np.floating, np.integer, np.bool_)


def numbers_in(info: Mapping[Any, Any], prefix: str = "", marks: bool = False) -> dict[str, float]:
    """The finite scalars, flags and one-element arrays or tensors, by keys such as `a/b`.

    With `marks`, those that are not finite are given as infinity.
    """
    numbers: dict[str, float] = {}
    for key, value in info.items():
        if not isinstance(value, _SCALARS):
            if isinstance(value, Mapping) and prefix.count("/") < MAX_DEPTH:
                numbers |= numbers_in(value, f"{prefix}{key}/", marks)
            if not hasattr(value, "item") or math.prod(getattr(value, "shape", [0])) != 1:
                continue
            if not isinstance(value := value.item(), _SCALARS):
                continue
        if math.isfinite(value):
            numbers[key_name(prefix, key)] = float(value)
        elif marks:
            numbers[key_name(prefix, key)] = math.inf
    return numbers


def key_name(prefix: str, key: Any) -> str:
    """A key as text that files can hold. A long one is cut, and ends with a checksum."""
    name = f"{prefix}{key}"
    if name.isascii() and len(name) <= _LONGEST_KEY:
        return name
    name = (encoded := name.encode(errors="backslashreplace")).decode()
    return name if len(name) <= _LONGEST_KEY else f"{name[:100]}~{zlib.crc32(encoded):08x}"


def with_sums(last: Mapping[str, T], sums: Mapping[str, T]) -> dict[str, T]:
    """Merge an episode's last values and its sums into one dict."""
    return {**last, **{_SUM + key: total for key, total in sums.items()}}


def last_values(numbers: Mapping[str, float]) -> dict[str, float]:
    return {key: x for key, x in numbers.items() if not key.startswith(_SUM)}


def sums(numbers: Mapping[str, T]) -> dict[str, T]:
    return {key.removeprefix(_SUM): x for key, x in numbers.items() if key.startswith(_SUM)}


def info_columns(numbers: Mapping[str, T], prefix: str = "") -> dict[str, T]:
    """Name the values `info/KEY` and `info_sum/KEY`, without line breaks in the names."""
    columns = {}
    for key, value in numbers.items():
        name = f"info_sum/{key.removeprefix(_SUM)}" if key.startswith(_SUM) else f"info/{key}"
        columns[prefix + " ".join(name.splitlines())] = value
    return columns


def is_info_column(name: str) -> bool:
    return name.removeprefix("eval_").startswith(("info/", "info_sum/"))


class KnownKeys:
    """Keeps only the first `MAX_KEYS` keys, since an env may invent a new one in every episode."""

    def __init__(self, known: list[str]) -> None:
        self.known = dict.fromkeys(known)
        self._has_warned = False

    def admitted(self, numbers: Mapping[str, T]) -> dict[str, T]:
        kept = {}
        for name, value in numbers.items():
            key = name.removeprefix(_SUM)
            if key in self.known or len(self.known) < MAX_KEYS:
                self.known[key], kept[name] = None, value
            elif not self._has_warned:
                self._has_warned = True
                log.warning(f"Only the first {MAX_KEYS} keys of info are logged, and not {key!r}.")
        return kept


class WatchedDict(dict):
    """Sets `was_read` when it is read, copied or pickled."""

    was_read = False

    def __getattribute__(self, name: str) -> Any:
        if name not in ("was_read", "__dict__", "__class__"):
            self.was_read = True
        return super().__getattribute__(name)

    def __getitem__(self, key: str) -> Any:
        self.was_read = True
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self.was_read = True
        return super().__contains__(key)

    def __iter__(self) -> Iterator[str]:
        self.was_read = True
        return super().__iter__()
