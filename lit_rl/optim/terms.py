"""The loss terms of a series of updates. They stay on the device until they are read."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from lit_rl.envs.spaces.parts import Arrays
from lit_rl.utils.transfers import download

Shapes = dict[str, torch.Size]


class Terms(Mapping[str, np.ndarray]):
    """Each term of the loss, and `grad_norm`, with one row per update. A read syncs the device."""

    def __init__(self, table: Tensor, shapes: Shapes) -> None:
        """`table` is [updates, values], with the flattened terms concatenated in each row."""
        self.table, self._shapes = table, shapes
        self._arrays: Arrays | None = None

    @classmethod
    def stacked(cls, updates: Sequence[Mapping[str, Tensor]]) -> Self:
        shapes = {name: term.shape for name, term in updates[0].items()}
        device = updates[0]["grad_norm"].device
        columns = (torch.stack([terms[name] for terms in updates]).to(device) for name in shapes)
        return cls(torch.cat([x.reshape(len(updates), -1) for x in columns], dim=1), shapes)

    @classmethod
    def joined(cls, series: Sequence[Self]) -> Self:
        return cls(torch.cat([terms.table for terms in series]), series[0]._shapes)

    def arrays(self) -> Arrays:
        """Return the terms as arrays. On a GPU, the first call syncs with the host."""
        if self._arrays is None:
            self._arrays = split_terms(self.table.cpu().numpy(), self._shapes)
        return self._arrays

    @staticmethod
    def download_all(series: Sequence["Terms"]) -> None:
        """Fill everyone's `arrays` with a single host sync."""
        waiting = [terms for terms in series if terms._arrays is None and not terms.table.is_cpu]
        tables = download({index: terms.table for index, terms in enumerate(waiting)})
        for terms, table in zip(waiting, tables.values(), strict=True):
            terms._arrays = split_terms(table.numpy(), terms._shapes)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.arrays()[name]

    def __or__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**self, **other}

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)


def split_terms(joined: Any, shapes: Shapes) -> dict[str, Any]:
    """Split terms that are concatenated along the last axis of an array or a tensor."""
    ends = accumulate(shape.numel() for shape in shapes.values())
    return {
        name: joined[..., end - shape.numel() : end].reshape((*joined.shape[:-1], *shape))
        for (name, shape), end in zip(shapes.items(), ends, strict=True)
    }
