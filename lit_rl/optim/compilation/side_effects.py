"""Refusing traced code that changes anything but the graph's inputs, and undoing the change."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from lit_rl.utils.trees import tree_leaves

CHILDREN = ("_parameters", "_buffers", "_modules")


class Untraceable(RuntimeError):
    """Raised when a graph might not behave as the traced code does."""


class NoWritesToConstants(TorchDispatchMode):
    """Refuses writes to real tensors. Tracing fakes only the parameters and buffers."""

    def __init__(self) -> None:
        super().__init__()
        self._views: dict[int, Tensor] = {}  # of constants

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func._schema.is_mutable:
            parameters = func._schema.arguments
            given = dict(zip((x.name for x in parameters), args, strict=False)) | kwargs
            written = [given.get(x.name) for x in parameters if x.is_write]
            if any(map(self._is_constant, tree_leaves(written))):
                raise Untraceable("your code changes a tensor that is not a buffer of the model")
        result = func(*args, **kwargs)
        is_new = func is torch.ops.aten.lift_fresh.default  # as from `torch.tensor`
        if func.is_view and not is_new and self._is_constant(args[0]):
            self._views |= {id(x): x for x in tree_leaves(result)}
        return result

    def _is_constant(self, value: Any) -> bool:
        is_real = isinstance(value, Tensor) and not isinstance(value, FakeTensor)
        return is_real or id(value) in self._views


@contextmanager
def modules_kept(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Undo and refuse changes that bypass our `__setattr__` check: `register_buffer` and `eval`."""
    saved = [(x, x["training"], [x[key].copy() for key in CHILDREN]) for x in map(vars, modules)]
    changed = False
    try:
        yield
    finally:
        for attributes, training, children in saved:
            changed |= attributes["training"] != training
            attributes["training"] = training
            for key, before in zip(CHILDREN, children, strict=True):
                changed |= [*map(id, attributes[key].values())] != [*map(id, before.values())]
                attributes[key].clear()
                attributes[key].update(before)
    if changed:
        raise Untraceable("your code changes a module's mode, or replaces one of its buffers")
