"""Exploration noise that is held for some steps, so that its effects add up."""

import torch
from torch import Tensor


def held_noise(state: Tensor, max_hold: int) -> Tensor:
    """The state [envs, 1 + width] a step later: the steps left, and then noise on 0..1.

    A draw is held for k steps with P(k) in proportion to 1 / (k (k + 1)), up to `max_hold`. So most
    are short and a few are long, as in Dabney et al. (2021). A state of zeros has no steps left.
    """
    uniform = torch.rand_like(state[:, :1])
    steps = (1 / (1 - uniform * max_hold / (max_hold + 1))).floor().clamp(max=max_hold)
    left = state[:, :1] - 1
    fresh = torch.cat([steps, torch.rand_like(state[:, 1:])], 1)
    return torch.where(left > 0, torch.cat([left, state[:, 1:]], 1), fresh)
