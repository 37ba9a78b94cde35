"""One graph for sets, graphs and lists of every length.

Such a length is traced as a symbol that has no value. Code that branches on it then fails to trace
and stays eager, and the graph does not depend on the batch that happened to come first.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from lit_rl.optim.compilation.side_effects import Untraceable
from lit_rl.utils.trees import tree_flatten_with_path


def labels_of(samples: Any, padded: Mapping[str, str]) -> list[Hashable | None]:
    """Label each tensor of the tree by the varying length of its second axis, or None if fixed."""
    labels: list[Hashable | None] = []
    for path, tensor in tree_flatten_with_path(samples)[0]:
        key: Any = getattr(path[-1], "key", None) if path and tensor.ndim > 1 else None
        labels.append((path[:-1], padded[key]) if key in padded else None)
    return labels


def fixed_shape(array: Any, varies: object) -> tuple[int, ...]:
    return (array.shape[0], *array.shape[2:]) if varies else array.shape


def never_empty(tensor: Tensor) -> Tensor:
    """Add a row of padding if there are no rows, because torch special-cases empty axes."""
    return tensor if tensor.shape[1] else tensor.new_zeros(len(tensor), 1, *tensor.shape[2:])


def lengths_agree(tensors: Sequence[Tensor], labels: Sequence[Hashable | None]) -> bool:
    """Whether tensors with the same label have the same length. A graph reads just one of them."""
    lengths = {(label, x.shape[1]) for x, label in zip(tensors, labels, strict=True) if label}
    return len(lengths) == len(dict(lengths))


def stand_ins(tensors: list[Tensor], varying: Mapping[Tensor, Hashable]) -> list[Tensor]:
    """Return fake tensors to trace with, in which each label of `varying` is a symbolic size."""
    shapes = ShapeEnv()
    mode = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True, static_shapes=True)
    with shapes.ignore_fresh_unbacked_symbols():
        lengths = {label: shapes.create_unbacked_symint() for label in varying.values()}
    for length in lengths.values():
        torch._check(length >= 1)
    shapes.deferred_runtime_asserts.clear()  # `never_empty` guarantees these

    def stand_in(tensor: Tensor) -> Tensor:
        if tensor not in varying:
            return mode.from_tensor(tensor)
        shape: Any = len(tensor), lengths[varying[tensor]], *tensor.shape[2:]
        with mode:
            return torch.empty(shape, dtype=tensor.dtype, device=tensor.device)

    return list(map(stand_in, tensors))


def refuse_assumptions(example: Any) -> None:
    """Raise if the trace assumed anything about a varying length.

    `example` is one of the `stand_ins`. The graph would not check the assumption, and would read
    out of bounds where the eager code raises or broadcasts.
    """
    if any(example.fake_mode.shape_env.deferred_runtime_asserts.values()):
        raise Untraceable("your code works only for some numbers of items, nodes or edges")
