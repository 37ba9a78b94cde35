"""Keeping a freak value out of statistics that never forget."""

import torch
from torch import Tensor

from lit_rl.functional.moments import Moments

OUTLIER_FACTOR = 100.0  # how many times the usual size a value must have, to be an outlier
RECURRENCES = 5  # a reward that has come this often is part of the task, whatever its size
_REPLACEMENT_FACTOR = 10.0
_LEAST_BATCH = 100  # a smaller one may be a single step, at which every env glitched


def winsorized(samples: Tensor, so_far: Moments) -> Tensor:
    """Samples [count, ...] whose outliers are moved in, to 10 times the usual deviation.

    A feature's usual deviation is its running standard deviation, or the 90th percentile in a
    large batch if that is more. So a feature that takes on a new range is followed: at once in
    large batches, and in small ones as the moved values raise the standard deviation.
    """
    if len(samples) == 0:
        return samples
    samples, is_new = samples.cpu().double(), so_far.samples == 0
    centre = samples.median(0).values if is_new else so_far.mean
    usual = torch.zeros_like(centre) if is_new else so_far.std
    deviation = (samples - centre).abs()
    if not (deviation > OUTLIER_FACTOR * usual).any():
        return samples
    if is_new or len(samples) >= _LEAST_BATCH:
        usual = usual.maximum(deviation.kthvalue(max(1, len(samples) * 9 // 10), 0).values)
    # A feature that has never varied gives nothing to judge by.
    is_outlier = (deviation > OUTLIER_FACTOR * usual) & (usual > 0)
    moved = centre + (samples - centre).sign() * _REPLACEMENT_FACTOR * usual
    return torch.where(is_outlier, moved, samples)


def largest_magnitudes(values: Tensor) -> Tensor:
    """The `RECURRENCES` largest absolute values, from the largest down, without zeros."""
    largest = values.abs().flatten().topk(min(RECURRENCES, values.numel())).values
    return largest[largest > 0]
