"""Hindsight experience replay: relabelling a step with a goal reached later in its episode.

This is the "future" strategy of Andrychowicz et al. (2017).
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from lit_rl.errors import InputError, first_line
from lit_rl.notices import log
from lit_rl.replay.ragged import Records
from lit_rl.replay.records import NO_RECORD
from lit_rl.replay.storage import RecordStorage
from lit_rl.spaces.batches import IS_REAL
from lit_rl.spaces.observations import ObservationCodec
from lit_rl.spaces.parts import Leaf

ACHIEVED, DESIRED = "observation/achieved_goal", "observation/desired_goal"
_NEEDS = "model.replay.hindsight needs"


class Goals:
    """Applies a goal env's `compute_reward` and `compute_terminated` to batches of goals."""

    def __init__(
        self,
        observations: ObservationCodec,
        compute_reward: Callable[..., Any] | None,
        compute_terminated: Callable[..., Any] | None,
        clip_rewards: bool,
    ) -> None:
        parts = {part.key: part for part in observations.parts if isinstance(part, Leaf)}
        if not {ACHIEVED, DESIRED} <= parts.keys():
            raise InputError(
                f"{_NEEDS} the arrays achieved_goal and desired_goal in the observation"
            )
        if parts[ACHIEVED].shape != parts[DESIRED].shape:
            raise InputError(f"{_NEEDS} achieved_goal and desired_goal to have the same shape")
        if compute_reward is None:
            raise InputError(
                f"{_NEEDS} the env's compute_reward(achieved_goal, desired_goal, info)"
            )
        self._start = 0 if parts[DESIRED].choices is None else parts[DESIRED].space.start
        self._rules = {"compute_reward": compute_reward, "compute_terminated": compute_terminated}
        self.ends_at_goal = False
        self._limit = 1 if clip_rewards else np.inf
        # Use more rows than a goal has elements, to tell per-row results from per-element ones.
        example = np.zeros((parts[DESIRED].space.sample().size + 2, *parts[DESIRED].shape))
        example = example.astype(parts[DESIRED].dtype) + self._start
        self._takes_batches = {name: _takes_batches(x, example) for name, x in self._rules.items()}
        self.outcomes(*[example - self._start] * 2)

    def outcomes(self, achieved: np.ndarray, desired: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each pair's reward, and whether it terminates the episode."""
        pairs = (
            (achieved + self._start, desired + self._start)
            if np.any(self._start)
            else (achieved, desired)
        )
        reward, terminated = (self._apply(name, *pairs) for name in self._rules)
        if self.ends_at_goal:
            terminated = reward == self._apply("compute_reward", pairs[1], pairs[1])
        return reward.clip(-self._limit, self._limit), terminated > 0

    def check(self, batch: Any) -> None:
        """Check the rules against real steps, or relabelled ones could silently differ."""
        achieved, desired, given, terminated = _real_steps(batch)
        computed, should_end = self.outcomes(achieved, desired)
        if (wrong := np.flatnonzero(~np.isclose(computed, given, rtol=1e-3, atol=1e-4))).size:
            raise InputError(
                f"{_NEEDS} compute_reward to give the step's reward, but it gave "
                f"{computed[wrong[0]]:.4g} where the step gave {given[wrong[0]]:.4g}. "
                "Does a wrapper change them, or are demonstrations from another env?"
            )
        if self._rules["compute_terminated"] and (should_end & ~terminated).any():
            raise InputError(
                f"{_NEEDS} compute_terminated to agree with the env, "
                "but it was true for a step that did not terminate"
            )

    def note_terminations(self, achieved: np.ndarray, desired: np.ndarray) -> None:
        """Infer `compute_terminated` from real terminations. SB3's goal envs have none."""
        if self._rules["compute_terminated"] or self.ends_at_goal or not len(achieved):
            return
        if (self.outcomes(achieved, desired)[0] == self.outcomes(desired, desired)[0]).any():
            self.ends_at_goal = True
            log.info(
                "An episode has terminated at its goal, so relabelled ones now do too. "
                "Give the env compute_terminated to have that from the start."
            )

    def _apply(self, name: str, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        if (rule := self._rules[name]) is None:
            return np.zeros(len(achieved))
        try:
            if self._takes_batches[name]:
                return np.asarray(rule(achieved, desired, _infos(len(achieved))), float)
            rows = [rule(x, y, {}) for x, y in zip(achieved, desired, strict=True)]
            return np.array(rows, float).reshape(len(achieved))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise InputError(
                f"{_NEEDS} {name} to work from the two goals alone, with an empty info, "
                f"but it raised {type(error).__name__}: {first_line(error)}"
            ) from None


class Hindsight:
    """Tracks the slots of each episode in a storage, to sample goals from a step's future."""

    def __init__(self, storage: RecordStorage, goals: Goals, share: float) -> None:
        if storage.frames > 1 or storage.columns.device.type != "cpu":
            raise InputError(
                f"{_NEEDS} a buffer on the CPU, with no frame stack. "
                "Set model.replay.on_device to false, or remove the frame stack."
            )
        self._storage, self._goals, self._share = storage, goals, share
        self._episodes = np.empty(storage.max_size, object)  # per slot, its episode's slots
        self._positions = np.zeros(storage.max_size, int)  # per slot, its index among those

    def note(self, slots: np.ndarray, records: Records) -> None:
        """Call this after the storage has taken these records."""
        storage, episodes = self._storage, self._episodes
        for slot, previous in zip(slots.tolist(), records["previous"].tolist(), strict=True):
            own = episodes[previous % storage.max_size] if previous >= storage.oldest else []
            episodes[slot], self._positions[slot] = own, len(own)
            own.append(slot)
        ended = np.asarray(records["terminated"])
        self._goals.note_terminations(records[ACHIEVED][ended], records[DESIRED][ended])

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
            reward, terminated = self._goals.outcomes(arrays[ACHIEVED][now], goals[going])
            terminated |= arrays["terminated"][now]
            total[going] += discount[going] * reward
            discount[going] *= storage.gamma * ~terminated
            last[going], now = now, storage.following[now]
            goes_on = ~terminated & (now != NO_RECORD)
            if not goes_on.any():
                break
            going, now = going[goes_on], now[goes_on]
        return total, discount, last


def _real_steps(batch: Any) -> list[np.ndarray]:
    """The achieved and desired goals, rewards and terminations, without autoreset steps."""
    after = batch["next"]
    columns = after[ACHIEVED], batch[DESIRED], after["reward"][..., 0], after["terminated"][..., 0]
    is_real = batch.get(IS_REAL, None)
    rows = slice(None) if is_real is None else is_real.flatten()
    return [x.flatten(0, 1)[rows].numpy() for x in columns]


def _takes_batches(rule: Callable[..., Any] | None, goals: np.ndarray) -> bool:
    """Whether the function is vectorised. Gymnasium-Robotics has both kinds."""
    try:
        count = len(goals)
        return rule is not None and np.shape(rule(goals, goals, _infos(count))) == (count,)
    except (LookupError, TypeError, ValueError, AssertionError, AttributeError):
        return False


def _infos(count: int) -> np.ndarray:
    return np.full(count, {})
