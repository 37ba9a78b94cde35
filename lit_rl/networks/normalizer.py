"""Running statistics that travel with the weights."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from typing import Any

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from lit_rl.envs.spaces.layouts import BY_ROW
from lit_rl.envs.spaces.parts import Leaf
from lit_rl.networks.readers import Tensors, is_normalized
from lit_rl.utils.moments import Moments, merge_moments, moments_of, no_moments
from lit_rl.utils.outliers import OUTLIER_FACTOR, RECURRENCES, ninth_decile, winsorized
from lit_rl.utils.processes import ranks
from lit_rl.utils.transfers import CPU, upload, widest_float

_ROUNDING = {torch.float64: 1e-13, torch.float32: 1e-6}  # relative to the mean


def global_moments(samples: Tensor) -> Moments:
    """The moments of every rank's samples together, on their device."""
    return over_ranks(moments_of(samples.to(widest_float(samples.device))))


def over_ranks(mine: Moments) -> Moments:
    (counts,) = ranks.gather_numbers(mine.samples)
    if len(counts) == 1:
        return mine
    gathered = ranks.gather_tensor(torch.stack([mine.mean, mine.variance]))
    return reduce(
        merge_moments, (Moments(int(n), *x) for n, x in zip(counts, gathered, strict=True))
    )


def moments_on(moments: Moments, device: torch.device) -> Moments:
    if moments.mean.device == device:
        return moments
    both = upload(torch.stack([moments.mean, moments.variance]), device)
    return Moments(moments.samples, *both.to(widest_float(device)))


class Normalizer(nn.Module):
    """The running mean and standard deviation over all ranks, with outliers winsorised.

    The statistics are extra state and not buffers, so they stay on the data's device when the
    network moves. They are float64 where possible: float32 loses a feature whose mean is much
    larger than its standard deviation.
    """

    device = CPU

    def __init__(
        self, shape: tuple[int, ...] = (), clip: float = 10.0, min_std: float = 0.0
    ) -> None:
        super().__init__()
        self.clip, self.min_std = clip, min_std
        # Each feature's [-minimum, maximum], which only `min_std` needs.
        self._extents = torch.full((2, *shape), -math.inf, dtype=torch.float64)
        self._adopt(no_moments(shape))

    def keep_on(self, device: torch.device) -> None:
        self.device = device
        self._extents = upload(self._extents, device, widest_float(device))
        self._adopt(self.moments)

    def update(self, samples: Tensor) -> None:
        self.absorb(self.measure(samples))

    def measure(self, samples: Tensor) -> Moments:
        """With `min_std`, this is a collective call."""
        samples = winsorized(upload(samples, self.device).to(self.mean.dtype), self.moments)
        if self.min_std:
            mine = self._extents
            if len(samples):
                mine = mine.fmax(torch.stack([-samples.amin(0), samples.amax(0)]))
            self._extents = reduce(torch.maximum, ranks.gather_tensor(mine))
            self._adopt(self.moments)
        return moments_of(samples)

    def absorb(self, mine: Moments) -> None:
        """A collective call: every rank passes the moments that it measured."""
        self._merge(over_ranks(mine))

    def forward(self, samples: Tensor) -> Tensor:
        return self._standardized(samples).clamp_(-self.clip, self.clip)

    def _standardized(self, samples: Tensor) -> Tensor:
        samples = upload(samples, self.device).to(self.mean.dtype, copy=True)
        return samples.sub_(self.mean).div_(self.std).float()

    def get_extra_state(self) -> dict[str, Any]:
        extents = {"extents": self._extents.cpu().double()} if self.min_std else {}
        return moments_on(self.moments, CPU)._asdict() | extents

    def set_extra_state(self, state: dict[str, Any]) -> None:
        if self.min_std:
            self._extents = upload(state["extents"], self.device, self.mean.dtype)
        self._adopt(Moments(state["samples"], state["mean"], state["variance"]))

    def _merge(self, moments: Moments) -> None:
        merged = merge_moments(self.moments, moments)
        # One NaN would corrupt the statistics for good.
        is_finite = merged.variance.isfinite().all()
        if not is_finite.is_cpu:
            pairs = zip(merged[1:], self.moments[1:], strict=True)
            self._adopt(Moments(merged.samples, *(torch.where(is_finite, *x) for x in pairs)))
        elif is_finite:
            self._adopt(merged)

    def _adopt(self, moments: Moments) -> None:
        self.moments = moments = moments_on(moments, self.device)
        self.mean = moments.mean
        # A feature that has never varied is left unscaled, so that rounding is not magnified.
        floor = _ROUNDING[self.mean.dtype] * moments.mean.abs()
        self.std = torch.where(moments.std > floor, moments.std, 1.0)
        if self.min_std:  # in proportion for a narrow range, or a tiny feature would vanish
            self.std = self.std.maximum(self.min_std * self._extents.sum(0).clamp(max=1))


