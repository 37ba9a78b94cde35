"""Means and spreads over episodes, from totals that can be merged."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self, TypeVar

K = TypeVar("K")
T = TypeVar("T")
RETURN, LENGTH = "<return>", "<length>"  # beside the keys of `info`


class Totals(NamedTuple):
    """Of one number over some episodes: enough for its mean and its spread."""

    episodes: int = 0
    total: float = 0.0
    squares: float = 0.0  # of the deviations from the mean

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        mean = (total := math.fsum(values)) / len(values)
        return cls(len(values), total, math.fsum((x - mean) * (x - mean) for x in values))

    @classmethod
    def merged(cls, parts: Sequence["Totals"]) -> Self:
        whole = cls(sum(x.episodes for x in parts), math.fsum(x.total for x in parts))
        shifts = ((x, x.mean - whole.mean) for x in parts)
        return whole._replace(squares=math.fsum(x.squares + x.episodes * d * d for x, d in shifts))

    def with_zeros(self, episodes: int) -> "Totals":
        """Over this many episodes, of which the others had 0."""
        more = episodes - self.episodes
        return Totals.merged([self, Totals(more)]) if more else self

    @property
    def mean(self) -> float:
        return self.total / self.episodes if self.episodes else math.nan

    @property
    def std(self) -> float:
        return math.sqrt(self.squares / self.episodes) if self.episodes else math.nan


def merged(groups: Iterable[Mapping[str, Totals]]) -> dict[str, Totals]:
    return {key: Totals.merged(parts) for key, parts in by_key(groups).items()}


def by_key(dicts: Iterable[Mapping[K, T]]) -> dict[K, list[T]]:
    values = defaultdict(list)
    for each in dicts:
        for key, value in each.items():
            values[key].append(value)
    return values
