"""Small building blocks. Dense layers get the orthogonal initialisation that PPO is tuned for."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Self

from torch import Tensor, nn


def linear(inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def mlp(sizes: Sequence[int], activation: type[nn.Module]) -> nn.Sequential:
    """Layers from `sizes[0]` to `sizes[-1]`, each followed by the activation."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes):
        layers += [linear(inputs, outputs), activation()]
    return nn.Sequential(*layers)


class Constant(nn.Module):
    """A tensor that moves with the network. Weight averaging would corrupt a buffer of indices."""

    def __init__(self, value: Tensor) -> None:
        super().__init__()
        self.value = value

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.value = fn(self.value)
        return self