class _GridNormalizer(Normalizer):
    """Applies asinh instead of clipping: on a sparse grid, every symbol is an outlier."""

    def forward(self, samples: Tensor) -> Tensor:
        return self._standardized(samples).asinh()


class ObservationNormalizers(nn.ModuleList):
    """A normaliser for each Box of an observation: per feature, or per channel for a small image.

    The rows of a set or sequence share statistics. Larger images are only scaled, by their reader.
    Ids and flags are not normalised.
    """

    def __init__(self, leaves: Iterable[Leaf], clip: float, min_std: float) -> None:
        boxes = [leaf for leaf in leaves if isinstance(leaf.space, Box)]
        self._leaves = [leaf for leaf in boxes if leaf.image is None or is_normalized(leaf)]
        super().__init__(
            (_GridNormalizer if leaf.image else Normalizer)(_statistics_shape(leaf), clip, min_std)
            for leaf in self._leaves
        )
        self._pooled: list[str] = []

    def pool(self, *keys: str) -> None:
        """From now on, update each of these parts from the samples of all. Their shapes match."""
        self._pooled = [leaf.key for leaf in self._leaves if leaf.key in keys]

    @property
    def is_new(self) -> bool:
        return all(normalizer.moments.samples == 0 for _, normalizer in self._pairs())

    def by_key(self) -> dict[str, Any]:
        return {leaf.key: normalizer for leaf, normalizer in self._pairs()}

    def copy_from(self, other: "ObservationNormalizers", names: Mapping[str, str]) -> None:
        """Take the statistics of the parts that `names` maps to keys of the other's."""
        theirs = other.by_key()
        for leaf, own in self._pairs():
            found = theirs.get(names.get(leaf.key, ""))
            if found and (found.mean.shape, found.min_std) == (own.mean.shape, own.min_std):
                own.load_state_dict(found.state_dict())

    def keep_on(self, device: torch.device) -> None:
        for _, normalizer in self._pairs():
            normalizer.keep_on(device)

    def update(
        self, observations: Tensors, held: dict[str, Any] | None = None, share: bool = True
    ) -> None:
        """Without `share`, this rank's moments accumulate in `held` until the ranks next sync."""
        held = {} if held is None else held
        for leaf, normalizer in self._pairs():
            samples = observations[leaf.key]
            if leaf.key in self._pooled:
                samples = torch.cat([observations[key] for key in self._pooled])
            if leaf.present is not None:
                samples = samples[observations[leaf.present]]
            elif leaf.layout != "vector":
                channels = leaf.image.channel_axis if leaf.image else None
                samples = samples if channels is None else samples.movedim(channels + 1, -1)
                samples = samples.reshape(-1, *normalizer.mean.shape)
            moments, key = normalizer.measure(samples), f"moments of {leaf.key}"
            if key in held:
                earlier = moments_on(Moments(*held.pop(key)), normalizer.device)
                moments = merge_moments(earlier, moments)
            if share:
                normalizer.absorb(moments)
            else:
                held[key] = tuple(moments)

    def forward(self, observations: Tensors) -> Tensors:
        """Parts that only the critic reads may be missing."""
        given = ((x.key, scale) for x, scale in self._pairs() if x.key in observations)
        return observations | {key: scale(observations[key]) for key, scale in given}

    def share_clipped(self, observations: Tensors) -> Tensor | None:
        """The fraction of these raw values that get clipped, or None if none can be yet."""
        flags = [
            (scale(observations[leaf.key]).abs() >= scale.clip).flatten()
            for leaf, scale in self._pairs()
            if leaf.image is None and leaf.present is None and scale.moments.samples
        ]
        return torch.cat(flags).float().mean() if flags else None

    def _pairs(self) -> Iterator[tuple[Leaf, Any]]:
        return zip(self._leaves, self, strict=True)


