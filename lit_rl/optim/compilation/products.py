"""Matmuls in a compiled graph, through the kernel in `kernels.cpp`.

At the sizes of an RL network, MKL and oneDNN have a high overhead per call and for threading.
benchmarks/products.py times all three.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true as surely
from torch.fx.experimental.symbolic_shapes import sym_eq

aten = torch.ops.aten

# `finish` selects the epilogue: how the kernel combines each entry of a @ b with that of `extra`.
_NOTHING, _ADD_THEN_RELU, _KEEP_WHERE_POSITIVE, _ADD_THEN_TANH, _TIMES_TANH_SLOPE = range(5)
_AFTER_A_BIAS: dict[Any, int] = {
    aten.relu.default: _ADD_THEN_RELU,
    aten.tanh.default: _ADD_THEN_TANH,
}
_SLOPES: dict[Any, int] = {
    aten.threshold_backward.default: _KEEP_WHERE_POSITIVE,
    aten.tanh_backward.default: _TIMES_TANH_SLOPE,
}
torch.library.define(
    "lit_rl::product", "(Tensor a, Tensor b, Tensor extra, int finish, int threads) -> Tensor"
)
torch.library.register_fake(
    "lit_rl::product", lambda a, b, *_: a.new_empty(*a.shape[:-1], b.shape[-1])
)
_PRODUCT = torch.ops.lit_rl.product.default
# If b has this many times more columns than a has rows, it is cheaper to transpose a.
_FEW_ROWS_FACTOR = 8


def replacements(threads: int) -> dict[Any, Callable[..., Any]]:
    """Return the decompositions that replace torch's matmuls during tracing."""

    def multiply(a: Tensor, b: Tensor) -> Any:
        if a.dtype != torch.float32 or surely(a.numel() * b.numel() == 0):
            return NotImplemented
        torch._check(a.shape[-1] == b.shape[-2], lambda: f"can't multiply {a.shape} by {b.shape}")
        if surely(a.shape[-1] == 1) or surely(b.shape[-1] == 1):  # Inductor fuses this
            return (a[..., None] * b[..., None, :, :]).sum(-2)
        is_narrow = surely(b.shape[-1] * _FEW_ROWS_FACTOR <= a.shape[-2]) and surely(
            b.shape[-1] < 8
        )
        if is_narrow and surely(a.stride(-2) == 1):  # its rows would not fill a vector
            return _PRODUCT(b.mT, a.mT, a, _NOTHING, threads).mT.contiguous()
        if not surely(b.stride(-1) == 1):  # Inductor transposes faster than the kernel does
            if surely(a.shape[-2] == 1):
                return multiply(b.mT, a.mT).mT
            if surely(b.shape[-1] >= _FEW_ROWS_FACTOR * a.shape[-2]):
                return _PRODUCT(b.mT, a.mT.contiguous(), a, _NOTHING, threads).mT.contiguous()
            b = b.contiguous()
        return _PRODUCT(a, b, a, _NOTHING, threads)

    def multiply_and_add(bias: Tensor, a: Tensor, b: Tensor, **scales: float) -> Any:
        result = NotImplemented if scales else multiply(a, b)
        return result if result is NotImplemented else result + bias

    return {
        **dict.fromkeys([aten.mm.default, aten.bmm.default], multiply),
        **dict.fromkeys([aten.addmm.default, aten.baddbmm.default], multiply_and_add),
    }


def launch(kernel: Callable[..., None], empty: Callable[..., Any], *arguments: Any) -> Any:
    """Call the kernel for our operator. The tensors may be a tape's stand-ins."""
    a, b, extra, finish, threads = arguments
    *batch, rows, depth = a.shape
    columns = b.shape[-1]
    strides = (rows * columns, columns, 1)[-len(a.shape) :]
    out = empty((*batch, rows, columns), strides, torch.float32)
    if finish != _NOTHING and columns > 1 and extra.stride()[-1] != 1:
        raise RuntimeError("a product's bias or mask is not contiguous")
    operands = (*_described(a), *_described(b), *_described(extra), *_described(out))
    kernel(*operands, batch[0] if batch else 1, rows, depth, columns, finish, threads)
    return out


def _described(tensor: Any) -> tuple:
    """As a batch of matrices, in which an axis that is missing or of length 1 is broadcast."""
    count, rows, _ = (1, 1, *tensor.shape)[-3:]
    batch_stride, row_stride, column_stride = (0, 0, *tensor.stride())[-3:]
    return batch_stride * (count > 1), tensor, row_stride * (rows > 1), column_stride


def absorb_activations(module: fx.GraphModule) -> None:
    """Fuse each matmul with the ReLU or tanh after it, or its slope, which saves a memory pass."""
    graph = module.graph
    for product in graph.find_nodes(op="call_function", target=_PRODUCT):
        after = _only_user(product, aten.add.Tensor, *_SLOPES)
        if after is None or after.kwargs or not isinstance(after.args[1], fx.Node):
            continue
        if _has_a_write_between(product, after):  # the fused product runs where `after` did
            continue
        extra, shape = after.args[1], product.meta["val"].shape
        if after.target is aten.add.Tensor:
            last, finishes = _only_user(after, *_AFTER_A_BIAS), _AFTER_A_BIAS
        else:  # a threshold other than 0 is not a ReLU's
            last, finishes = None if any(after.args[2:]) else after, _SLOPES
        like = extra.meta["val"]
        suits = like.dtype == torch.float32 and surely(sym_eq(like.shape[-1:], shape[-1:]))
        if last is None or not (suits and surely(like.stride(-1) == 1)):
            continue
        if not surely(sym_eq(last.meta["val"].shape, shape)):
            continue
        with graph.inserting_before(after):
            a, b, *_, threads = product.args
            fused = graph.call_function(_PRODUCT, (a, b, extra, finishes[last.target], threads))
        fused.meta = last.meta
        last.replace_all_uses_with(fused)
        for node in dict.fromkeys([last, after, product]):
            graph.erase_node(node)
    module.recompile()


def _has_a_write_between(first: fx.Node, last: fx.Node) -> bool:
    node = first
    while (node := node.next) is not last:
        if (schema := getattr(node.target, "_schema", None)) and schema.is_mutable:
            return True
    return False


def _only_user(node: fx.Node, *targets: Any) -> fx.Node | None:
    """Return the node's only user, if that is one of `targets` and takes it as first argument."""
    if len(node.users) != 1:
        return None
    (user,) = node.users
    fits = user.target in targets and user.args[0] is node and node not in user.args[1:]
    return user if fits else None
