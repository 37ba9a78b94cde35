"""Named arrays with a row for each slot, in memory or in memory-mapped files."""

import math
import os
import tempfile
from pathlib import Path

import numpy as np

from lit_rl.limits import check_disk, check_memory
from lit_rl.runs.files import writing
from lit_rl.spaces.observations import MASK
from lit_rl.spaces.parts import Arrays


class Columns:
    """A column is made on its first write, and widens for a longer set, graph or list."""

    def __init__(self, slots: int, folder: Path | None) -> None:
        self.slots, self._folder = slots, folder
        self.arrays: Arrays = {}

    def write(self, slots: np.ndarray, rows: Arrays) -> None:
        if MASK in self.arrays and MASK not in rows:
            self.arrays[MASK][slots] = True
        for key, values in rows.items():
            column = self.arrays.get(key)
            if column is None or values.shape[1:2] > column.shape[1:2]:
                column = self.arrays[key] = self._widened(key, column, values)
            if values.shape[1:] == column.shape[1:]:
                column[slots] = values
            else:
                column[slots] = 0
                column[slots, : values.shape[1]] = values

    def _widened(self, key: str, old: np.ndarray | None, values: np.ndarray) -> np.ndarray:
        if old is None:
            column = self._allocate(key, (self.slots, *values.shape[1:]), values.dtype)
            if key == MASK:  # the steps before an env's first mask allowed everything
                column[:] = True
            return column
        width = max(values.shape[1], old.shape[1] * 3 // 2)
        column = self._allocate(key, (self.slots, width, *values.shape[2:]), values.dtype)
        column[:, : old.shape[1]] = old
        return column

    def _allocate(self, key: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        held = sum(array.nbytes for array in self.arrays.values())
        what = f"The replay buffer, with {key} of shape {shape[1:]},"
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
