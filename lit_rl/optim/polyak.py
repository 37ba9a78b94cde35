"""Moving a target network's tensors toward the online network's."""

import torch
from torch import Tensor


def follow(target: Tensor, source: Tensor, tau: Tensor | float, is_weight: bool) -> None:
    """Ids, flags and infinities in a buffer can't be interpolated, so they are copied."""
    if is_weight:
        target.lerp_(source, tau)
        return
    moved = torch.where(tau > 0, source, target) if torch.is_tensor(tau) else source
    if target.is_floating_point():
        mixed = target.lerp(source, tau)
        moved = torch.where(mixed.isfinite(), mixed, moved)
    target.copy_(moved)
