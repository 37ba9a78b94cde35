"""From a part's arrays to float features in the one form that its encoder takes.

Each reader has a `space` that describes what it gives. Sizes come from `shape` and not from `len`,
which would fix them in an exported graph.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from lit_rl.envs.spaces.images import ImageLayout
from lit_rl.envs.spaces.layouts import BY_ROW
from lit_rl.envs.spaces.parts import GraphPart, Leaf, Part, SetPart, Table
from lit_rl.networks.layers import Constant

Tensors = dict[str, Tensor]

MAX_ONE_HOT = 512
EMBEDDING_WIDTH = 32


class Sets(NamedTuple):
    """A batch of sets, without padding."""

    x: Tensor  # [items, features]
    batch: Tensor  # [items]: the set that each belongs to
    size: int  # of the batch; some sets may be empty


class Graphs(NamedTuple):
    """A batch of graphs as one graph, in torch-geometric's layout."""

    x: Tensor  # [nodes, features]
    edge_index: Tensor  # [2, edges]
    edge_attr: Tensor | None  # [edges, features]
    batch: Tensor  # [nodes]
    size: int


def features(*shape: int) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, shape)


def feature_count(leaf: Leaf) -> int:
    if leaf.choices is None:
        return math.prod(leaf.shape)
    embedded = leaf.choices.max(initial=0) > MAX_ONE_HOT
    return leaf.choices.size * EMBEDDING_WIDTH if embedded else int(leaf.choices.sum())


def channels_first(images: Tensor, layout: ImageLayout) -> Tensor:
    if layout.channel_axis is not None:
        images = images.movedim(layout.channel_axis + 1, -3)
    return images.reshape(images.shape[0], -1, layout.height, layout.width)


def is_normalized(image: Leaf) -> bool:
    """Whether running statistics, when enabled, scale the image. If not, its upper bound does."""
    return bool(image.image and image.image.is_grid) or not image.space.is_bounded("above")


class NumberReader(nn.Module):
    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.key, self.space = leaf.key, features(*leaf.shape)

    def forward(self, observation: Tensors) -> Tensor:
        return observation[self.key].float()


class RowsReader(nn.Module):
    """Gives a sequence as [batch, time, features], and a set as `Sets`."""

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.key, self.is_set = leaf.key, leaf.layout == "set"
        self.rows, self.width = leaf.shape[0], math.prod(leaf.shape[1:])
        as_set = spaces.Sequence(features(self.width))
        self.space = as_set if self.is_set else features(self.rows, self.width)

    def forward(self, observation: Tensors) -> Tensor | Sets:
        x = observation[self.key].float()
        if not self.is_set:
            return x.reshape(x.shape[0], self.rows, self.width)
        batch = torch.arange(x.shape[0], device=x.device)[:, None].expand(-1, self.rows)
        return Sets(x.reshape(-1, self.width), batch.reshape(-1), x.shape[0])


class ImageReader(nn.Module):
    """Gives [batch, channels, height, width], scaled to 0..1 unless it is already normalised."""

    def __init__(self, leaf: Leaf, layout: ImageLayout, normalized: bool) -> None:
        super().__init__()
        self.key, self.layout = leaf.key, layout
        high = max(1.0, float(leaf.space.high.max()))
        self.scale = 1.0 if normalized or math.isinf(high) else 1 / high
        channels = math.prod(leaf.shape) // (layout.height * layout.width)
        self.space = features(channels, layout.height, layout.width)

    def forward(self, observation: Tensors) -> Tensor:
        images = channels_first(observation[self.key], self.layout)
        is_planar = not torch.compiler.is_exporting() and images.is_contiguous()
        if self.layout.is_grid or not is_planar or images.shape[1] > 4:
            return images.float() * self.scale
        # Convolutions want channels last. With few channels, copying them one by one is four times
        # as fast as torch's conversion.
        moved = torch.empty_like(images, dtype=torch.float32, memory_format=torch.channels_last)
        for channel in range(images.shape[1]):
            moved[:, channel] = images[:, channel]
        return moved.mul_(self.scale)


class IdReader(nn.Module):
    """Concatenated one-hot vectors, or embeddings if there are very many ids."""

    def __init__(self, leaf: Leaf, choices: np.ndarray) -> None:
        super().__init__()
        self.key, self.width, sizes = leaf.key, feature_count(leaf), torch.tensor(choices).flatten()
        self.space = features(self.width)
        self.offsets = Constant(sizes.cumsum(0) - sizes)
        embedded = choices.max(initial=0) > MAX_ONE_HOT
        self.embedding = nn.Embedding(int(sizes.sum()), EMBEDDING_WIDTH) if embedded else None

    def forward(self, observation: Tensors) -> Tensor:
        ids, offsets = observation[self.key], self.offsets.value
        ids = ids.reshape(ids.shape[0], len(offsets)) + offsets
        if self.embedding is not None:
            return self.embedding(ids).flatten(1)
        return torch.zeros(ids.shape[0], self.width, device=ids.device).scatter(1, ids, 1.0)


class TableReader(nn.Module):
    """The features [rows, width] of the rows that are not padding."""

    def __init__(self, table: Table) -> None:
        super().__init__()
        self.table = table
        self.columns = nn.ModuleList(reader_for(leaf, False) for leaf in table.leaves)
        self.widths = [feature_count(leaf) for leaf in table.leaves]
        self.space = features(sum(self.widths))

    def forward(self, observation: Tensors) -> Tensor:
        present = observation[self.table.present]
        rows = {leaf.key: observation[leaf.key][present] for leaf in self.table.leaves}
        columns = zip((read(rows) for read in self.columns), self.widths, strict=True)
        return torch.cat(
            [column.reshape(column.shape[0], width) for column, width in columns], dim=1
        )


class SetReader(nn.Module):
    def __init__(self, part: SetPart) -> None:
        super().__init__()
        self.items = TableReader(part.items)
        self.space = spaces.Sequence(self.items.space)

    def forward(self, observation: Tensors) -> Sets:
        present = observation[self.items.table.present]
        return Sets(self.items(observation), present.nonzero()[:, 0], present.shape[0])


class GraphReader(nn.Module):
    """Joins padded graphs by offsetting their links, far faster than `Batch.from_data_list`."""

    def __init__(self, part: GraphPart) -> None:
        super().__init__()
        self.part, self.nodes = part, TableReader(part.nodes)
        self.edges = None if part.edges is None else TableReader(part.edges)
        self.space = spaces.Graph(
            self.nodes.space, None if self.edges is None else self.edges.space
        )

    def forward(self, observation: Tensors) -> Graphs:
        present, linked = observation[self.part.nodes.present], observation[self.part.linked]
        counts = present.sum(1)
        links = observation[self.part.links] + (counts.cumsum(0) - counts)[:, None, None]
        edges = None if self.edges is None else self.edges(observation)
        batch = present.nonzero()[:, 0]
        return Graphs(self.nodes(observation), links[linked].T, edges, batch, present.shape[0])


def reader_for(part: Part, normalized: bool) -> nn.Module:
    if isinstance(part, SetPart):
        return SetReader(part)
    if isinstance(part, GraphPart):
        return GraphReader(part)
    if part.image is not None:
        return ImageReader(part, part.image, normalized and is_normalized(part))
    if part.layout in BY_ROW:
        return RowsReader(part)
    return NumberReader(part) if part.choices is None else IdReader(part, part.choices)
