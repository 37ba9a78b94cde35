"""Running statistics that travel with the weights."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from lit_rl import ranks
from lit_rl.functional.moments import Moments, merge_moments, moments_of, no_moments

_SMALLEST_STD = 1e-8


def global_moments(samples: Tensor) -> Moments:
    """The moments of every rank's samples together."""
    return reduce(merge_moments, ranks.gather(moments_of(samples)))


class Normalizer(nn.Module):
    """The mean and spread of every sample that any rank has shown it.

    The statistics are extra state and not buffers, so they stay in float64 on the CPU wherever
    the network moves: float32 loses a feature whose mean dwarfs its spread.
    """

    def __init__(self, shape: tuple[int, ...] = (), clip: float = 10.0) -> None:
        super().__init__()
        self.clip = clip
        self._adopt(no_moments(shape))

    def update(self, samples: Tensor) -> None:
        merged = merge_moments(self.moments, global_moments(samples))
        if merged.variance.isfinite().all():  # one NaN would otherwise stay for ever
            self._adopt(merged)

    def forward(self, samples: Tensor) -> Tensor:
        return ((samples - self.mean) / self.std).float().clamp_(-self.clip, self.clip)

    def get_extra_state(self) -> dict[str, Any]:
        return self.moments._asdict()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._adopt(Moments(**state))

    def _adopt(self, moments: Moments) -> None:
        self.moments, self.mean = moments, moments.mean
        # A feature that has never varied is left unscaled, so that rounding is not magnified.
        floor = (1e-13 * moments.mean.abs()).clamp(min=_SMALLEST_STD)
        self.std = torch.where(moments.std > floor, moments.std, 1.0)


class Scale(Normalizer):
    """The spread of returns, to divide by without centring."""

    def _adopt(self, moments: Moments) -> None:
        super()._adopt(moments)
        # Returns that barely vary would otherwise be magnified without limit.
        self.std = torch.maximum(self.std, 0.01 * moments.mean.abs())
