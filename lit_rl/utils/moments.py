"""Means and variances that can be merged over batches and ranks."""

from typing import NamedTuple

import torch
from torch import Tensor


class Moments(NamedTuple):
    """The count, mean and population variance of some samples, in the samples' dtype."""

    samples: int
    mean: Tensor
    variance: Tensor

    @property
    def std(self) -> Tensor:
        return self.variance.sqrt()


def no_moments(shape: tuple[int, ...] = ()) -> Moments:
    """Mean 0 and variance 1, which normalise nothing, with a count of 0 so merges ignore them."""
    zeros = torch.zeros(shape, dtype=torch.float64)
    return Moments(0, zeros, zeros + 1)


def moments_of(samples: Tensor) -> Moments:
    """Moments over the first dimension."""
    if len(samples) == 0:
        zeros = samples.new_zeros(samples.shape[1:])
        return Moments(0, zeros, zeros + 1)
    if samples.dtype == torch.float64:
        mean = samples.mean(0)
    else:  # centre first, or the rounding error of a long sum would show up as variance
        mean = samples[0] + (samples - samples[0]).mean(0)
    return Moments(len(samples), mean, (samples - mean).square_().mean(0))


def merge_moments(first: Moments, second: Moments) -> Moments:
    """The moments of both sets of samples together (Chan, Golub and LeVeque, 1979)."""
    samples = first.samples + second.samples
    if samples == 0:
        return first
    share = second.samples / samples
    shift = second.mean - first.mean
    within = (1 - share) * first.variance + share * second.variance
    between = share * (1 - share) * shift.square()
    return Moments(samples, first.mean + share * shift, within + between)
