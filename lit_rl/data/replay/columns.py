"""Named arrays with a row for each slot, in memory or in memory-mapped files."""

import math
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_rl.data.replay.ragged import Ragged, RaggedColumn, Records
from lit_rl.envs.goal_info import STEP_INFO
from lit_rl.envs.spaces.observations import MASK, is_observation_key
from lit_rl.utils.errors import InputError
from lit_rl.utils.files import writing
from lit_rl.utils.limits import check_disk, check_memory
from lit_rl.utils.transfers import CPU, upload


class DeviceColumn:
    """A column on a GPU. Writes are in ring order, so they need slices but no index tensors."""

    def __init__(self, rows: Tensor) -> None:
        self._rows, self.nbytes = rows, rows.numel() * rows.element_size()

    def __getitem__(self, slots: Any) -> Tensor:
        return self._rows[slots]

    def __setitem__(self, slots: np.ndarray, values: Any) -> None:
        first, device = int(slots[0]), self._rows.device
        values = upload(torch.as_tensor(values), device).expand(len(slots), *self._rows.shape[1:])
        before_end = min(len(slots), len(self._rows) - first)
        self._rows[first : first + before_end] = values[:before_end]
        self._rows[: len(slots) - before_end] = values[before_end:]


class Columns:
    """A column is made on its first write. Only observations and actions go on a device."""

    def __init__(self, slots: int, folder: Path | None, device: torch.device = CPU) -> None:
        self.slots, self._folder, self.device = slots, folder, device
        self.arrays: dict[str, Any] = {}  # arrays, `RaggedColumn`s or `DeviceColumn`s

    def read(self, slots: np.ndarray) -> Records:
        """Whole records, on the host."""
        found = {key: column[slots] for key, column in self.arrays.items()}
        return {key: x.cpu().numpy() if torch.is_tensor(x) else x for key, x in found.items()}

    def write(self, slots: np.ndarray, records: Records) -> None:
        if MASK in self.arrays and MASK not in records:
            self.arrays[MASK][slots] = True
        if STEP_INFO in self.arrays and STEP_INFO not in records:
            self.arrays[STEP_INFO][slots] = Ragged(np.zeros(0, np.uint8), np.zeros_like(slots))
        for key, values in records.items():
            if key not in self.arrays:
                self.arrays[key] = self._column_for(key, values)
            self.arrays[key][slots] = values

    def record_bytes(self, count: int) -> float:
        """The mean over the `count` records that are held."""
        return sum(
            x.held_bytes / max(1, count) if isinstance(x, RaggedColumn) else x.nbytes / self.slots
            for x in self.arrays.values()
        )

    def _column_for(self, key: str, values: Any) -> Any:
        if isinstance(values, Ragged):
            return RaggedColumn(self.slots, values.rows, partial(self._allocate, key))
        if self.device.type != "cpu" and (key == "action" or is_observation_key(key)):
            return self._on_device(key, upload(torch.as_tensor(values[:1]), self.device))
        column = self._allocate(key, (self.slots, *values.shape[1:]), values.dtype)
        if key == MASK:  # before an env's first mask, every action was legal
            column[:] = True
        return column

    def _on_device(self, key: str, row: Tensor) -> DeviceColumn:
        try:
            return DeviceColumn(row.new_full((self.slots, *row.shape[1:]), key == MASK))
        except torch.OutOfMemoryError:
            raise InputError(
                f"The replay buffer's {key} does not fit on {self.device}. "
                "Lower model.buffer_size, or set model.replay.on_device to false."
            ) from None

    def _allocate(self, key: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        held = sum(array.nbytes for array in self.arrays.values())
        what = f"The replay buffer, with {key} of shape {shape},"
        if self._folder is None or size == 0:
            check_memory(what, held + size, "Lower model.buffer_size, or set model.replay.folder.")
            return np.zeros(shape, dtype)
        check_disk(what, size, self._folder, "Lower model.buffer_size.")
        # The file is anonymous, so it is deleted however the process ends.
        with writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self._folder) as file:
                if hasattr(os, "posix_fallocate"):  # or a full disk would cause a SIGBUS later
                    os.posix_fallocate(file.fileno(), 0, size)
                return np.asarray(np.memmap(file, dtype, "r+", shape=shape))
