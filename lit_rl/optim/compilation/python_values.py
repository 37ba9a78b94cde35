"""The Python values that a user's code can read, and that a graph of it would hold as constants.

They are found before the code runs, by following the names in its bytecode through globals,
closures, attributes and containers. This finds more than the code reads, which only costs speed.
"""

import argparse
import dis
import sys
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from enum import Enum
from functools import partial
from itertools import pairwise
from numbers import Number
from pathlib import PurePath
from types import CodeType, EllipsisType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor

from lit_rl.optim.compilation.side_effects import Untraceable

# Their functions depend only on their arguments, and on the attributes of modules.
_LIBRARIES = {"lit_rl", "torch", "lightning", "tensordict", "torchrl", "torch_geometric", "numpy"}
_PURE = {"math", "operator", "_operator", "functools", "_functools", "itertools", "typing"}
_PURE |= {"abc", "types", "collections", "contextlib", "builtins"}
_IMPURE_BUILTINS = {"print", "open", "input", "eval", "exec", "globals", "vars", "breakpoint"}
_IMPURE_BUILTINS |= {"getattr", "hasattr", "setattr", "delattr", "__import__"}
_CONSTANTS = (Number, str, bytes, range, slice, Enum, PurePath, np.generic, np.dtype, np.ufunc)
_OTHER_CONSTANTS = (torch.dtype, torch.device, torch.memory_format, EllipsisType, FakeTensor)
_TUPLE_FIELD = type(vars(dis.Positions)["lineno"])  # of any named tuple
_UNWATCHED_NAMES = {"__dict__", "attrgetter", "methodcaller", "load", "loadtxt"}
_UNWATCHED_NAMES |= {"manual_seed", "Generator"}
_CONTAINERS = (dict, list, set, deque)
_ASSIGNMENTS = {"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR"}
_METHODS = (FunctionType, property, staticmethod, classmethod)
_IRRELEVANT = {"__repr__", "__setattr__", "__delattr__", "__dict__", "__weakref__", "__replace__"}
_MAX_OBJECTS = 2000
# The largest array whose contents are compared before each round of updates.
_MAX_BYTES = 2**16


def is_users(value: Any) -> bool:
    """Whether this function, class or module is from outside the libraries and Python's own."""
    return is_users_module(_package_of(value))


def is_users_module(name: str) -> bool:
    package = name.partition(".")[0]
    return package not in _LIBRARIES and package not in sys.stdlib_module_names


