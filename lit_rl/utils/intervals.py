"""The uncertainty of a mean over episodes."""

import math
from collections.abc import Sequence

import numpy as np


def half_interval(values: Sequence[float] | np.ndarray) -> float:
    """Half the width of Student's 95% interval for the mean. One value gives NaN."""
    from scipy.special import stdtrit  # not sooner, to keep a run's start quick

    if (count := len(values)) < 2:
        return math.nan
    return float(stdtrit(count - 1, 0.975) * np.std(values, ddof=1) / math.sqrt(count))
