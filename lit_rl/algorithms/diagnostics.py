"""The numbers logged about a batch, over all ranks."""

from functools import reduce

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
