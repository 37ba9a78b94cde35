"""A log's actions may be from before the env clipped them to its bounds."""

import numpy as np

from lit_rl.envs.spaces.actions import ActionCodec, BoxAction
from lit_rl.utils.errors import InputError

_ROUNDING = 1e-4
_FAR = 2  # beyond a bound, by the width of the range
_MOST_OUTSIDE, _MOST_FAR = 2 / 3, 0.1  # shares of the steps


class Clipping:
    """Clips action vectors, in which the bounds of a Box are at -1 and 1."""

    def __init__(self, actions: ActionCodec) -> None:
        self._boxes = boxes = [x for x in actions.columns if isinstance(x, BoxAction)]
        self._width, self._steps = actions.continuous, 0
        bounds = [box.scaled(np.stack([box.low, box.high])) for box in boxes]
        both: np.ndarray = np.concatenate([np.zeros((2, 0)), *bounds], 1)
        self._low, self._high = both[0], both[1]
        self._outside, self._far = np.zeros((2, self._width))

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        if not self._outside.any():
            return vectors
        vectors = vectors.copy()
        vectors[:, : self._width] = vectors[:, : self._width].clip(self._low, self._high)
        return vectors

    def count(self, vectors: np.ndarray) -> None:
        numbers = vectors[:, : self._width]
        beyond = np.maximum(self._low - numbers, numbers - self._high)
        self._steps += len(vectors)
        self._outside += (beyond > _ROUNDING).sum(0)
        self._far += (beyond > _FAR).sum(0)

    def verdict(self, where: str) -> str:
        """A clause for the dataset's summary. Too many mean another unit, which is refused."""
        outside = self._outside / self._steps
        is_wrong = (outside > _MOST_OUTSIDE) | (self._far / self._steps > _MOST_FAR)
        if is_wrong.any():
            space = [box.space for box in self._boxes for _ in range(box.width)][is_wrong.argmax()]
            raise InputError(
                f"{where}: {outside[is_wrong.argmax()]:.0%} of the actions are outside {space}, so "
                "their unit seems to be another. Convert them or, if the unit is right, clip them."
            )
        share = f"{100 * outside.max(initial=0):.2g}%"
        return f". {share} of the actions were outside their bounds, and are clipped" * bool(
            outside.any()
        )
