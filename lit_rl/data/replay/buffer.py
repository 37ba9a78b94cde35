"""One rank's replay buffer: storing batches, sampling transitions or sequences, and resuming."""

from collections.abc import Iterable
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from lit_rl.data.replay.files import MissingReplay, ReplayFiles, ids_of, read_records
from lit_rl.data.replay.hindsight import Goals, Hindsight
from lit_rl.data.replay.ragged import Ragged, Records, as_arrays, from_arrays
from lit_rl.data.replay.records import NO_RECORD, as_device_records, as_records
from lit_rl.data.replay.reward_sizes import RewardSizes
from lit_rl.data.replay.sampler import AgeSampler, PrioritizedSampler, importance_weights
from lit_rl.data.replay.sequences import Sequences
from lit_rl.data.replay.settings import Replay
from lit_rl.data.replay.sizes import frames_kept_once, record_bytes
from lit_rl.data.replay.storage import RecordStorage
from lit_rl.envs.goal_info import STEP_INFO
from lit_rl.envs.spaces.observations import ObservationCodec, concatenate
from lit_rl.utils.errors import InputError
from lit_rl.utils.transfers import CPU

# These count stored bytes. A sample takes more, with both observations as floats.
_BYTES_PER_SAMPLE = 2_000_000  # more would overflow the CPU's cache
_DEVICE_BYTES_PER_SAMPLE = 64_000_000
_MOST_PRIORITIZED_MINIBATCHES = 8  # later ones would see stale priorities