class PythonValues:
    """Tracks the Python values that traced code can read.

    With `strict`, code that reads or writes untrackable state is refused before it runs.
    """

    def __init__(self, strict: bool) -> None:
        self._strict = strict
        self._names: set[str] = set()  # of attributes
        self._named_by_user: set[str] = set()
        self._reached: dict[int, tuple[Any, str]] = {}  # each with the name that led to it
        self._followed: set[tuple[int, str]] = set()
        self._searched_sizes = 0, 0  # of `_reached` and `_names`
        self.getters: list[Callable[[], Any]] = []
        self._firsts: list[tuple[Any, str]] = []  # what each getter first gave, and its name
        self.containers: list[Any] = []
        self.arrays: list[Any] = []  # and tensors
        self._originals: list[tuple[Any, Any]] = []
        self._is_searching = False

    def follow_read(self, module: nn.Module, name: str, is_traced: bool) -> None:
        """Track a read of a module's attribute. Unless `is_traced`, its weights are constants."""
        if self._is_searching:  # the search itself made this read
            return
        attributes = object.__getattribute__(module, "__dict__")
        if is_users(type(module)):
            self._names.add(name)
            self.follow(module, name)
        if name == "__dict__" and not is_traced:
            for key, tensor in (attributes["_parameters"] | attributes["_buffers"]).items():
                self.follow(tensor, key)
        elif name in self._named_by_user or callable(attributes.get(name)):
            self.follow(attributes.get(name), name)

    def follow(self, value: Any, name: str) -> None:
        """Watch this value, and everything reachable from it."""
        self._is_searching = True
        try:
            self._reach(value, name)
            while (sizes := (len(self._reached), len(self._names))) != self._searched_sizes:
                self._searched_sizes = sizes
                for holder, _ in list(self._reached.values()):
                    self._follow_attributes(holder)
        finally:
            self._is_searching = False

    def undo_changes(self) -> None:
        """Undo the trace's writes: a graph would not repeat them, and fake tensors would remain."""
        changed = [(x, old) for x, old in self._originals if _contents(x) != _contents(old)]
        for value, old in changed:
            if isinstance(value, np.ndarray):
                value[...] = old
            else:
                value.clear()
                (value.update if isinstance(value, dict | set) else value.extend)(old)
        if changed:
            self._refuse(f"changes {self._reached[id(changed[0][0])][1]}")
        for getter, (first, name) in zip(self.getters, self._firsts, strict=True):
            if getter() is not first:
                self._refuse(f"changes {name}")

    def _refuse(self, what: str) -> None:
        if self._strict:
            raise Untraceable(f"your code {what}, which a graph would not repeat")

    def _reach(self, value: Any, name: str) -> None:
        is_constant = isinstance(value, (*_CONSTANTS, *_OTHER_CONSTANTS, _TUPLE_FIELD))
        if value is None or is_constant or id(value) in self._reached:
            return
        size = len(value) if isinstance(value, _CONTAINERS) else 0
        if len(self._reached) + size >= _MAX_OBJECTS:
            self._refuse(f"reads over {_MAX_OBJECTS:,} Python objects")
            return
        self._reached[id(value)] = value, name
        if isinstance(value, FunctionType) and is_users(value):
            self._read_function(value)
        elif isinstance(value, np.ndarray | Tensor):
            self._watch_array(value, name)
        elif isinstance(value, _CONTAINERS):
            self.containers.append(value)
            self._originals += [(value, value.copy())] * self._strict
        elif not _is_transparent(value):
            self._refuse(f"uses {name}")
        for part in _parts_of(value):
            self._reach(part, name)

    def _watch_array(self, array: Any, name: str) -> None:
        if isinstance(array, Tensor):
            self.arrays.append(array)
        elif array.nbytes > _MAX_BYTES or array.dtype.hasobject:
            self._refuse(f"reads the array {name}")
        else:
            self.arrays.append(array)
            self._originals += [(array, array.copy())] * self._strict

    def _watch(self, getter: Callable[[], Any], name: str) -> None:
        self.getters.append(getter)
        self._firsts.append((getter(), name))
        self._reach(getter(), name)

    def _read_function(self, function: FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        if inner := getattr(function, "__wrapped__", None):
            self._reach(inner, code.co_name)
        self._reach(dict(getattr(function, "registry", {})), code.co_name)  # of singledispatch
        if scope.get("__name__", "").partition(".")[0] in _LIBRARIES | _PURE:
            return  # a decorator's wrapper, such as that of torch.no_grad
        place = f" in {code.co_qualname}"
        for step, following in pairwise(_instructions(code)):
            name = step.argval
            is_bare_except = (step.opname, following.opname) == ("PUSH_EXC_INFO", "POP_TOP")
            if is_bare_except or step.opname == "CHECK_EXC_MATCH":
                self._refuse(f"catches errors{place}")
            is_nonlocal = step.opname == "STORE_DEREF" and name in code.co_freevars
            if is_nonlocal or (step.opname in _ASSIGNMENTS and code.co_name != "__init__"):
                self._refuse(f"sets {name}{place}")
            elif step.opname == "LOAD_GLOBAL":
                if name in _IMPURE_BUILTINS and name not in scope:
                    self._refuse(f"calls {name}{place}")
                self._watch(partial(scope.get, name), name)
            elif step.opname == "IMPORT_NAME":
                if name not in sys.modules:
                    self._refuse(f"imports {name}{place}")
                self._names.update(name.split("."))
                self._reach(sys.modules.get(name.partition(".")[0]), name)
            elif step.opcode in dis.hasname:
                if name in _UNWATCHED_NAMES:
                    self._refuse(f"uses {name}{place}")
                self._names.add(name)
                self._named_by_user.add(name)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._watch(partial(_content_of, cell), name)
        self._reach(function.__defaults__, code.co_name)
        self._reach(function.__kwdefaults__, code.co_name)

    def _follow_attributes(self, holder: Any) -> None:
        for owner, name in _attributes_of(holder, self._names):
            if (id(owner), name) not in self._followed:
                self._followed.add((id(owner), name))
                self._watch(partial(vars(owner).get, name), name)


def contents_of_array(array: Any) -> Any:
    """Return a value that changes when the array's contents do.

    Bytes are used where possible, because a write through `.data` does not bump a tensor's version.
    """
    if isinstance(array, np.ndarray):
        return array.tobytes()
    if array.is_cpu and array.layout == torch.strided and array.nbytes <= _MAX_BYTES:
        return (
            array.detach()
            .clone(memory_format=torch.contiguous_format)
            .flatten()
            .view(torch.uint8)
            .numpy()
            .tobytes()
        )
    return None if array.is_inference() else array._version


def _module_of(value: Any) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    # A method that is written in C has only its class to say where it is from.
    owners = value, getattr(value, "__objclass__", None), getattr(value, "__self__", None)
    return next(filter(None, (getattr(x, "__module__", None) for x in owners)), "")


def _package_of(value: Any) -> str:
    return _module_of(value).partition(".")[0]


def _is_transparent(value: Any) -> bool:
    """Whether all of the value's state is in the parts and attributes that we follow."""
    if _module_of(value).startswith("numpy.random"):
        return False
    if isinstance(value, ModuleType):
        return _package_of(value) in _PURE or value.__name__ not in sys.stdlib_module_names
    wrappers = MethodType, partial, property, staticmethod, classmethod
    if isinstance(value, (*wrappers, tuple, frozenset, SimpleNamespace, argparse.Namespace)):
        return True
    if isinstance(value, nn.Module) or is_dataclass(value):
        return hasattr(value, "__dict__")
    if hasattr(value, "__qualname__") or isinstance(value, type):  # a function or a class
        is_bound = not isinstance(getattr(value, "__self__", None), ModuleType | type | None)
        known = _package_of(value) in _LIBRARIES | _PURE
        return (known or (isinstance(value, type) and is_users(value))) and not is_bound
    if _package_of(type(value)) == "typing":
        return True
    kinds = type(value).__mro__[:-1]
    has_slots = any(vars(kind).get("__slots__") for kind in kinds)
    is_plain = all(is_users(x) or _package_of(x) in ("lit_rl", "abc", "typing") for x in kinds)
    return is_plain and not has_slots and hasattr(value, "__dict__")


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, (*_CONTAINERS, tuple, frozenset)):
        return [*(value.values() if isinstance(value, dict) else value)]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property):
        return [value.fget]
    return [value.__func__] if isinstance(value, staticmethod | classmethod) else []


