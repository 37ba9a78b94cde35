"""Detecting that a module has changed since a graph was traced from it.

A graph bakes in each Python value that the traced code read. `torch.compile` checks such values on
every call. This checks them once per series of calls: the attributes of modules, and whatever else
the user's code can read.
"""

import dataclasses
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from operator import call, is_
from threading import get_ident
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from lit_rl.optim.compilation.python_values import (
    PythonValues,
    contents_of_array,
    is_users,
    is_users_module,
)
from lit_rl.optim.compilation.side_effects import (
    CHILDREN,
    NoWritesToConstants,
    Untraceable,
    modules_kept,
)

# Marks a field of a frozen dataclass that a graph takes as an input, and so may change.
GRAPH_INPUT = {"graph_input": True}

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def input_fields(value: Any) -> list[str]:
    """The fields that are marked with `GRAPH_INPUT`, if this is a dataclass."""
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return []
    return [field.name for field in dataclasses.fields(value) if field.metadata == GRAPH_INPUT]


def has_hooks(root: nn.Module) -> bool:
    """Whether any module has a hook, which would run once during tracing and never again."""
    own = (vars(module)[name] for module in root.modules() for name in _HOOKS)
    return any(chain(own, _global_hooks()))


class Guard:
    """Records what a trace reads, and later says whether all of it is unchanged.

    Args:
        ignored: Names of attributes that the graph takes as inputs.
        strict: Whether to refuse a user's code that reads or writes what can't be watched.
    """

    def __init__(self, ignored: Collection[str], strict: bool) -> None:
        self._ignored, self._strict, self._values = ignored, strict, PythonValues(strict)
        self._reads: dict[tuple[int, str], dict[str, Any]] = {}
        # The reads of attributes of the root module or of a user's own modules.
        self._within_reach: set[tuple[int, str]] = set()

    @contextmanager
    def recording(self, root: nn.Module, function: Any) -> Iterator[None]:
        """Note what `function` reads within this, and refuse writes to `root`."""
        own, values, tracer = set(root.modules()), self._values, get_ident()
        values.follow(function, "a function")

        def read(module: nn.Module, name: str) -> Any:
            if get_ident() != tracer:  # such as a thread that reports progress
                return object.__getattribute__(module, name)
            if name == "_trainer":
                raise RuntimeError("it reads the trainer, whose counts a graph would freeze")
            if name == "run_clock" and self._strict:
                raise Untraceable("your code reads the count of steps, which a graph would freeze")
            attributes = object.__getattribute__(module, "__dict__")
            values.follow_read(module, name, is_traced=module in own)
            # A layer or a weight is looked up in one of torch's dicts, by way of `__dict__`.
            for key in CHILDREN if name == "__dict__" else [name]:
                self._reads[id(module), key] = attributes
            if (module is root or is_users(type(module))) and name != "__dict__":
                self._within_reach.add((id(module), name))
            if name in _HOOKS and attributes.get(name):
                raise RuntimeError("a module has a hook, which a graph would not call")
            value = object.__getattribute__(module, name)
            if is_users_module(sys._getframe(1).f_globals.get("__name__", "")):
                values.follow(value, name)
            return value

        def write(module: nn.Module, name: str, value: Any) -> None:
            if name != "training" and module in own and get_ident() == tracer:
                raise RuntimeError(f"it sets {name}, which a graph would do only once")
            usual_write(module, name, value)

        kind: Any = nn.Module
        usual_write, kind.__setattr__, kind.__getattribute__ = kind.__setattr__, write, read
        try:
            with modules_kept(own), NoWritesToConstants():
                yield
        finally:
            kind.__setattr__ = usual_write
            del kind.__getattribute__
            values.undo_changes()

    def arm(self) -> None:
        """Remember the current values of the recorded attributes."""
        reads = [(x, name) for (_, name), x in self._reads.items() if name not in self._ignored]
        owners, names = [x for x, _ in reads], [name for _, name in reads]
        values = [*map(dict.get, owners, names), *_global_hooks()]
        self._of_modules = _Snapshot(lambda: map(dict.get, owners, names), values)
        users = self._values
        keys = [x.keys() for x in users.containers if isinstance(x, dict)]
        getters = users.getters + [
            partial(self._reads[key].get, key[1])
            for key in self._within_reach
            if key[1] in self._reads[key] and key[1] not in (*self._ignored, *_HOOKS, *CHILDREN)
        ]
        self._of_user = _Snapshot(
            lambda: chain(map(call, getters), *keys), users.containers, users.arrays
        )

    def holds(self) -> bool:
        return self._of_modules.holds() and self._of_user.holds()

    def users_values_hold(self) -> bool:
        """Check only the model's settings and what user code reads, which an env may change."""
        return self._of_user.holds()


class _Snapshot:
    """Detects changes to the results of `read`, the contents of `values` and those of `arrays`."""

    def __init__(
        self, read: Callable[[], Iterable[Any]], values: list[Any], arrays: Sequence[Any] = ()
    ) -> None:
        self._read, self._arrays = read, arrays
        self._contents = [contents for x in values if (contents := _contents_of(x)) is not None]
        self._constants = [x for x in values if isinstance(x, Tensor) and not x.is_inference()]
        self._saved, self._numbers = self._present(), self._present_numbers()

    def holds(self) -> bool:
        present = self._present()
        if len(present) != len(self._saved):
            return False
        if not all(map(is_, present, self._saved)):
            if not all(map(_same, present, self._saved)):
                return False
            self._saved = present
        return self._numbers == self._present_numbers()

    def _present(self) -> list[Any]:
        return [*self._read(), *chain.from_iterable(self._contents)]

    def _present_numbers(self) -> list[Any]:
        versions = (x._version for x in self._constants)
        # The lengths show an item that has moved from one container to the next.
        return [*versions, *map(len, self._contents), *map(contents_of_array, self._arrays)]


def _global_hooks() -> list[dict[int, Any]]:
    return [getattr(torch_module, f"_global{name}") for name in _HOOKS]


def _contents_of(value: Any) -> Collection[Any] | None:
    """A live view of what can change inside the value."""
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | set | deque):
        return value
    parameters = getattr(type(value), "__dataclass_params__", None)
    is_mutable_record = parameters is not None and not parameters.frozen
    return vars(value).values() if is_mutable_record and hasattr(value, "__dict__") else None


def _same(new: Any, old: Any) -> bool:
    if new is old:
        return True
    if type(new) is not type(old):
        return False
    if inputs := input_fields(new):
        return all(_same(x, vars(old)[key]) for key, x in vars(new).items() if key not in inputs)
    return isinstance(new, int | float | str | frozenset) and new == old
