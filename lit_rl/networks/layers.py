"""Dense layers with the orthogonal initialisation that PPO is tuned for."""

import math
from collections.abc import Sequence
from itertools import pairwise

from torch import nn

from lit_rl.networks.wide_linear import WideLinear


def linear(inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Linear:
    layer = WideLinear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def mlp(sizes: Sequence[int], activation: type[nn.Module]) -> nn.Sequential:
    """Layers from `sizes[0]` to `sizes[-1]`, each followed by the activation."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes):
        layers += [linear(inputs, outputs), activation()]
    return nn.Sequential(*layers)
