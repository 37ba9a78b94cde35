"""The built-in encoders. Each is made from the space of its input, and gives [batch, features]."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from lit_rl.envs.spaces.images import layout_of
from lit_rl.networks.layers import linear, mlp
from lit_rl.networks.readers import Graphs, Sets, channels_first
from lit_rl.utils.extras import import_extra


class FlattenEncoder(nn.Module):
    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        self.width = math.prod(space.shape)

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], self.width)


class MlpEncoder(FlattenEncoder):
    def __init__(self, space: spaces.Box, sizes: Sequence[int] = (64,)) -> None:
        super().__init__(space)
        self.layers = mlp([self.width, *sizes], nn.ReLU)

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(super().forward(x))


class ImageEncoder(nn.Module):
    """The convolutions of Mnih et al. (2015) where they fit, and 3 x 3 ones on smaller images.

    `convolutions` replaces them, with channels, kernel, stride and padding for each layer. Either
    way, strided layers follow until the map has at most 256 cells.
    """

    def __init__(
        self,
        space: spaces.Box,
        width: int = 128,
        convolutions: Sequence[Sequence[int]] | None = None,
        channels_known: bool = False,
    ) -> None:
        super().__init__()
        if not 2 <= len(space.shape) <= 4:
            raise ValueError(f"an image has 2 to 4 axes, not the shape {space.shape}")
        self.layout = None if channels_known else layout_of(space.shape)
        sides = space.shape[1:] if self.layout is None else self.layout[1:]
        channels = math.prod(space.shape) // math.prod(sides)
        if convolutions is not None:
            plan = list(convolutions)
        elif min(sides) >= 36:
            plan = [(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)]
        else:
            plan = [(16, 3, 1 + (max(sides) > 12), 1), (32, 3, 1 + (max(sides) > 24), 1)]
        layers: list[nn.Module] = []
        while plan or math.prod(sides) > 256:  # halve a large map, to bound the linear layer
            outputs, kernel, stride, padding = plan.pop(0) if plan else (64, 3, 2, 1)
            convolution = nn.Conv2d(channels, outputs, kernel, stride, padding)
            nn.init.orthogonal_(convolution.weight, math.sqrt(2))
            nn.init.zeros_(convolution.bias)  # type: ignore[arg-type]
            layers += [convolution, nn.ReLU(inplace=True)]
            channels = outputs
            sides = tuple((side + 2 * padding - kernel) // stride + 1 for side in sides)
        self.layers = nn.Sequential(
            *layers, nn.Flatten(), linear(channels * math.prod(sides), width), nn.ReLU()
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x if self.layout is None else channels_first(x, self.layout)
        return self.layers(x.contiguous(memory_format=torch.channels_last))  # faster on CPUs


class SequenceEncoder(nn.Module):
    """Convolutions along the time axis of [batch, time, features], which halve it down to 8."""

    def __init__(self, space: spaces.Box, channels: int = 32, width: int = 128) -> None:
        super().__init__()
        length, features = space.shape
        layers: list[nn.Module] = [nn.Conv1d(features, channels, 3, padding=1), nn.ReLU()]
        while length > 8:
            layers += [nn.Conv1d(channels, channels, 3, stride=2, padding=1), nn.ReLU()]
            length = (length + 1) // 2
        self.layers = nn.Sequential(*layers, nn.Flatten())
        # The latest step often matters most, so it also has a skip connection to the output.
        self.output = nn.Sequential(linear(channels * length + features, width), nn.ReLU())

    def forward(self, x: Tensor) -> Tensor:
        return self.output(torch.cat([self.layers(x.mT), x[:, -1]], dim=1))


class SetEncoder(nn.Module):
    """The same layers on each item, then pooling, so that order can't matter (Deep Sets)."""

    def __init__(self, space: Any, sizes: Sequence[int] = (64, 64)) -> None:
        super().__init__()
        self.layers = mlp([space.feature_space.shape[0], *sizes], nn.ReLU)

    def forward(self, sets: Sets) -> Tensor:
        return pool(self.layers(sets.x), sets.batch, sets.size)


class GraphEncoder(nn.Module):
    """Rounds of message passing (GIN, or GINE with edge features), then pooling.

    Messages follow each link from its first node to its second. With `first_node`, the features
    of each graph's node 0 are appended to the pooled ones, so list the agent first.
    """

    def __init__(
        self, space: Any, width: int = 64, layers: int = 3, first_node: bool = False
    ) -> None:
        super().__init__()
        geometric = import_extra("torch_geometric.nn", "graph")
        self.first_node = first_node
        self.nodes = linear(space.node_space.shape[0], width, gain=1)
        self.edges = space.edge_space and linear(space.edge_space.shape[0], width, gain=1)
        kind = geometric.GINConv if self.edges is None else geometric.GINEConv
        self.rounds = nn.ModuleList(
            kind(nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)))
            for _ in range(layers)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(layers))

    def forward(self, graphs: Graphs) -> Tensor:
        x = self.nodes(graphs.x).float()
        edges = [] if self.edges is None else [self.edges(graphs.edge_attr).float()]
        for convolve, norm in zip(self.rounds, self.norms, strict=True):
            x = norm(x + convolve(x, graphs.edge_index, *edges))
        pooled = pool(x, graphs.batch, graphs.size)
        if not self.first_node:
            return pooled
        firsts = graphs.batch.diff(prepend=graphs.batch.new_tensor([-1])).nonzero()[:, 0]
        own = pooled.new_zeros(graphs.size, x.shape[1]).index_copy(
            0, graphs.batch[firsts], x[firsts].float()
        )
        return torch.cat([pooled, own], dim=1)


def pool(x: Tensor, batch: Tensor, size: int) -> Tensor:
    """Each group's mean, maximum and log count, all zero for an empty group."""
    x = x.float()
    zeros, groups = x.new_zeros(size, x.shape[1]), batch[:, None].expand_as(x)
    # `index_add` would export as ScatterND, which drops terms in multithreaded onnxruntime.
    count = zeros[:, :1].scatter_add(0, batch[:, None], torch.ones_like(x[:, :1]))
    mean = zeros.scatter_add(0, groups, x) / count.clamp(min=1)
    largest = zeros.scatter_reduce(0, groups, x, "amax", include_self=False)
    return torch.cat([mean, largest, count.log1p()], dim=1)
