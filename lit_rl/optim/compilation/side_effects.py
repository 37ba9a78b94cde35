"""Finding out whether a function changes anything but tensors, and undoing what it changed.

A graph repeats a function's tensor operations and nothing else, so a counter, a list of results or
a generator of its own would stand still. The function is therefore run while Python reports each
call that it makes. What those calls can reach is copied, and compared afterwards.
"""

import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from operator import call, is_
from types import BuiltinFunctionType, CellType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from lightning import Trainer
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from lit_rl.utils.clock import Clock

_IMMUTABLE = (int, float, str, bytes, frozenset)
_CODE = (type, ModuleType, FunctionType, BuiltinFunctionType, property)
_GENERATORS = (random.Random, np.random.RandomState, np.random.BitGenerator)
# Functions in C whose effects can't be undone. They are refused before they run.
_IRREVERSIBLE = {"print", "write", "writelines", "send", "sendall", "manual_seed", "set_state"}
_CHILDREN = ("_modules", "_parameters", "_buffers")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Attributes that code uses without naming them, by calling a module or a closure.
_IMPLIED = frozenset([*_CHILDREN, "forward", "training", "cell_contents"])


class Untraceable(BaseException):
    """Says why a graph would not do what the code does. `except Exception` must not hide it."""


class SideEffects:
    """The objects that the watched calls could reach, each with the contents it first had."""

    def __init__(self) -> None:
        self._reached: dict[int, tuple[Any, str, list[Any]]] = {}
        self._searched: set[tuple[int, frozenset[str]]] = set()
        # Live views of the variables that the calls name, and of the containers in them.
        self._variables: dict[tuple[int, str], Callable[[], Any]] = {}
        self._containers: dict[int, Collection[Any]] = {}
        self._hooks = [getattr(torch_module, f"_global{name}") for name in _HOOKS]
        self._owners: list[Any] = []  # of those variables and containers
        self._ignored: FrameType | None = None  # nothing is watched until this frame returns
        self._refusal: Untraceable | None = None

    def rehearse(self, run: Callable[[], None], function: Any) -> None:
        """Call `run`, which calls `function`, twice. Refuse it if the second call changes anything.

        The first call may fill caches. The objects that it made for itself play no part in the
        second, so they don't count as changed.
        """
        self._watch(run, function)
        before = [(value, name, _contents(value)) for value, name, _ in self._reached.values()]
        variables, containers = self._variables, self._containers
        self._watch(run, function)
        for value, name, contents in before:
            if not are_same(_contents(value), contents):
                raise Untraceable(f"your code changes {name}, which a graph would not repeat")
        self._variables = {key: x for key, x in variables.items() if key in self._variables}
        self._containers = {key: x for key, x in containers.items() if key in self._containers}
        owners = {owner for owner, _ in self._variables} | self._containers.keys()
        self._owners = [value for value, _, _ in before if id(value) in owners]
        modules = (value for value, _, _ in before if isinstance(value, nn.Module))
        self._hooks += (vars(module)[name] for module in modules for name in _HOOKS)

    def variables(self) -> list[Any]:
        """The present value of each variable that the calls named, and what containers hold."""
        return [*map(call, self._variables.values()), *chain(*self._containers.values())]

    def snapshot(self) -> list[tuple[Any, list[Any]]]:
        """A copy of all that holds those variables, for `undo_since`."""
        return [(owner, _contents(owner)) for owner in self._owners]

    def count_hooks(self) -> int:
        return sum(map(len, self._hooks))

    def forget_copies(self) -> None:
        self._reached, self._searched = {}, set()

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            undo_since((value, contents) for value, _, contents in self._reached.values())
            raise

    def _watch(self, run: Callable[[], None], function: Any) -> None:
        self._searched, self._variables, self._containers = set(), {}, {}
        self._reach(function, "its function")
        for generator in (random.random, np.random.random):
            self._reach(generator.__self__, "a random generator")  # type: ignore[attr-defined]
        profiler: Any = sys.getprofile()
        sys.setprofile(self._on_event)
        try:
            run()
        finally:
            sys.setprofile(profiler if callable(profiler) else None)
            if hasattr(profiler, "enable"):  # cProfile's
                profiler.enable()
        if self._refusal is not None:  # a bare `except` caught it
            raise self._refusal

    def _on_event(self, frame: FrameType, event: str, called: Any) -> None:
        module = frame.f_globals.get("__name__", "")
        if self._ignored is not None:
            if event == "return" and frame is self._ignored:
                self._ignored = None
        elif event == "c_call":
            if called.__name__ in _IRREVERSIBLE:
                self._refuse(f"calls {called.__name__}, which a graph would not repeat")
        elif event == "call":
            if module.startswith(("importlib", "warnings", "_py_warnings")):  # once in a process
                self._ignored = frame
            elif not module.startswith(("torch.", "lit_rl.optim.")):
                names = _IMPLIED.union(frame.f_code.co_names)
                if module == "contextlib":  # these are made anew for each use
                    names -= {"gen", "args", "kwds"}
                for name, argument in frame.f_locals.items():
                    self._reach(argument, name, names)
                if not _is_library(module):
                    self._reach(frame.f_globals, "a global", names, is_namespace=True)

    def _refuse(self, what: str) -> None:
        self._refusal = Untraceable(f"your code {what}")
        raise self._refusal

    def _reach(
        self,
        value: Any,
        name: str,
        names: frozenset[str] = _IMPLIED,
        is_namespace: bool = False,
    ) -> None:
        """Note this value, and all that code which uses these names can get from it."""
        if isinstance(value, Tensor | str | int | float) or (id(value), names) in self._searched:
            return
        if isinstance(value, Clock | Trainer):
            self._refuse("reads the count of steps or the trainer, which a graph would freeze")
        self._searched.add((id(value), names))
        if isinstance(value, Iterator) and name in names:  # its advance could not be undone
            self._refuse(f"uses the iterator or file {name}, which a graph would not advance")
        if id(value) not in self._reached:
            self._reached[id(value)] = value, name, _contents(value)
        if is_namespace or isinstance(value, type):
            attributes = value if is_namespace else vars(value)
            for key in sorted(names & attributes.keys()):
                if key not in _CHILDREN and not isinstance(attributes[key], _CODE):
                    self._variables[id(value), key] = partial(attributes.get, key)
                self._reach(attributes[key], key, names)
            return
        if isinstance(value, dict | list | set | deque):
            self._containers[id(value)] = value.values() if isinstance(value, dict) else value
        for part in _parts_of(value):
            self._reach(part, name, names)
        for slot in names.intersection(_slots_of(value)):
            self._variables[id(value), slot] = partial(getattr, value, slot, None)
            self._reach(getattr(value, slot, None), slot, names)
        is_librarys = isinstance(value, ModuleType) and _is_library(value.__name__)
        # From Python 3.12, a TypeVar has room for a dict that it does not show.
        if type(value).__dictoffset__ and not is_librarys and hasattr(value, "__dict__"):
            for key in names:  # in place of its class's value, the object may later get its own
                if not isinstance(getattr(type(value), key, type), _CODE):
                    self._variables[id(vars(value)), key] = partial(vars(value).get, key)
            self._reach(vars(value), f"an attribute of {name}", names, is_namespace=True)


