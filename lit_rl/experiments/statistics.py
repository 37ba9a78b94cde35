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
