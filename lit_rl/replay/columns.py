"""Named arrays with a row for each slot, in memory or in memory-mapped files."""

import math
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lit_rl.limits import check_disk, check_memory
from lit_rl.replay.ragged import Ragged, RaggedColumn, Records
from lit_rl.runs.files import writing
from lit_rl.spaces.observations import MASK


class Columns:
    """A column is made on its first write."""

    def __init__(self, slots: int, folder: Path | None) -> None:
        self.slots, self._folder = slots, folder
        self.arrays: dict[str, Any] = {}  # arrays, or `RaggedColumn`s

    def write(self, slots: np.ndarray, records: Records) -> None:
        if MASK in self.arrays and MASK not in records:
            self.arrays[MASK][slots] = True
        for key, values in records.items():
            if key not in self.arrays:
                self.arrays[key] = self._column_for(key, values)
            self.arrays[key][slots] = values

    def record_bytes(self, count: int) -> float:
        """The mean over the `count` records that are held."""
        return sum(
            x.held_bytes / max(1, count) if isinstance(x, RaggedColumn) else x[:1].nbytes
            for x in self.arrays.values()
        )

    def _column_for(self, key: str, values: np.ndarray | Ragged) -> np.ndarray | RaggedColumn:
        if isinstance(values, Ragged):
            return RaggedColumn(self.slots, values.rows, partial(self._allocate, key))
        column = self._allocate(key, (self.slots, *values.shape[1:]), values.dtype)
        if key == MASK:  # the steps before an env's first mask allowed everything
            column[:] = True
        return column

    def _allocate(self, key: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        held = sum(array.nbytes for array in self.arrays.values())
        what = f"The replay buffer, with {key} of shape {shape},"
        if self._folder is None or size == 0:
            check_memory(what, held + size, "Lower model.buffer_size, or set model.replay.folder.")
            return np.zeros(shape, dtype)
        check_disk(what, size, self._folder, "Lower model.buffer_size.")
        # The file has no name, so it goes with the process, however that ends.
        with writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self._folder) as file:
                if hasattr(os, "posix_fallocate"):  # or a full disk would be a SIGBUS later
                    os.posix_fallocate(file.fileno(), 0, size)
                return np.asarray(np.memmap(file, dtype, "r+", shape=shape))