def _statistics_shape(leaf: Leaf) -> tuple[int, ...]:
    if (image := leaf.image) is None:
        return (1, *leaf.shape[1:]) if leaf.layout in BY_ROW else leaf.shape
    return tuple(n if axis == image.channel_axis else 1 for axis, n in enumerate(leaf.shape))


class Scale(Normalizer):
    """The standard deviation of returns, to divide by without centring. It assumes no unit."""

    @property
    def is_unknown(self) -> bool:
        """Whether every return so far was 0, in which case their scale is not yet known."""
        return self.moments.samples == 0

    def forget(self, back_to: Moments | None = None) -> None:
        self._adopt(back_to or no_moments())

    def update(self, samples: Tensor) -> None:
        moments = moments_on(global_moments(samples), CPU)
        if not self.is_unknown or moments.mean != 0 or moments.variance != 0:
            self._merge(moments)

    def _adopt(self, moments: Moments) -> None:
        super()._adopt(moments)
        # Returns that barely vary would otherwise be magnified without limit.
        self.std = torch.maximum(self.moments.std, 0.01 * self.mean.abs())


class RewardScale(Scale):
    """Also tracks the largest rewards so far, to detect outliers."""

    def __init__(self) -> None:
        super().__init__()
        self._largest: list[float] = []  # the top per-batch maxima, in descending order
        self._admitted = 0.0  # the largest magnitude that has entered the statistics
        # Set for an off-policy critic that has learnt its values in the env's own unit.
        self.is_unit_fixed = False

    @property
    def limit(self) -> float:
        """The magnitude above which a reward is an outlier."""
        return OUTLIER_FACTOR * self._largest[-1] if self._largest else math.inf

    def expect_another_task(self) -> None:
        """If its rewards are far smaller, the earlier ones will be forgotten as outliers are."""
        self._largest = []

    def update_limit(self, rewards: Tensor) -> tuple[bool, bool]:
        """Update `limit` with a batch of rewards.

        Returns whether it has an outlier on any rank, and whether a reward in the statistics now
        turns out to be one, as the first reward of a sparse task can.
        """
        sizes = rewards.flatten().abs()
        largest = _largest_of_ranks(sizes.max() if len(sizes) else 0)
        if largest == 0:
            return False, False
        if not self._largest:  # the usual size stands in for earlier batches
            nonzero = sizes.cpu()[sizes.cpu() != 0]
            self._largest = [_largest_of_ranks(ninth_decile(nonzero) if len(nonzero) else 0)]
        self._largest = sorted([*self._largest, largest], reverse=True)[:RECURRENCES]
        has_outlier, had_outlier = largest > self.limit, self._admitted > self.limit
        self._admitted = max(0 if had_outlier else self._admitted, 0 if has_outlier else largest)
        return has_outlier, had_outlier

    def get_extra_state(self) -> dict[str, Any]:
        sizes = torch.tensor([self._admitted, *self._largest], dtype=torch.float64)
        return super().get_extra_state() | {"sizes": sizes, "is_unit_fixed": self.is_unit_fixed}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._admitted, *self._largest = state["sizes"].tolist()
        self.is_unit_fixed = state["is_unit_fixed"]
        super().set_extra_state(state)


def _largest_of_ranks(mine: Tensor | float) -> float:
    return max(ranks.gather_numbers(float(mine))[0])
