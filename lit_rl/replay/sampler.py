"""Prioritised sampling (Schaul et al., 2016).

TorchRL's own needs a C++ extension that loads beside only one build of torch.
"""

from typing import Any

import numpy as np
from torchrl.data import RandomSampler

from lit_rl.replay.sum_tree import SumTree

_LEAST_PRIORITY = 1e-6  # added to each, so that no transition is out of reach


class ProportionalSampler(RandomSampler):
    """Draws a transition with probability p^alpha / sum(p^alpha); with alpha 0, uniformly.

    A new transition gets the highest priority seen so far. Other slots have no weight.
    """

    def __init__(self, capacity: int, alpha: float, seed: int) -> None:
        super().__init__()
        self.alpha, self.highest = alpha, 1.0
        self.generator = np.random.default_rng(seed)
        self.tree = SumTree(capacity)

    def admit(self, slots: np.ndarray, drawable: np.ndarray) -> None:
        self.tree.set(slots, drawable * self.highest**self.alpha)

    def sample(self, storage: Any, batch_size: int) -> tuple[np.ndarray, dict[str, Any]]:
        slots = self.tree.find(self.generator.random(batch_size))
        return slots, {"odds": self.tree.weights[slots]}

    def update_priority(self, index: Any, priority: Any, *, storage: Any = None) -> None:
        slots, priority = np.asarray(index), np.asarray(priority, np.float64) + _LEAST_PRIORITY
        finite = np.isfinite(priority)  # a skipped update may have given NaN
        self.highest = float(priority[finite].max(initial=self.highest))
        self.tree.set(slots[finite], priority[finite] ** self.alpha)


def importance_weights(odds: np.ndarray, beta: float) -> np.ndarray:
    """(N P)^-beta over its largest value in each minibatch, for `odds` [minibatches, size]."""
    return ((odds.min(-1, keepdims=True) / odds) ** beta).astype(np.float32)
