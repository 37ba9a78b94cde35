"""The numbers logged about a batch, over all ranks."""

import math
from dataclasses import asdict, dataclass, field
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from lit_rl import ranks
from lit_rl.functional.moments import merge_moments, moments_of
from lit_rl.networks.readers import Tensors


def mean_over_steps(epochs: list[Tensors]) -> dict[str, float]:
    """Each term's mean over the minibatch steps that were not skipped."""
    steps = {name: torch.cat([epoch[name] for epoch in epochs]) for name in epochs[0]}
    taken = steps["grad_norm"].isfinite()
    return ranks.average({name: terms[taken].mean().item() for name, terms in steps.items()})


@dataclass
class Tally:
    """The same means, for steps that come a few at a time between rows."""

    sums: dict[str, float] = field(default_factory=dict)
    steps: int = 0

    def add(self, terms: Tensors) -> None:
        for values in zip(*(term.tolist() for term in terms.values()), strict=True):
            step = dict(zip(terms, values, strict=True))
            if math.isfinite(step["grad_norm"]):
                self.sums = {name: self.sums.get(name, 0.0) + x for name, x in step.items()}
                self.steps += 1

    def take(self) -> dict[str, float]:
        means = {name: total / self.steps for name, total in self.sums.items()}
        self.sums, self.steps = {}, 0
        return ranks.average(means)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)


def batch_statistics(reward: Tensor, value: Tensor, advantage: Tensor) -> dict[str, float]:
    """The spread of each input, and the share of the returns' variance that the values explain."""
    columns = torch.stack([reward, value, advantage, value + advantage]).cpu()
    moments, lows, highs = zip(
        *ranks.gather((moments_of(columns.T), columns.amin(1), columns.amax(1))), strict=True
    )
    merged = reduce(merge_moments, moments)
    table = {
        "mean": merged.mean.tolist(),
        "std": merged.std.tolist(),
        "min": reduce(torch.minimum, lows).tolist(),
        "max": reduce(torch.maximum, highs).tolist(),
    }
    spreads = {
        f"{name}_{statistic}": numbers[column]
        for column, name in enumerate(["reward", "value", "advantage"])
        for statistic, numbers in table.items()
    }
    explained = 1 - merged.variance[2] / merged.variance[3]
    return {"explained_variance": explained.item(), "buffer_size": merged.samples, **spreads}
