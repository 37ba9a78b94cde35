"""The sizes of the rewards in a replay buffer: what their unit is, and which are wild readings."""

import math
from dataclasses import dataclass

import numpy as np

from lit_rl.utils.notices import warn_once
from lit_rl.utils.outliers import OUTLIER_FACTOR, RECURRENCES

# Ordinary tasks reach a thousand, with a goal's bonus over a step's cost.
_WILD_FACTOR = 2000.0
_STEPS_TO_RECUR = 2000


@dataclass
class RewardSizes:
    """As last measured. A wild reading would be replayed for as long as it stays in the buffer."""

    largest: float = 0.0
    usual: float = math.inf  # the largest size that has come often enough to be part of the task
    factor: float = _WILD_FACTOR  # how many times that size a reward may have

    def measure(self, stored: np.ndarray, drawn: np.ndarray, envs: int) -> tuple[int, float]:
        """Return the count of the nonzero rewards, and the sum of their squares as they are learnt.

        The `drawn` ones stand in while all the stored ones are 0, as they can be under hindsight.
        """
        sizes = np.abs(stored if stored.any() else drawn, dtype=np.float64)
        if not sizes.any():
            return 0, 0.0
        # A fault may hit every env at once, so what counts is at how many times a size has come.
        peaks = np.maximum.reduceat(sizes, np.arange(0, len(sizes), envs))
        is_lone = np.count_nonzero(peaks > peaks.max() / OUTLIER_FACTOR) == 1
        has_waited = (len(peaks) - peaks.argmax()) * envs > _STEPS_TO_RECUR
        self.factor = OUTLIER_FACTOR if is_lone and has_waited else _WILD_FACTOR
        sizes, peaks = sizes[sizes != 0], peaks[peaks != 0]
        place = min(RECURRENCES, (len(peaks) + 1) // 2)
        self.usual = float(np.partition(peaks, -place)[-place])
        self.largest = float(max(sizes.max(), np.abs(drawn).max()))
        if sizes.max() > self.factor * self.usual:
            warn_once(
                f"A reward is over {self.factor:,.0f} times the usual size. Until it has come "
                f"more often, it is learnt as {OUTLIER_FACTOR:.0f} times that size."
            )
        return len(sizes), float(np.square(self.tamed(sizes)).sum())

    def tamed(self, rewards: np.ndarray) -> np.ndarray:
        """The same rewards, with each wild reading cut down."""
        if self.largest <= (limit := self.factor * self.usual):
            return rewards
        cut = rewards.clip(-OUTLIER_FACTOR * self.usual, OUTLIER_FACTOR * self.usual)
        return np.where(np.abs(rewards) > limit, cut, rewards)
