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
_NOTHING, _ADD_THEN_RELU, _KEEP_WHERE_POSITIVE = range(3)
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


def absorb_relus(module: fx.GraphModule) -> None:
    """Fuse each matmul with the ReLU or ReLU derivative after it, which saves a memory pass."""
    graph = module.graph
    for product in graph.find_nodes(op="call_function", target=_PRODUCT):
        after = _only_user(product, aten.add.Tensor, aten.threshold_backward.default)
        if after is None or after.kwargs or not isinstance(after.args[1], fx.Node):
            continue
        extra, shape = after.args[1], product.meta["val"].shape
        if after.target is aten.add.Tensor:
            last, finish = _only_user(after, aten.relu.default), _ADD_THEN_RELU
        else:
            last, finish = after if after.args[2] == 0 else None, _KEEP_WHERE_POSITIVE
        like = extra.meta["val"]
        suits = like.dtype == torch.float32 and surely(sym_eq(like.shape[-1:], shape[-1:]))
        if last is None or not (suits and surely(like.stride(-1) == 1)):
            continue
        if not surely(sym_eq(last.meta["val"].shape, shape)):
            continue
        with graph.inserting_before(after):
            a, b, *_, threads = product.args
            fused = graph.call_function(_PRODUCT, (a, b, extra, finish, threads))
        fused.meta = last.meta
        last.replace_all_uses_with(fused)
        for node in dict.fromkeys([last, after, product]):
            graph.erase_node(node)
    module.recompile()


def _only_user(node: fx.Node, *targets: Any) -> fx.Node | None:
    """Return the node's only user, if that is one of `targets` and takes it as first argument."""
    if len(node.users) != 1:
        return None
    (user,) = node.users
    fits = user.target in targets and user.args[0] is node and node not in user.args[1:]
    return user if fits else None
