"""Summing up scores over seeds, as Agarwal et al. (2021) advise."""

import warnings
from collections.abc import Sequence

import numpy as np
from scipy import stats

ENOUGH_SEEDS = 5
_RESAMPLES = 20_000


def interquartile_mean(scores: Sequence[float] | np.ndarray) -> np.ndarray:
    """The mean without the lowest and the highest quarter, each rounded down to whole scores."""
    return stats.trim_mean(scores, 0.25, axis=-1)


def bootstrap_interval(scores: Sequence[float]) -> tuple[float, float]:
    """The middle 95% of the IQMs of resampled scores. One score gives NaN."""
    if len(scores) < 2:
        return np.nan, np.nan
    resampled = np.random.default_rng(0).choice(sorted(scores), (_RESAMPLES, len(scores)))
    low, high = np.percentile(interquartile_mean(resampled), [2.5, 97.5])
    return float(low), float(high)


def difference_interval(first: Sequence[float], second: Sequence[float]) -> tuple[float, float]:
    """Welch's 95% interval for the difference of the means. A bootstrap would be too narrow."""
    if np.ptp(first) == np.ptp(second) == 0:  # SciPy would give NaN
        return (first[0] - second[0],) * 2
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # for equal scores
        low, high = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    return float(low), float(high)
