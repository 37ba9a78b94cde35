"""Agreement between ranks. Every rank must make the same calls; with one rank they cost nothing."""

from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


def gather(value: T) -> list[T]:
    """Every rank's value, in rank order, so that all ranks derive the same bits from them."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def average(values: dict[str, float]) -> dict[str, float]:
    gathered = gather(values)
    return {name: sum(rank[name] for rank in gathered) / len(gathered) for name in values}
