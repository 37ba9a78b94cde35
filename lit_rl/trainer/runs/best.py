"""Choosing the best policy of a run from noisy scores."""

import math
import re
from dataclasses import dataclass
from typing import Literal

import numpy as np

Mode = Literal["max", "min"]
_LOWER_IS_BETTER = re.compile(r"(?<![a-z])(loss(es)?|errors?|costs?|mse|mae|rmse)(?![a-z])")
_STANDARD_ERRORS = 2  # a smaller difference counts as noise


def best_mode(column: str | None, given: Mode | None) -> Mode:
    """`given`, or else the end of the column that its name says is the better."""
    return given or ("min" if _LOWER_IS_BETTER.search(str(column).lower()) else "max")


@dataclass(frozen=True)
class Score:
    """A column's value, negated if lower is better."""

    value: float
    standard_error: float = 0.0
    episodes: np.ndarray | None = None  # the value in each, if they have the same seeds each time

    def is_clearly_above(self, other: "Score") -> bool:
        noise = math.hypot(self.standard_error, other.standard_error)
        ours, theirs = self.episodes, other.episodes
        if ours is not None and theirs is not None and len(ours) == len(theirs):
            noise = standard_error(ours - theirs)  # the luck of each seed cancels
        return self.value - other.value > _STANDARD_ERRORS * noise


def standard_error(values: np.ndarray) -> float:
    known = values[np.isfinite(values)]
    return float(known.std(ddof=1)) / math.sqrt(len(known)) if len(known) > 1 else 0.0
