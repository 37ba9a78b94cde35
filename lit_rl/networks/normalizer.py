"""Running statistics that travel with the weights."""

from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from lit_rl.functional.moments import Moments, merge_moments, moments_of, no_moments
from lit_rl.networks.readers import Tensors
from lit_rl.processes import ranks
from lit_rl.spaces.parts import Leaf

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
        return ((samples.double() - self.mean) / self.std).float().clamp_(-self.clip, self.clip)

    def get_extra_state(self) -> dict[str, Any]:
        return self.moments._asdict()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._adopt(Moments(**state))

    def _adopt(self, moments: Moments) -> None:
        self.moments, self.mean = moments, moments.mean
        # A feature that has never varied is left unscaled, so that rounding is not magnified.
        floor = (1e-13 * moments.mean.abs()).clamp(min=_SMALLEST_STD)
        self.std = torch.where(moments.std > floor, moments.std, 1.0)


class _GridNormalizer(Normalizer):
    """Squashes and does not clip: on a sparse map, every symbol is an outlier."""

    def forward(self, samples: Tensor) -> Tensor:
        return ((samples.double() - self.mean) / self.std).float().asinh()


class ObservationNormalizers(nn.ModuleList):
    """One for each Box of an observation, by feature; for a small image, by channel.

    Larger images are only scaled, by their reader. Ids and flags are left alone.
    """

    def __init__(self, leaves: Iterable[Leaf], clip: float) -> None:
        boxes = [leaf for leaf in leaves if isinstance(leaf.space, Box)]
        self._leaves = [leaf for leaf in boxes if leaf.image is None or leaf.image.is_grid]
        super().__init__(
            _GridNormalizer(_channel_shape(leaf)) if leaf.image else Normalizer(leaf.shape, clip)
            for leaf in self._leaves
        )

    @property
    def is_new(self) -> bool:
        return all(normalizer.moments.samples == 0 for _, normalizer in self._pairs())

    def update(self, observations: Tensors) -> None:
        for leaf, normalizer in self._pairs():
            samples = observations[leaf.key]
            if leaf.present is not None:
                samples = samples[observations[leaf.present]]
            elif leaf.image is not None:
                channels = leaf.image.channel_axis
                samples = samples if channels is None else samples.movedim(channels + 1, -1)
                samples = samples.reshape(-1, *normalizer.mean.shape)
            normalizer.update(samples)

    def forward(self, observations: Tensors) -> Tensors:
        return observations | {x.key: scale(observations[x.key]) for x, scale in self._pairs()}

    def _pairs(self) -> Iterator[tuple[Leaf, Any]]:
        return zip(self._leaves, self, strict=True)


def _channel_shape(leaf: Leaf) -> tuple[int, ...]:
    channels = leaf.image and leaf.image.channel_axis
    return tuple(n if axis == channels else 1 for axis, n in enumerate(leaf.shape))


class Scale(Normalizer):
    """The spread of returns, to divide by without centring."""

    def _adopt(self, moments: Moments) -> None:
        super()._adopt(moments)
        # Returns that barely vary would otherwise be magnified without limit.
        self.std = torch.maximum(self.std, 0.01 * moments.mean.abs())
