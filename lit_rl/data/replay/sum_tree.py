"""Drawing slots in proportion to their weights, in logarithmic time."""

import numpy as np

_BRANCHES = 32  # a wide tree has few levels, and each level costs several NumPy calls


class SumTree:
    """Each node is recomputed from its children, so no rounding error builds up.

    The top level, of up to 1,024 nodes, is searched as one row.
    """

    def __init__(self, size: int) -> None:
        self._levels: list[np.ndarray] = []  # from the leaves up, each in rows of siblings
        while not self._levels or size > _BRANCHES:
            size = -(-size // _BRANCHES)
            self._levels.append(np.zeros((size, _BRANCHES)))
        self.weights = self._levels[0].reshape(-1)

    def set(self, slots: np.ndarray, weights: np.ndarray | float) -> None:
        self.weights[slots] = weights
        for below, above in zip(self._levels, self._levels[1:], strict=False):
            slots = slots // _BRANCHES
            if len(slots) > len(below):
                slots = np.arange(len(below))
            above.reshape(-1)[slots] = below[slots].sum(1)

    def find(self, shares: np.ndarray) -> np.ndarray:
        """For each fraction in [0, 1), return the slot where the cumulative weight passes it."""
        *lower, top = self._levels
        rows, totals = np.arange(len(shares)), top.cumsum()
        # Rounding must not carry a draw past the last node that has any weight.
        rest = np.minimum(shares * totals[-1], np.nextafter(totals[-1], 0))
        nodes = totals.searchsorted(rest, side="right")
        rest -= np.where(nodes > 0, totals[nodes - 1], 0)
        for level in reversed(lower):
            totals = level[nodes].cumsum(1)
            rest = np.minimum(rest, np.nextafter(totals[:, -1], 0))
            child = (totals > rest[:, None]).argmax(1)
            rest -= np.where(child > 0, totals[rows, child - 1], 0)
            nodes = nodes * _BRANCHES + child
        return nodes
