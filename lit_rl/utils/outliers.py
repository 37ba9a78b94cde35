"""Keeping outliers out of running statistics, where their effect would last."""

import torch
from torch import Tensor

from lit_rl.utils.moments import Moments

OUTLIER_FACTOR = 100.0  # how many times the usual size a value must have, to be an outlier
RECURRENCES = 5  # a reward that has come in this many batches is part of the task
_REPLACEMENT_FACTOR = 10.0


def winsorized(samples: Tensor, so_far: Moments) -> Tensor:
    """Replace outliers in `samples` [count, ...] with values 10 usual deviations from the centre.

    A feature's usual deviation is its running standard deviation, or at first the 90th percentile
    of these samples' deviations. If its range really widens, the replaced values raise that
    gradually.
    """
    if len(samples) == 0:
        return samples
    is_new = so_far.samples == 0
    centre = _kth_smallest(samples, (len(samples) + 1) // 2) if is_new else so_far.mean
    deviation = (samples - centre).abs_()
    usual = ninth_decile(deviation) if is_new else so_far.std
    limit = OUTLIER_FACTOR * usual
    # On a GPU this early exit would need a host sync, which costs more than it saves.
    if samples.is_cpu and (deviation.amax(0) <= limit).all():
        return samples
    # A feature that has never varied has no scale by which to detect outliers.
    is_outlier = (deviation > limit) & (usual > 0)
    moved = centre + (samples - centre).sign() * _REPLACEMENT_FACTOR * usual
    return torch.where(is_outlier, moved, samples)


def ninth_decile(samples: Tensor) -> Tensor:
    return _kth_smallest(samples, max(1, len(samples) * 9 // 10))


def _kth_smallest(samples: Tensor, k: int) -> Tensor:
    """Deterministic mode refuses `median` on CUDA, and MPS may have no `kthvalue`."""
    return samples.kthvalue(k, 0).values if samples.is_cpu else samples.sort(0).values[k - 1]
