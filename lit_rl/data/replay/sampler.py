"""Sampling by age or by priority, of those slots that hold a whole transition.

TorchRL's prioritised sampler needs a C++ extension that loads beside only one build of torch.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from lit_rl.data.replay.sum_tree import SumTree

_MIN_PRIORITY = 1e-6  # added to each priority, so that every transition can be sampled


class SlotSampler(ABC):
    """Keeps a weight for each slot, which is 0 where it can't be drawn."""

    def __init__(self, weights: np.ndarray, seed: int, alpha: float) -> None:
        self.weights, self.alpha, self.highest = weights, alpha, 1.0
        self.generator = np.random.default_rng(seed)

    @abstractmethod
    def sample(self, storage: Any, count: int) -> np.ndarray: ...

    def set_weights(self, slots: np.ndarray, weights: np.ndarray | float) -> None:
        self.weights[slots] = weights

    def admit(self, slots: np.ndarray, drawable: np.ndarray) -> None:
        self.set_weights(slots, drawable * self.highest**self.alpha)

    def measure_highest(self) -> None:
        """Reset `highest` to the highest priority that is still in the buffer."""
        if self.alpha:
            self.highest = float(self.weights.max() ** (1 / self.alpha))


class AgeSampler(SlotSampler):
    """Uniform, or with `recency` leaning toward new records.

    A record's age, as a fraction of the oldest's, is a uniform draw to the power 1 + `recency`.
    """

    def __init__(self, capacity: int, seed: int, recency: float = 0.0) -> None:
        super().__init__(np.zeros(capacity), seed, alpha=0.0)
        self._recency = recency

    def sample(self, storage: Any, count: int) -> np.ndarray:
        slots = self._any_slots(storage, count)
        # Most records are transitions, but not those that open an episode.
        while len(missing := (self.weights[slots] == 0).nonzero()[0]):
            slots[missing] = self._any_slots(storage, len(missing))
        return slots

    def _any_slots(self, storage: Any, count: int) -> np.ndarray:
        ages = len(storage) * self.generator.random(count) ** (1 + self._recency)
        return (storage.written - 1 - ages.astype(int)) % storage.max_size


class PrioritizedSampler(SlotSampler):
    """Draws a transition with probability p^alpha / sum(p^alpha) (Schaul et al., 2016).

    A new transition gets the highest priority seen so far.
    """

    def __init__(self, capacity: int, seed: int, alpha: float) -> None:
        self._tree = SumTree(capacity)
        super().__init__(self._tree.weights, seed, alpha)

    def set_weights(self, slots: np.ndarray, weights: np.ndarray | float) -> None:
        self._tree.set(slots, weights)

    def sample(self, storage: Any, count: int) -> np.ndarray:
        return self._tree.find(self.generator.random(count))

    def update_priority(self, index: Any, priority: Any) -> None:
        slots, priority = np.asarray(index), np.asarray(priority, np.float64) + _MIN_PRIORITY
        finite = np.isfinite(priority)  # a skipped update may have given NaN
        self.highest = float(priority[finite].max(initial=self.highest))
        self.set_weights(slots[finite], priority[finite] ** self.alpha)


def importance_weights(sampling_weights: np.ndarray, beta: float) -> np.ndarray:
    """Return (N P)^-beta, divided by its maximum in each minibatch.

    `sampling_weights` [minibatches, size] is proportional to the sampling probability P.
    """
    return ((sampling_weights.min(-1, keepdims=True) / sampling_weights) ** beta).astype(np.float32)
