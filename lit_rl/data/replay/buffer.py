"""TorchRL's ReplayBuffer over our storage and sampler, and what a resume needs of it."""

import math
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import ReplayBuffer, RoundRobinWriter

from lit_rl.data.replay.files import MissingReplay, ReplayFiles, ids_of, read_records
from lit_rl.data.replay.hindsight import Hindsight
from lit_rl.data.replay.ragged import Ragged, Records, as_arrays, from_arrays
from lit_rl.data.replay.records import as_device_records, as_records
from lit_rl.data.replay.sampler import SlotSampler
from lit_rl.data.replay.storage import RecordStorage
from lit_rl.envs.goal_info import STEP_INFO
from lit_rl.envs.spaces.actions import ActionCodec
from lit_rl.envs.spaces.observations import ObservationCodec
from lit_rl.envs.spaces.parts import ASSUMED_ROWS
from lit_rl.utils.errors import InputError

_BOOKKEEPING_BYTES = 32  # of a record: reward, flags, two links and a priority


class TransitionBuffer(ReplayBuffer):
    """Stores collected batches, and samples n-step transitions."""

    storage: RecordStorage
    sampler: SlotSampler

    def __init__(self, storage: RecordStorage, sampler: SlotSampler) -> None:
        writer = RoundRobinWriter(compilable=True)
        super().__init__(storage=storage, sampler=sampler, writer=writer, collate_fn=_unchanged)
        self.files: ReplayFiles | None = None
        self.hindsight: Hindsight | None = None

    @property
    def transitions(self) -> int:
        return int(np.count_nonzero(self.sampler.weights))

    def store(self, batch: TensorDictBase, latest: np.ndarray) -> None:
        """Add a batch. `latest` [envs] holds each env's last record id, at first `NO_RECORD`."""
        storage = self.storage
        records: Records
        if batch["action"].is_cpu or storage.columns.device.type == "cpu":
            on_host: Any = batch if batch["action"].is_cpu else batch.apply(Tensor.cpu)
            records = as_records(on_host, latest, storage.written, storage.frames)
        else:
            records = as_device_records(batch, latest, storage.written)
        info = records.pop(STEP_INFO, None)
        if info is not None and self.hindsight is not None and self.hindsight.needs_info:
            kept: Records = {STEP_INFO: Ragged(info[info > 0], np.count_nonzero(info, axis=1))}
            records |= kept
        if (count := len(records["previous"])) > storage.max_size:
            raise InputError(f"A batch takes {count:,} records, which exceeds model.buffer_size")
        if self.files is not None:
            self.files.keep_up(count)
        self._append(records)

    def save_to(self, folder: PathLike | None) -> None:
        """From now on, keep a copy of the records there; with None, nowhere."""
        if self.files is not None:
            self.files.close()
        self.files = None if folder is None else ReplayFiles(folder, self.storage, [])

    def checkpoint(self, with_records: bool = False) -> dict[str, Any]:
        """The names of the records' files, once they are on disk, and the rest of the state.

        Without a folder for files, `with_records` puts the records themselves in it.
        """
        storage, sampler = self.storage, self.sampler
        held = storage.slots(storage.oldest, storage.written)
        with_records = with_records and self.files is None and len(held) > 0
        return {
            "files": self.files.flush() if self.files else [],
            "records": as_arrays(storage.columns.read(held)) if with_records else None,
            "written": storage.written,
            "frames": storage.frames,
            "generator": sampler.generator.bit_generator.state,
            "alpha": sampler.alpha,
            "highest": sampler.highest,
            "weights": sampler.weights[held]
            if (self.files or with_records) and sampler.alpha
            else None,
        }

    def restore(self, saved: dict[str, Any], folder: PathLike | None) -> str | None:
        """Fill a new buffer, of any size, from a `checkpoint`, and go on saving to its folder.

        If some records are lost, it keeps the newer ones and returns the reason.
        """
        storage, sampler, names = self.storage, self.sampler, saved["files"]
        inside = saved["records"] and from_arrays(saved["records"])
        reason = (
            "model.replay.save was false" if saved["written"] and not (names or inside) else None
        )
        if saved["frames"] != storage.frames:
            reason, names, inside = "its frames were stacked in another way", [], None
        sampler.generator.bit_generator.state = saved["generator"]
        sampler.highest = saved["highest"]
        self._start_at(ids_of(names[0]).start if names else saved["written"])
        if inside:
            self._start_at(saved["written"] - len(inside["previous"]))
            self._append_all(inside)
        for name in names:
            try:
                self._append_all(read_records(Path(folder or ""), name))
            except MissingReplay as error:
                reason = str(error)
                self._start_at(ids_of(name).stop)
        if saved["weights"] is not None and len(storage):
            weights = saved["weights"][-len(storage) :]
            slots = storage.slots(storage.written - len(weights), storage.written)
            kept = (weights > 0) & storage.is_whole(slots)
            sampler.set_weights(slots[kept], weights[kept] ** (sampler.alpha / saved["alpha"]))
        self.files = None if folder is None else ReplayFiles(folder, storage, names)
        return reason

    def _append_all(self, records: Records) -> None:
        for start in range(0, len(records["previous"]), size := self.storage.max_size):
            self._append({key: x[start : start + size] for key, x in records.items()})

    def _start_at(self, first_id: int) -> None:
        """Empty the buffer, so that the next record has this id."""
        storage = self.storage
        self.sampler.set_weights(storage.slots(storage.oldest, storage.written), 0)
        storage.forget_before(first_id)

    def _append(self, records: Records) -> None:
        storage = self.storage
        slots = storage.slots(storage.written, storage.written + len(records["previous"]))
        touched = np.concatenate([slots, storage.dependents_of(slots)])
        storage.set(slots, records)  # `extend` would take three times as long
        if self.hindsight is not None:
            self.hindsight.note(slots, records)
        self.sampler.admit(touched, storage.is_whole(touched))


def frames_kept_once(observations: ObservationCodec, stacked_frames: int) -> int:
    """Return the frame stack depth if each frame is stored once, or 1 if stacks are kept whole."""
    stacked = all(leaf.shape[:1] == (stacked_frames,) for leaf in observations.leaves)
    return stacked_frames if stacked and observations.fixed_size else 1


def record_bytes(observations: ObservationCodec, actions: ActionCodec, frames: int) -> int:
    """Return a record's size. It is an estimate for sets and graphs, whose size can vary."""
    size = sum(
        (ASSUMED_ROWS if leaf.present else 1) * math.prod(leaf.shape) * leaf.dtype.itemsize
        for leaf in observations.leaves
    )
    mask = sum(actions.choices) * observations.has_mask
    return size // frames + mask + 4 * actions.width + _BOOKKEEPING_BYTES


def _unchanged(transitions: dict[str, Any]) -> dict[str, Any]:
    return transitions
