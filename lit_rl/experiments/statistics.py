"""Summing up scores over seeds, as Agarwal et al. (2021) advise."""

from collections.abc import Sequence

import numpy as np

from lit_rl.extras import import_extra

ENOUGH_SEEDS = 5
_RESAMPLES = 20_000


def interquartile_mean(scores: Sequence[float] | np.ndarray, axis: int = -1) -> np.ndarray:
    """The mean without the lowest and the highest quarter, each rounded down to whole scores."""
    return import_extra("scipy.stats", "report").trim_mean(scores, 0.25, axis=axis)


def bootstrap_interval(scores: Sequence[float]) -> tuple[float, float]:
    """The middle 95% of the IQMs of resampled scores. One score gives NaN."""
    if len(scores) < 2:
        return np.nan, np.nan
    resampled = np.random.default_rng(0).choice(sorted(scores), (_RESAMPLES, len(scores)))
    low, high = np.percentile(interquartile_mean(resampled), [2.5, 97.5])
    return float(low), float(high)


def difference_interval(first: Sequence[float], second: Sequence[float]) -> tuple[float, float]:
    """Welch's 95% interval for the difference of the means. A bootstrap would be too narrow."""
    difference = float(np.mean(first) - np.mean(second))
    variances = [np.var(x, ddof=1) / len(x) for x in (first, second)]
    if (total := sum(variances)) == 0:
        return difference, difference
    freedom = 1 / sum(
        (v / total) ** 2 / (len(x) - 1) for v, x in zip(variances, (first, second), strict=True)
    )
    margin = float(import_extra("scipy.stats", "tune").t.ppf(0.975, freedom) * np.sqrt(total))
    return difference - margin, difference + margin