def undo_since(snapshot: Iterable[tuple[Any, list[Any]]]) -> None:
    for value, contents in snapshot:
        if not are_same(_contents(value), contents):
            _restore(value, contents)


def are_same(first: list[Any], second: list[Any]) -> bool:
    """Whether these hold the same objects, or equal ones that can't change."""
    if len(first) != len(second):
        return False
    return all(map(is_, first, second)) or all(
        x is y or (type(x) is type(y) and type(x) in _IMMUTABLE and x == y)
        for x, y in zip(first, second, strict=True)
    )


def _is_library(module: str) -> bool:
    """Whether it is part of torch or Python, whose own globals are only caches and settings."""
    package = module.partition(".")[0]
    return package == "torch" or package in sys.stdlib_module_names


def _slots_of(value: Any) -> list[str]:
    if isinstance(value, CellType):
        return ["cell_contents"] if value != CellType() else []
    return [slot for kind in type(value).__mro__ for slot in vars(kind).get("__slots__", ())]


def _parts_of(value: Any) -> Iterable[Any]:
    match value:
        case dict() | list() | set() | deque():
            return _contents(value)
        case tuple():
            return value
        case MethodType():
            return value.__func__, value.__self__
        case partial():
            return value.func, value.args, value.keywords
        case FunctionType():
            return value.__closure__ or ()
        case np.random.Generator():
            return [value.bit_generator]
    return [kind for kind in type(value).__mro__ if not _is_library(kind.__module__)]


def _contents(value: Any) -> list[Any]:
    """What can change in the value itself. An object's attributes are in its dict."""
    match value:
        case dict():
            return [*value, *value.values()]
        case type():
            return [*vars(value), *vars(value).values()]
        case list() | set() | deque():
            return [*value]
        case np.ndarray():
            return [] if value.dtype.hasobject else [value.tobytes()]
    if isinstance(value, _GENERATORS):
        return [pickle.dumps(value.__getstate__())]
    return [getattr(value, slot, None) for slot in _slots_of(value)]


def _restore(value: Any, contents: list[Any]) -> None:
    half = len(contents) // 2
    items = zip(contents[:half], contents[half:], strict=False)
    match value:
        case dict():
            value.clear()
            for key, item in items:
                value[key] = item
        case type():
            for key, item in items:
                if vars(value).get(key) is not item:
                    setattr(value, key, item)
        case list() | set() | deque():
            value.clear()
            (value.update if isinstance(value, set) else value.extend)(contents)
        case np.ndarray():
            value[...] = np.frombuffer(contents[0], value.dtype).reshape(value.shape)
        case _ if isinstance(value, _GENERATORS):
            value.__setstate__(pickle.loads(contents[0]))  # type: ignore[union-attr]
        case _:
            for slot, item in zip(_slots_of(value), contents, strict=False):
                if getattr(value, slot, None) is not item:
                    object.__setattr__(value, slot, item)