class ReplayBuffer:
    """Stores collected batches, and samples n-step transitions.

    Args:
        size: The number of observations that it holds.
        stacked_frames: If above 1, an observation's first axis is a stack of this many frames.
        goals: For hindsight replay.
        sequence_length: If above 1, the rows of a minibatch form sequences of this length.
    """

    def __init__(
        self,
        settings: Replay,
        size: int,
        gamma: float,
        observations: ObservationCodec,
        stacked_frames: int = 1,
        seed: int = 0,
        device: torch.device = CPU,
        goals: Goals | None = None,
        sequence_length: int = 1,
    ) -> None:
        if device.type != "cpu" and not observations.fixed_size:
            raise InputError("model.replay.on_device takes no sets, graphs or lists of actions")
        self._settings, self._observations, self._goals = settings, observations, goals
        frames, self.device = frames_kept_once(observations, stacked_frames), device
        folder = Path(settings.folder).expanduser() if settings.folder else None
        self.storage = RecordStorage(
            size, observations, frames, settings.n_step, gamma, folder, device
        )
        self.sampler = (
            PrioritizedSampler(size, seed, settings.alpha)
            if settings.prioritized
            else AgeSampler(size, seed, settings.recency)
        )
        self.record_bytes = record_bytes(observations, frames)
        self.reward_sizes = RewardSizes()
        self.files: ReplayFiles | None = None
        share = settings.hindsight_share
        self._hindsight = None if goals is None else Hindsight(self.storage, goals, share)
        self._sequences = Sequences(self.storage, sequence_length) if sequence_length > 1 else None
        self._demonstrations: ReplayBuffer | None = None

    @property
    def transitions(self) -> int:
        return int(np.count_nonzero(self.sampler.weights))

    def store(self, batch: TensorDictBase, latest: np.ndarray) -> None:
        """Add a batch. `latest` [envs] holds each env's last record id, at first `NO_RECORD`."""
        if self._goals is not None:
            self._goals.check(batch)
        storage = self.storage
        records: Records
        if batch["action"].is_cpu or self.device.type == "cpu":
            on_host: Any = batch if batch["action"].is_cpu else batch.apply(Tensor.cpu)
            records = as_records(on_host, latest, storage.written, storage.frames)
        else:
            records = as_device_records(batch, latest, storage.written)
        info = records.pop(STEP_INFO, None)
        if info is not None and self._goals is not None and self._goals.reads_info:
            kept: Records = {STEP_INFO: Ragged(info[info > 0], np.count_nonzero(info, axis=1))}
            records |= kept
        if (count := len(records["previous"])) > storage.max_size:
            raise InputError(f"A batch takes {count:,} records, which exceeds model.buffer_size")
        if self.files is not None:
            self.files.keep_up(count)
        self._append(records)

    def set_demonstrations(self, episodes: Iterable[TensorDictBase], records: int) -> None:
        """Keep these batches [1, steps] for good, in place of any earlier ones."""
        self._demonstrations = None
        if not records:
            return
        if self.device.type != "cpu":
            raise InputError("data.demonstrations needs model.replay.on_device false")
        uniform, gamma = replace(self._settings, prioritized=False, recency=0), self.storage.gamma
        kept = ReplayBuffer(uniform, records, gamma, self._observations, goals=self._goals)
        # Share the generator, because a checkpoint saves only the main buffer's.
        self._demonstrations, kept.sampler.generator = kept, self.sampler.generator
        for episode in episodes:
            kept.store(episode, np.array([NO_RECORD]))

    def set_returns(self, gamma: float, n_step: int) -> None:
        self.storage.gamma, self.storage.n_step = gamma, n_step
        if self._demonstrations is not None:
            self._demonstrations.set_returns(gamma, n_step)

    def sample(
        self, size: int, minibatches: int = 1, beta: float = 1.0
    ) -> tuple[dict[str, Any], np.ndarray]:
        """Minibatches end to end. Return the transitions, with `weight`, and their slots.

        The slot of a demonstration is `NO_RECORD`.
        """
        if self._demonstrations is None:
            return self._sample_own(size, minibatches, beta)
        shown = max(1, round(size * self._settings.demonstration_share))
        drawn, slots = self._demonstrations.sample(shown, minibatches, beta)
        slots = np.full_like(slots, NO_RECORD)
        if shown == size:
            return drawn, slots
        own, own_slots = self._sample_own(size - shown, minibatches, beta)
        places = np.arange(minibatches * size)
        first, rest = (x.reshape(minibatches, -1) for x in np.split(places, [len(slots)]))
        order = np.concatenate([first, rest], axis=1).ravel()
        return _joined(drawn, own, order), np.concatenate([slots, own_slots])[order]

    def most_minibatches(self, size: int) -> int:
        """How many to sample in one call, which saves overhead."""
        is_on_cpu = self.device.type == "cpu"
        room = _BYTES_PER_SAMPLE if is_on_cpu else _DEVICE_BYTES_PER_SAMPLE
        most = max(1, room // (size * self.record_bytes * self.storage.frames))
        is_capped = self._settings.prioritized and is_on_cpu
        return min(most, _MOST_PRIORITIZED_MINIBATCHES) if is_capped else most

    def update_priorities(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        assert isinstance(self.sampler, PrioritizedSampler)
        is_own = slots != NO_RECORD
        self.sampler.update_priority(slots[is_own], priorities[is_own])

    def latest(self, steps: int, count: int) -> tuple[np.ndarray, dict[str, Any]]:
        """Return the rewards of the newest `steps` steps, and about `count` transitions."""
        storage = self.storage
        most_records = steps * (1 + storage.frames)  # if each step opened an episode
        slots = storage.slots(max(storage.oldest, storage.written - most_records), storage.written)
        slots = slots[storage.is_whole(slots)][-steps:]
        spaced = slots[:: 1 + len(slots) // count]
        return storage.columns.arrays["reward"][slots], storage.get(spaced)

    def rewards(self) -> np.ndarray:
        """Every reward that can be sampled, among zeros for the other slots."""
        own = self.storage.columns.arrays["reward"][: self.storage.written]
        return own if self._demonstrations is None else np.r_[own, self._demonstrations.rewards()]

    def save_to(self, folder: PathLike | None) -> None:
        """From now on, keep a copy of the records there; with None, nowhere."""
        if folder is not None and self._settings.save:
            self.files = self.files or ReplayFiles(folder, self.storage, [])
        elif self.files is not None:
            self.files.close()
            self.files = None

    def state_dict(self) -> dict[str, Any]:
        """The names of the records' files once on disk, or without a folder the records."""
        storage, sampler = self.storage, self.sampler
        held = storage.slots(storage.oldest, storage.written)
        has_records = self._settings.save and self.files is None and len(held) > 0
        has_weights = (self.files or has_records) and sampler.alpha
        return {
            "files": self.files.flush() if self.files else [],
            "records": as_arrays(storage.columns.read(held)) if has_records else None,
            "written": storage.written,
            "frames": storage.frames,
            "generator": sampler.generator.bit_generator.state,
            "alpha": sampler.alpha,
            "highest": sampler.highest,
            "weights": sampler.weights[held] if has_weights else None,
            "reward_sizes": asdict(self.reward_sizes),
            "ends_at_goal": self._goals is not None and self._goals.ends_at_goal,
        }

    def restore(self, saved: dict[str, Any], folder: PathLike | None) -> str | None:
        """Fill a new buffer, of any size, from a `state_dict`, and go on saving to its folder.

        If some records are lost, it keeps the newer ones and returns the reason.
        """
        storage, sampler, names = self.storage, self.sampler, saved["files"]
        if self._goals is not None:  # the episodes that showed it may have left the buffer
            self._goals.ends_at_goal = saved["ends_at_goal"]
        self.reward_sizes = RewardSizes(**saved["reward_sizes"])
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

    def _sample_own(
        self, size: int, minibatches: int, beta: float
    ) -> tuple[dict[str, Any], np.ndarray]:
        if self._sequences is None:
            slots = self.sampler.sample(self.storage, minibatches * size)
            drawn = self.storage.get(slots)
        else:
            drawn, slots = self._sequences.sample(self.sampler, minibatches * size)
        if self._settings.prioritized:
            weights = self.sampler.weights[slots].reshape(-1, size)
            drawn["weight"] = importance_weights(weights, beta).ravel()
        else:
            drawn["weight"] = np.ones(len(slots), np.float32)
        if self._hindsight is not None:
            self._hindsight.relabel(drawn, slots, self.sampler.generator)
        return drawn, slots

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
        storage.set(slots, records)
        for index in (self._hindsight, self._sequences):
            if index is not None:
                index.note(slots, records)
        self.sampler.admit(touched, storage.is_whole(touched))


def _joined(first: dict[str, Any], second: dict[str, Any], order: np.ndarray) -> dict[str, Any]:
    """Concatenate two samples and reorder them. Their padding and their masks may differ."""
    joined: dict[str, Any] = {}
    for name in first:
        is_nested = isinstance(first[name], dict)
        pair = [x[name] if is_nested else {name: x[name]} for x in (first, second)]
        arrays = concatenate([{key: np.asarray(x) for key, x in side.items()} for side in pair])
        arrays = {key: x[order] for key, x in arrays.items()}
        joined[name] = arrays if is_nested else arrays[name]
    return joined
