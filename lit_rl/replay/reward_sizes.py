"""The sizes of the rewards in a replay buffer: what their unit is, and which are wild readings."""

import math
from dataclasses import dataclass

import numpy as np

from lit_rl.functional.outliers import OUTLIER_FACTOR
from lit_rl.notices import warn_once

# Ordinary tasks reach a thousand, with a goal's bonus over a step's cost.
_WILD_FACTOR = 10_000.0


@dataclass
class RewardSizes:
    """As last measured. A wild reading would be replayed for as long as it stays in the buffer."""

    largest: float = 0.0
    usual: float = math.inf  # the largest size that has come often enough to be part of the task

    def measure(self, stored: np.ndarray, drawn: np.ndarray, often: int) -> tuple[int, float]:
        """Return the count of the nonzero rewards, and the sum of their squares as they are learnt.

        The `drawn` ones stand in while all the stored ones are 0, as they can be under hindsight.
        """
        rewards = stored[stored != 0]
        sizes = np.abs(rewards if len(rewards) else drawn[drawn != 0], dtype=np.float64)
        if len(sizes) == 0:
            return 0, 0.0
        place = min(often, (len(sizes) + 1) // 2)
        self.usual = float(np.partition(sizes, -place)[-place])
        self.largest = float(max(sizes.max(), np.abs(drawn).max()))
        if sizes.max() > _WILD_FACTOR * self.usual:
            warn_once(
                f"A reward is over {_WILD_FACTOR:,.0f} times the usual size. Until {often} steps "
                f"have had such a reward, it is learnt as {OUTLIER_FACTOR:.0f} times that size."
            )
        return len(sizes), float(np.square(self.tamed(sizes)).sum())

    def tamed(self, rewards: np.ndarray) -> np.ndarray:
        """The same rewards, with each wild reading cut down."""
        if self.largest <= (limit := _WILD_FACTOR * self.usual):
            return rewards
        cut = rewards.clip(-OUTLIER_FACTOR * self.usual, OUTLIER_FACTOR * self.usual)
        return np.where(np.abs(rewards) > limit, cut, rewards)
