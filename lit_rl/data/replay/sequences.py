"""Sampling runs of consecutive steps from replay."""

from typing import Any

import numpy as np

from lit_rl.data.replay.ragged import Records
from lit_rl.data.replay.records import NO_RECORD
from lit_rl.data.replay.sampler import SlotSampler
from lit_rl.data.replay.storage import RecordStorage
from lit_rl.networks.memory import CONTINUES


class Sequences:
    """A sequence starts at any step. Where its episode ends, it goes on from another's first step.

    So nothing is padded, and an episode's first steps are sampled as often as its last.
    """

    def __init__(self, storage: RecordStorage, length: int) -> None:
        self._storage, self._length = storage, length
        self._openings = np.zeros(0, int)  # the id of each episode's first record

    def note(self, slots: np.ndarray, records: Records) -> None:
        """Call this after the storage has taken these records."""
        storage = self._storage
        new = storage.written - len(slots) + np.flatnonzero(records["previous"] == NO_RECORD)
        ids = np.concatenate([self._openings, new])
        self._openings = ids[np.searchsorted(ids, storage.oldest) :]

    def sample(self, sampler: SlotSampler, rows: int) -> tuple[dict[str, Any], np.ndarray]:
        """Transitions that form sequences end to end, and their slots."""
        storage, count = self._storage, rows // self._length
        columns, flags = [sampler.sample(storage, count)], [np.zeros(count, bool)]
        while len(columns) < self._length:
            columns.append(slots := storage.following[columns[-1]])
            flags.append(slots != NO_RECORD)
            if ended := count - int(flags[-1].sum()):
                slots[~flags[-1]] = self._first_steps(sampler, ended)
        slots, continues = np.stack(columns, 1).ravel(), np.stack(flags, 1).ravel()
        drawn, last = storage.get(slots), storage.last_steps(slots)
        drawn["observation"][CONTINUES] = continues
        # Near an episode's end, several n-step transitions reach the same observation.
        drawn["next_observation"][CONTINUES] = continues & (last != np.roll(last, 1))
        return drawn, slots

    def _first_steps(self, sampler: SlotSampler, count: int) -> np.ndarray:
        storage = self._storage
        if not len(self._openings):  # the episodes are longer than the buffer
            return sampler.sample(storage, count)
        slots = sampler.generator.choice(self._openings, count) % storage.max_size
        for _ in range(storage.frames):
            slots = storage.following[slots]
        return slots
