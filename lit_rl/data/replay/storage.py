"""A ring of records, read back as n-step transitions.

TorchRL's storages would keep each frame of a stack eight times, and its n-step transform leaves
`terminated` unshifted.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from lit_rl.data.replay.columns import Columns
from lit_rl.data.replay.ragged import Records, unpadded
from lit_rl.data.replay.records import NO_RECORD, NUMBER, is_stacked
from lit_rl.envs.spaces.observations import ObservationCodec, is_observation_key
from lit_rl.utils.transfers import CPU, upload_together


class RecordStorage:
    """The record with id `i` lies in slot `i % max_size`, from `oldest` up to `written`."""

    def __init__(
        self,
        capacity: int,
        observations: ObservationCodec,
        frames: int,
        n_step: int,
        gamma: float,
        folder: Path | None,
        device: torch.device = CPU,
    ) -> None:
        self.max_size, self.frames, self.n_step, self.gamma = capacity, frames, n_step, gamma
        self._padded = observations.padded
        self.columns = Columns(capacity, folder, device)
        self.oldest = self.written = 0
        self.following = np.full(capacity, NO_RECORD)  # the slot of each record's successor

    def __len__(self) -> int:
        return self.written - self.oldest

    def set(self, slots: np.ndarray, data: Records) -> None:
        previous = data["previous"]
        self.columns.write(slots, unpadded(data, self._padded))
        self.written += len(slots)
        self.oldest = max(self.oldest, self.written - self.max_size)
        self.following[slots] = NO_RECORD
        linked = previous >= self.oldest
        self.following[previous[linked] % self.max_size] = slots[linked]

    def get(self, slots: np.ndarray) -> dict[str, Any]:
        """The transitions whose first step is in these slots.

        Each spans `n_step` steps, or as many as its episode has so far. `reward` is their
        discounted sum, as each number in `info` is. `discount` multiplies the value of
        `next_observation`.
        """
        arrays, last = self.columns.arrays, slots
        summed = ["reward", *(key for key in arrays if key.startswith(NUMBER))]
        first, sums = last, {key: arrays[key][last].astype(np.float64) for key in summed}
        discount = np.full(len(last), float(self.gamma))
        for _ in range(self.n_step - 1):
            goes_on = self.following[last] != NO_RECORD
            last = np.where(goes_on, self.following[last], last)
            for key, total in sums.items():
                total += goes_on * discount * arrays[key][last]
            discount[goes_on] *= self.gamma
        places: Any = {
            "before": self._stack(self._before(first)),
            "first": first,
            "last": self._stack(last),
        }
        if self.columns.device.type != "cpu":
            places = upload_together(places, self.columns.device)
        return {
            "observation": self._observations(places["before"]),
            "action": arrays["action"][places["first"]],
            "reward": sums.pop("reward").astype(np.float32),
            "info": {key.removeprefix(NUMBER): x.astype(np.float32) for key, x in sums.items()},
            "discount": (discount * ~arrays["terminated"][last]).astype(np.float32),
            "next_observation": self._observations(places["last"]),
        }

    def last_steps(self, slots: np.ndarray) -> np.ndarray:
        """The slot of each transition's last step."""
        for _ in range(self.n_step - 1):
            slots = np.where(self.following[slots] != NO_RECORD, self.following[slots], slots)
        return slots

    def observations_at(self, slots: np.ndarray) -> dict[str, Any]:
        return self._observations(self._stack(slots))

    def forget_before(self, first_id: int) -> None:
        self.oldest = self.written = first_id
        self.following[:] = NO_RECORD

    def is_whole(self, slots: np.ndarray) -> np.ndarray:
        """Whether each slot holds a step whose starting observation still has all its frames."""
        whole = self.columns.arrays["is_step"][slots]
        for _ in range(self.frames):
            whole &= self.columns.arrays["previous"][slots] >= self.oldest
            slots = self._before(slots)
        return whole

    def dependents_of(self, slots: np.ndarray) -> np.ndarray:
        """The slots of the steps that can't be read without these."""
        found = []
        for _ in range(self.frames):
            slots = self.following[slots]
            slots = slots[slots != NO_RECORD]
            found.append(slots)
        return np.concatenate(found)

    def slots(self, first_id: int, end_id: int) -> np.ndarray:
        return np.arange(first_id, end_id) % self.max_size

    def _before(self, slots: np.ndarray) -> np.ndarray:
        return self.columns.arrays["previous"][slots] % self.max_size

    def _stack(self, slots: np.ndarray) -> np.ndarray:
        """The slots [samples, frames] of each observation's frames, from the oldest."""
        stack = [slots]
        while len(stack) < self.frames:
            stack.insert(0, self._before(stack[0]))
        return np.stack(stack, 1) if self.frames > 1 else slots[:, None]

    def _observations(self, stack: Any) -> dict[str, Any]:
        found = {
            key: _rows(column, stack if is_stacked(key, self.frames) else stack[:, -1])
            for key, column in self.columns.arrays.items()
            if is_observation_key(key)
        }
        return found | {key: found[key].padded() for key in self._padded}


def _rows(column: Any, slots: Any) -> Any:
    """For short rows, `take` is several times as fast as indexing."""
    return column.take(slots, 0) if type(column) is np.ndarray else column[slots]
