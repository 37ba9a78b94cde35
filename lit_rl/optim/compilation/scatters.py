"""Scatter-add and scatter-max of rows in a compiled graph, through the kernel in `kernels.cpp`.

Pooling, message passing and the gradient of an embedding all use them. torch sorts the index on
each call, and Inductor's own loops add in an order that varies from run to run.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true as surely
from torch.fx.experimental.symbolic_shapes import sym_eq

aten = torch.ops.aten

torch.library.define(
    "lit_rl::reduce_rows",
    "(Tensor terms, Tensor places, SymInt rows, int takes_maximum, int threads) -> Tensor",
)
torch.library.register_fake(
    "lit_rl::reduce_rows", lambda terms, places, rows, *_: terms.new_empty(rows, terms.shape[1])
)
_REDUCE_ROWS = torch.ops.lit_rl.reduce_rows.default


def replacements(threads: int) -> dict[Any, Callable[..., Any]]:
    """Return the decompositions that replace torch's scatters during tracing."""

    def reduced(like: Tensor, places: Tensor, terms: Tensor, takes_maximum: bool) -> Tensor:
        """`like` is [rows, ...], `places` [n] and `terms` [n, ...]."""
        torch._check(places.shape[0] == terms.shape[0], lambda: "each row needs one index")
        matrix = (terms.flatten(1) if terms.ndim > 1 else terms[:, None]).float()
        rows = _REDUCE_ROWS(matrix, places.long(), like.shape[0], int(takes_maximum), threads)
        return rows.view(like.shape).to(like.dtype)

    def added(base: Tensor, places: Tensor, terms: Tensor) -> Tensor:
        return base + reduced(base, places, terms, takes_maximum=False)

    def index_add(base: Tensor, dim: int, index: Tensor, terms: Tensor, alpha: float = 1) -> Any:
        if not (_suits(base) and index.ndim == 1):
            return NotImplemented
        scaled = terms if alpha == 1 else terms * alpha
        return added(base.movedim(dim, 0), index, scaled.movedim(dim, 0)).movedim(0, dim)

    def scatter_add(base: Tensor, dim: int, index: Tensor, terms: Tensor) -> Any:
        places = _row_indices(base, dim, index, terms)
        return NotImplemented if places is None else added(base, places, terms)

    def scatter_reduce(
        base: Tensor, dim: int, index: Tensor, terms: Tensor, how: str, include_self: bool = True
    ) -> Any:
        if how != "amax" or (places := _row_indices(base, dim, index, terms)) is None:
            return NotImplemented
        largest = reduced(base, places, terms, takes_maximum=True)
        if include_self:
            return torch.maximum(base, largest)
        counts = added(base.new_zeros(base.shape[0]), places, base.new_ones(places.shape))
        return torch.where(counts.view(-1, *[1] * (base.ndim - 1)) > 0, largest, base)

    def index_put(
        base: Tensor, indices: Sequence[Tensor | None], terms: Tensor, accumulate: bool = False
    ) -> Any:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        are_ids = all(index.dtype in (torch.int32, torch.int64) for index in given.values())
        if not (accumulate and are_ids and _suits(base)):
            return NotImplemented
        axes, front = list(given), list(range(len(given)))
        place: Any = 0
        for axis, index in given.items():
            size = base.shape[axis]
            place = place * size + torch.where(index < 0, index + size, index)
            # The kernel rejects -1, so an index that is out of range raises an error.
            place = torch.where((-size <= index) & (index < size), place, -1)
        moved = base.movedim(axes, front)
        rest = moved.shape[len(axes) :]
        # As in NumPy, the indices' own axes come first unless they replace adjacent ones.
        start = axes[0] if axes[-1] - axes[0] < len(axes) else 0
        terms = terms.expand(*rest[:start], *place.shape, *rest[start:])
        terms = terms.movedim([*range(start, start + place.ndim)], [*range(place.ndim)])
        rows = moved.flatten(0, len(axes) - 1), place.flatten(), terms.reshape(place.numel(), *rest)
        return added(*rows).view(moved.shape).movedim(front, axes)

    def embedding_gradient(
        gradient: Tensor, ids: Tensor, count: int, padding_id: int, by_frequency: bool
    ) -> Any:
        if by_frequency or not _suits(gradient):
            return NotImplemented
        if padding_id >= 0:
            gradient = gradient.masked_fill(ids[..., None] == padding_id, 0)
        return index_put(gradient.new_zeros(count, gradient.shape[-1]), [ids], gradient, True)

    def in_place(function: Callable[..., Any]) -> Callable[..., Any]:
        def replacement(base: Tensor, *arguments: Any, **keywords: Any) -> Any:
            result = function(base, *arguments, **keywords)
            return result if result is NotImplemented else base.copy_(result)

        return replacement

    return {
        aten.index_add.default: index_add,
        aten.index_add_.default: in_place(index_add),
        aten.scatter_add.default: scatter_add,
        aten.scatter_add_.default: in_place(scatter_add),
        aten.scatter_reduce.two: scatter_reduce,
        aten.scatter_reduce_.two: in_place(scatter_reduce),
        aten.index_put.default: index_put,
        aten.index_put_.default: in_place(index_put),
        aten.embedding_dense_backward.default: embedding_gradient,
    }


def launch(kernel: Callable[..., None], empty: Callable[..., Any], *arguments: Any) -> Any:
    """Call the kernel for our operator. The tensors may be a tape's stand-ins."""
    terms, places, rows, takes_maximum, threads = arguments
    out = empty((rows, width := terms.shape[1]), (width, 1), torch.float32)
    if places.shape[0] != terms.shape[0]:
        raise RuntimeError("each row needs one index")
    operands = terms, *terms.stride(), places, *places.stride(), out
    kernel(*operands, *terms.shape, rows, takes_maximum, threads)
    return out


def _row_indices(base: Tensor, dim: int, index: Tensor, terms: Tensor) -> Tensor | None:
    """Reduce a scatter's index to one entry per row, or return None unless whole rows move."""
    if not _suits(base) or base.ndim == 0 or dim % base.ndim:
        return None
    whole = sym_eq([*index.shape, *index.shape[1:]], [*terms.shape, *base.shape[1:]])
    steps = (step * (size - 1) for size, step in zip(index.shape, index.stride(), strict=True))
    if not (surely(whole) and all(surely(step == 0) for step in list(steps)[1:])):
        return None
    return index.flatten(1)[:, 0] if index.ndim > 1 else index


def _suits(sums: Tensor) -> bool:
    return sums.dtype in (torch.float32, torch.bfloat16)