def _attributes_of(holder: Any, names: set[str]) -> Iterator[tuple[Any, str]]:
    """Each attribute that code with these names may read, and the object or class that has it."""
    if isinstance(holder, ModuleType):
        wanted = names if is_users(holder) else names & {"random"} if holder is np else set()
        yield from ((holder, name) for name in wanted & vars(holder).keys())
        return
    is_class = isinstance(holder, type)
    kind = holder if is_class else type(holder)
    is_module = issubclass(kind, nn.Module)  # `Guard` tracks reads of instance attributes
    if issubclass(kind, np.ndarray | Tensor):
        return
    inherited = {name for name in names if any(name in vars(x) for x in kind.__mro__)}
    if not (is_class or is_module) and hasattr(holder, "__dict__"):
        own = vars(holder).keys()
        read = own if is_dataclass(holder) else own & names
        yield from ((holder, name) for name in {*read, *inherited})
    # A library may call any method of an object that the code makes, such as a distribution.
    calls_all = is_class and not is_module
    for owner in filter(is_users, kind.__mro__):
        methods = {name for name, x in vars(owner).items() if isinstance(x, _METHODS)}
        operators = {name for name in methods if name.startswith("__")}
        wanted = inherited | methods if calls_all else (inherited | operators) - {"__init__"}
        yield from ((owner, name) for name in wanted - _IRRELEVANT)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _content_of(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # its variable has not been set yet
        return None


def _contents(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, dict):
        return [*map(id, value), *map(id, value.values())]
    return set(map(id, value)) if isinstance(value, set) else [*map(id, value)]
