"""Layers that torch keeps whole, written in the simpler operations that we have C for."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

aten: Any = torch.ops.aten


def _variance(x: Tensor, dim: Any = None, *, correction: Any = 1, keepdim: bool = False) -> Tensor:
    squares = (x - x.mean(dim, True)).square().sum(dim, keepdim)
    return squares / (x.numel() // squares.numel() - (1 if correction is None else correction))


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    axes = list(range(-len(shape), 0))
    mean = x.mean(axes, True)
    scale = ((centred := x - mean).square().mean(axes, True) + eps).rsqrt()
    return _affine(centred * scale, weight, bias, shape), mean, scale


def _group_norm(x: Tensor, weight: Any, bias: Any, *sizes: Any) -> Any:
    *_, groups, eps = sizes
    rows = x.reshape(x.shape[0], groups, -1)
    normalized, mean, scale = _layer_norm(rows, rows.shape[2:], None, None, eps)
    return (
        _affine(normalized.reshape(x.shape), weight, bias, _by_channel(x)),
        mean[..., 0],
        scale[..., 0],
    )


def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Tensor, var: Tensor, _: float, eps: float
) -> Any:
    normalized = (x - mean.view(_by_channel(x))) * (var + eps).rsqrt().view(_by_channel(x))
    return _affine(normalized, weight, bias, _by_channel(x)), x.new_zeros(0), x.new_zeros(0)


def _instance_norm(x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, *rest: Any) -> Any:
    uses_own_statistics, _, eps, _ = rest
    if uses_own_statistics:
        return _group_norm(x, weight, bias, x.shape[1], eps)[0]
    return _batch_norm(x, weight, bias, mean, var, 0, eps)[0]


def _affine(x: Tensor, weight: Any, bias: Any, shape: Sequence[int]) -> Tensor:
    x = x if weight is None else x * weight.view(shape)
    return x if bias is None else x + bias.view(shape)


def _by_channel(x: Tensor) -> list[int]:
    return [-1] + [1] * (x.ndim - 2)


def _log_softmax(x: Tensor, dim: int, _: bool) -> Tensor:
    shifted = x - x.amax(dim, True)
    return shifted - shifted.exp().sum(dim, True).log()


def _softmax(x: Tensor, dim: int, _: bool) -> Tensor:
    weights = (x - x.amax(dim, True)).exp()
    return weights / weights.sum(dim, True)


def _norm(x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, **_: Any) -> Any:
    if not 0 < order < torch.inf:
        return NotImplemented
    return x.abs().pow(order).sum(dim, keepdim).pow(1 / order)


def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    rows = x.movedim(dim, -1)
    return rows.gather(-1, index.long().expand(*rows.shape[:-1], -1)).movedim(-1, dim)


def _as_one_index(x: Tensor, indices: list[Any]) -> tuple[int, int, Tensor] | None:
    """The first and last of neighbouring axes, and the indices into them once they are flat."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    if axes[-1] - axes[0] >= len(axes) or any(indices[x].dtype == torch.bool for x in axes):
        return None
    flat: Any = 0
    for axis in axes:
        flat = flat * x.shape[axis] + indices[axis] % x.shape[axis]
    return axes[0], axes[-1], flat


def _index(x: Tensor, indices: list[Any]) -> Any:
    if (found := _as_one_index(x, indices)) is None:
        return NotImplemented
    first, last, flat = found
    taken = _index_select(x.flatten(first, last), first, flat.flatten())
    return taken.reshape(*x.shape[:first], *flat.shape, *x.shape[last + 1 :])


def _index_put(x: Tensor, indices: list[Any], values: Tensor, accumulate: bool = False) -> Any:
    is_mask = len(indices) == 1 and (indices[0].dtype, indices[0].shape) == (torch.bool, x.shape)
    if is_mask and values.ndim == 0 and not accumulate:
        return torch.where(indices[0], values, x)
    if (found := _as_one_index(x, indices)) is None:
        return NotImplemented
    first, last, flat = found
    values = values.expand(*x.shape[:first], *flat.shape, *x.shape[last + 1 :])
    values = values.reshape(*x.shape[:first], -1, *x.shape[last + 1 :])
    places = flat.reshape(-1, *[1] * (x.ndim - last - 1)).expand(values.shape)
    put = torch.scatter_add if accumulate else torch.scatter
    return put(x.flatten(first, last), first, places, values).reshape(x.shape)


def _flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims:
        x = _index_select(x, dim, torch.arange(x.shape[dim] - 1, -1, -1))
    return x


def _repeat(x: Tensor, counts: Sequence[int]) -> Tensor:
    for axis, count in enumerate(reversed(counts), 1):
        x = torch.cat([x if axis <= x.ndim else x[None]] * count, -axis)
    return x


def _adaptive_pool(reduce: Any, x: Tensor, sizes: Sequence[int]) -> Tensor:
    for axis, size in enumerate(sizes, -len(sizes)):
        length = x.shape[axis]
        spans = [(i * length // size, -(-(i + 1) * length // size)) for i in range(size)]
        x = torch.cat([reduce(x.narrow(axis, a, b - a), axis, True) for a, b in spans], axis)
    return x


def _full_like(x: Tensor, value: Any, dtype: Any = None, **_: Any) -> Tensor:
    return torch.full(x.shape, value, dtype=dtype or x.dtype)


REWRITES = {
    aten.native_layer_norm.default: _layer_norm,
    aten.native_group_norm.default: _group_norm,
    aten._native_batch_norm_legit_no_training.default: _batch_norm,
    aten.instance_norm.default: _instance_norm,
    aten.var.correction: _variance,
    aten._softmax.default: _softmax,
    aten._log_softmax.default: _log_softmax,
    aten.linalg_vector_norm.default: _norm,
    aten.max.dim: lambda x, dim, keepdim=False: (x.amax(dim, keepdim), x.argmax(dim, keepdim)),
    aten.min.dim: lambda x, dim, keepdim=False: (x.amin(dim, keepdim), x.argmin(dim, keepdim)),
    aten.max.default: lambda x: x.amax(),
    aten.min.default: lambda x: x.amin(),
    aten.index_select.default: _index_select,
    aten.index.Tensor: _index,
    aten.index_put.default: _index_put,
    aten.embedding.default: lambda table, ids, *_: _index(table, [ids]),
    aten.flip.default: _flip,
    aten.repeat.default: _repeat,
    aten._adaptive_avg_pool2d.default: partial(_adaptive_pool, torch.mean),
    # Its second result, the indices, is one that the layer drops.
    aten.adaptive_max_pool2d.default: lambda *given: (_adaptive_pool(torch.amax, *given), None),
    aten.full_like.default: _full_like,
    aten.empty_like.default: lambda x, **keywords: _full_like(x, 0, **keywords),
}
