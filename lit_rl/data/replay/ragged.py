"""Sets, graphs and lists without their padding, so that memory follows the sum of their sizes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

Allocate = Callable[[tuple[int, ...], np.dtype], np.ndarray]
Records = dict[str, Any]  # for each key, an array or a `Ragged` with one entry a record
_LENGTHS = "lengths of "  # in a file, before the key


@dataclass(frozen=True)
class Ragged:
    rows: np.ndarray  # of all records, end to end
    lengths: np.ndarray  # [records]

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, records: slice) -> "Ragged":
        first, lengths = self.lengths[: records.start].sum(), self.lengths[records]
        return Ragged(self.rows[first : first + lengths.sum()], lengths)

    def padded(self) -> np.ndarray:
        """[records, longest, ...] with zeros after each record's rows, and at least one row."""
        is_row = np.arange(max(1, self.lengths.max())) < self.lengths[:, None]
        array = np.zeros(is_row.shape + self.rows.shape[1:], self.rows.dtype)
        array[is_row] = self.rows
        return array


def unpadded(records: Records, padded: Mapping[str, str]) -> Records:
    """`padded` gives, for each key whose length varies, the key that tells rows from padding."""
    return records | {
        key: Ragged(records[key][records[present]], records[present].sum(1))
        for key, present in padded.items()
        if not isinstance(records[key], Ragged)
    }


def as_arrays(records: Records) -> dict[str, np.ndarray]:
    ragged = {key: x for key, x in records.items() if isinstance(x, Ragged)}
    lengths = {_LENGTHS + key: x.lengths for key, x in ragged.items()}
    return records | {key: x.rows for key, x in ragged.items()} | lengths


def from_arrays(arrays: Mapping[str, np.ndarray]) -> Records:
    """The inverse of `as_arrays`. An array without lengths stays as it is."""
    return {
        key: Ragged(x, arrays[_LENGTHS + key]) if _LENGTHS + key in arrays else x
        for key, x in arrays.items()
        if not key.startswith(_LENGTHS)
    }


class RaggedColumn:
    """A ring of rows, which grows as needed. Slots must be overwritten oldest first."""

    def __init__(self, slots: int, like: np.ndarray, allocate: Allocate) -> None:
        self._allocate = allocate
        self._ring = np.zeros((1, *like.shape[1:]), like.dtype)
        self._starts, self._lengths = np.zeros((2, slots), np.int64)
        self._written = self._held = 0  # rows; row `i` lies at `i % len(ring)`

    @property
    def nbytes(self) -> int:
        return self._ring.nbytes + self._starts.nbytes + self._lengths.nbytes

    @property
    def held_bytes(self) -> int:
        return self._ring[:1].nbytes * self._held

    def __getitem__(self, slots: np.ndarray) -> Ragged:
        lengths = self._lengths[slots]
        offsets = np.repeat(self._starts[slots] - (lengths.cumsum() - lengths), lengths)
        return Ragged(self._ring[(offsets + np.arange(len(offsets))) % len(self._ring)], lengths)

    def __setitem__(self, slots: np.ndarray, records: Ragged) -> None:
        kept, count = self._held - int(self._lengths[slots].sum()), len(records.rows)
        if kept + count > len(self._ring):
            ids, old = np.arange(max(0, self._written - kept), self._written), self._ring
            self._ring = self._allocate(((kept + count) * 3 // 2, *old.shape[1:]), old.dtype)
            self._ring[ids % len(self._ring)] = old[ids % len(old)]
        self._ring[np.arange(self._written, self._written + count) % len(self._ring)] = records.rows
        self._starts[slots] = self._written + records.lengths.cumsum() - records.lengths
        self._lengths[slots] = records.lengths
        self._written, self._held = self._written + count, kept + count
