"""Taking random draws and literal tensors out of a graph, and making them its last inputs.

What is left is arithmetic alone, which can run without torch. The numbers are drawn by the calls
that eager code would make, in the same order, so both paths get the same ones.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

aten = torch.ops.aten
_FILLS: dict[Any, Callable[..., Any]] = {
    aten.rand.default: Tensor.uniform_,
    aten.rand_like.default: Tensor.uniform_,
    aten.randn.default: Tensor.normal_,
    aten.randn_like.default: Tensor.normal_,
    aten.uniform_.default: Tensor.uniform_,
    aten.normal_.default: Tensor.normal_,
    aten.exponential_.default: Tensor.exponential_,
}
_EMPTY = aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default


class Lifted(NamedTuple):
    """An input that the graph's caller does not give. It is filled before each call, or fixed."""

    tensor: Tensor
    fill: Callable[..., Any] | None


def multinomial(weights: Tensor, count: int, replacement: bool = False, **others: Any) -> Any:
    """torch's own way to draw one option, written so that its noise is a separate draw."""
    if count != 1 or any(others.values()):
        return NotImplemented
    is_valid = (weights >= 0).all() & (weights.sum(-1) > 0).all() & (weights < torch.inf).all()
    torch._assert_async(is_valid, "a probability is NaN, infinite or negative, or all are 0")
    return (weights / torch.empty_like(weights).exponential_()).argmax(-1, keepdim=True)


def lift(module: fx.GraphModule) -> list[Lifted]:
    """Draws stay if any must stay, because their order would change."""
    graph, lifted = module.graph, []
    seeded = torch.Tag.nondeterministic_seeded
    draws = [x for x in graph.nodes if seeded in getattr(x.target, "tags", ())]
    literals = graph.find_nodes(op="get_attr")
    for node in [*literals, *(draws if all(map(_can_lift, draws)) else [])]:
        if node.op == "get_attr":
            lifted.append(Lifted(getattr(module, node.target), None))
        else:
            like = node.meta["val"]
            tensor = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)
            lifted.append(Lifted(tensor, _FILLS[node.target]))
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            given = graph.placeholder(f"lifted_{len(lifted)}")
        given.meta = node.meta
        node.replace_all_uses_with(given)
        graph.erase_node(node)
    for name in {x.target for x in literals}:
        delattr(module, name)
    # The tracer's own way to take arguments knows only those that there were.
    graph.set_codegen(fx.graph.CodeGen())
    module.recompile()
    return lifted


def tables_of(lifted: list[Lifted], count: int, rows: int) -> tuple[list[Tensor], list[Any]]:
    """For each input, a table with a row for each of `count` calls. Only `rows` of them differ.

    Also returns each fill with its row, in the order in which eager calls would draw.
    """
    tables = [
        x.new_empty_strided((rows, *x.shape), (x.numel(), *x.stride())) if fill else x[None]
        for x, fill in lifted
    ]
    drawn = [(x.fill, table) for x, table in zip(lifted, tables, strict=True) if x.fill]
    fills = [(fill, table[row]) for row in range(rows) for fill, table in drawn]
    return [x.expand(count, *x.shape[1:]) for x in tables], fills


def _can_lift(node: fx.Node) -> bool:
    if node.target not in _FILLS or not all(type(x) is int for x in node.meta["val"].shape):
        return False
    if any(torch.Tag.inplace_view in getattr(x.target, "tags", ()) for x in node.users):
        return False  # an input must keep its shape
    if not node.target._schema.is_mutable:  # type: ignore[union-attr]
        return True
    # It fills a tensor in place. That must be a new one, which nothing else reads.
    filled: Any = node.args[0]
    is_new = filled.target in _EMPTY and len(filled.users) == 1
    return is_new and len(node.args) == 1 and not node.kwargs
