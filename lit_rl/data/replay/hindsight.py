"""Hindsight experience replay: relabelling a step with a goal reached later in its episode.

This is the "future" strategy of Andrychowicz et al. (2017).
"""

from typing import Any

import numpy as np

from lit_rl.data.replay.goals import ACHIEVED, DESIRED, NEEDS, Goals
from lit_rl.data.replay.ragged import Records
from lit_rl.data.replay.records import NO_RECORD
from lit_rl.data.replay.storage import RecordStorage
from lit_rl.envs.goal_info import STEP_INFO
from lit_rl.utils.errors import InputError

_PAIRS_TO_COMPARE = 2000  # the first relabelled ones, which are also computed one by one


class Hindsight:
    """Tracks the slots of each episode in a storage, to sample goals from a step's future."""

    def __init__(self, storage: RecordStorage, goals: Goals, share: float) -> None:
        if storage.frames > 1 or storage.columns.device.type != "cpu":
            raise InputError(
                f"{NEEDS} a buffer on the CPU, with no frame stack. "
                "Set model.replay.on_device to false, or remove the frame stack."
            )
        self._storage, self._goals, self._share = storage, goals, share
        self._pairs = 0
        self._episodes = np.empty(storage.max_size, object)  # per slot, its episode's slots
        self._positions = np.zeros(storage.max_size, int)  # per slot, its index among those

    def note(self, slots: np.ndarray, records: Records) -> None:
        """Call this after the storage has taken these records."""
        storage, episodes = self._storage, self._episodes
        for slot, previous in zip(slots.tolist(), records["previous"].tolist(), strict=True):
            own = episodes[previous % storage.max_size] if previous >= storage.oldest else []
            episodes[slot], self._positions[slot] = own, len(own)
            own.append(slot)

    def relabel(self, drawn: dict[str, Any], slots: np.ndarray, rng: np.random.Generator) -> None:
        """Give a share of the transitions drawn from these slots new goals, in place."""
        rows = np.flatnonzero(rng.random(len(slots)) < self._share)
        if not len(rows):
            return
        chosen = slots[rows]
        episodes = self._episodes[chosen]
        places = rng.integers(self._positions[chosen], list(map(len, episodes)))
        futures = [own[place] for own, place in zip(episodes, places.tolist(), strict=True)]
        goals = self._storage.columns.arrays[ACHIEVED][futures]
        drawn["reward"][rows], drawn["discount"][rows], last = self._replayed(chosen, goals)
        if self._storage.n_step > 1:  # a new goal may terminate the n-step return sooner
            ends = self._storage.last_steps(slots)
            ends[rows] = last
            drawn["next_observation"] = self._storage.observations_at(ends)
        for side in ("observation", "next_observation"):
            drawn[side][DESIRED][rows] = goals

    def _replayed(self, slots: np.ndarray, goals: np.ndarray) -> tuple[np.ndarray, ...]:
        """Recompute `RecordStorage.get`'s n-step reward, discount and last slot for `goals`."""
        storage, arrays = self._storage, self._storage.columns.arrays
        last, total, discount = slots.copy(), np.zeros(len(slots)), np.ones(len(slots))
        going, now = np.arange(len(slots)), slots
        for _ in range(storage.n_step):
            info = arrays[STEP_INFO][now].padded() if STEP_INFO in arrays else None
            reward, terminated = self._goals.outcomes(
                arrays[ACHIEVED][now], goals[going], info, self._pairs < _PAIRS_TO_COMPARE
            )
            self._pairs += len(now)
            terminated |= arrays["terminated"][now]
            total[going] += discount[going] * reward
            discount[going] *= storage.gamma * ~terminated
            last[going], now = now, storage.following[now]
            goes_on = ~terminated & (now != NO_RECORD)
            if not goes_on.any():
                break
            going, now = going[goes_on], now[goes_on]
        return total, discount, last
