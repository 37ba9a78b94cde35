"""Small building blocks. Dense layers get the orthogonal initialisation that PPO is tuned for."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Self

from torch import Tensor, nn


def linear(inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def mlp(
    sizes: Sequence[int], activation: type[nn.Module], layer_norm: bool = False
) -> nn.Sequential:
    """Layers from `sizes[0]` to `sizes[-1]`, each followed by any LayerNorm and the activation."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes):
        norm = [nn.LayerNorm(outputs)] if layer_norm else []
        layers += [linear(inputs, outputs), *norm, activation()]
    return nn.Sequential(*layers)


@contextmanager
def frozen(module: nn.Module) -> Iterator[None]:
    """Freeze the module's weights and batch-norm statistics inside the context."""
    # cuDNN passes no gradient through a recurrent layer that is in evaluation mode.
    layers = [x for x in module.modules() if x.training and not isinstance(x, nn.RNNBase)]
    for layer in layers:
        layer.training = False
    try:
        with frozen_weights(module.parameters()):
            yield
    finally:
        for layer in layers:
            layer.training = True


@contextmanager
def frozen_weights(weights: Iterable[Tensor]) -> Iterator[None]:
    learning = [weight for weight in weights if weight.requires_grad]
    for weight in learning:
        weight.requires_grad_(False)
    try:
        yield
    finally:
        for weight in learning:
            weight.requires_grad_(True)


class Constant(nn.Module):
    """A tensor that follows the module's device.

    It is not a buffer, because weight averaging would corrupt a buffer of indices.
    """

    def __init__(self, value: Tensor) -> None:
        super().__init__()
        self.value = value

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.value = fn(self.value)
        return self
