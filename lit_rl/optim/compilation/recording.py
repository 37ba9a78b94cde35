"""Checking that a function still does what its graph does.

A graph holds the calls to torch that the function made when it was traced. To check it, the
function's Python runs again, and each call is compared with the recorded one: the operator, its
numbers and flags, and where each of its tensors came from. The call is then answered with the
recorded result. So the check is exact, computes nothing, and draws no random number.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from hashlib import sha256
from numbers import Number
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.distributions import Distribution
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode

from lit_rl.optim.compilation.side_effects import SideEffects, Untraceable, are_same, undo_since
from lit_rl.utils.random_state import globals_kept
from lit_rl.utils.trees import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

_CONSTANTS = {NoneType, EllipsisType, bool, int, float, str, range}
_CONSTANTS |= {torch.dtype, torch.device, torch.layout, torch.memory_format}
_SET_GRAD_MODE = torch._C._set_grad_enabled
# These would act on a stand-in instead of the model's own tensor.
_REFUSED = {Tensor.backward, torch.autograd.backward, Tensor.data.__set__, Tensor.grad.__set__}  # type: ignore[attr-defined,union-attr]
# A graph would unroll these, over sequences of any length.
_REFUSED |= {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}


class Recording:
    """The calls to torch that `function(*arguments)` makes. The arguments are trees of tensors.

    Making one rehearses the function on copies, and refuses it if it has side effects.

    Args:
        weights: The tensors that a graph trains or updates, and that must stay the same objects.

    Attributes:
        inputs: The weights, and then every other tensor that the function reads from anywhere.
    """

    def __init__(
        self, function: Callable[..., Any], arguments: Sequence[Any], weights: Sequence[Tensor] = ()
    ) -> None:
        self._weights, self._device = weights, tree_leaves(arguments)[0].device
        self._function = function
        self._known: list[Any] = []  # the variables at the latest replay
        self._effects = SideEffects()
        rehearsals: list[_Recorder] = []

        def rehearse() -> None:
            copies = tree_map_only(Tensor, Tensor.clone, arguments)
            recorder = _Recorder(self._device, weights, _copy_of).run(function, copies)
            self.inputs: list[Tensor] = recorder.inputs
            rehearsals.append(recorder)

        with globals_kept(self._device), self._effects.undone_on_error():
            self._effects.rehearse(rehearse, function)
            first, second = rehearsals
            if first.written() and first.descriptions() != second.descriptions():
                raise Untraceable("your code sets a tensor only the first time that it runs")
            if first.has_a_view_in(second.inputs):
                raise Untraceable("your code keeps a view of a tensor from one call to the next")

    def trace(
        self, function: Callable[..., Any], arguments: Sequence[Any], inputs: Sequence[Tensor]
    ) -> Any:
        """Call the function on a tracer's fake tensors, with these in place of `self.inputs`."""

        def stand_in(tensor: Tensor, index: int) -> Tensor:
            if index >= len(inputs) or form_of(tensor) != form_of(self.inputs[index]):
                raise Untraceable("your code makes a tensor in a way that can't be recorded")
            return inputs[index]

        with self._effects.undone_on_error():
            self._traced = _Recorder(self._device, self._weights, stand_in).run(function, arguments)
            # One from `torch.from_numpy`, say. A graph's calls would all write to the same one.
            if not all(type(x) in (Tensor, nn.Parameter) for x in self._traced.written()):
                raise Untraceable("your code writes to a tensor whose making can't be recorded")
        return self._traced.result

    def matches(self, function: Callable[..., Any], always_replay: bool = True) -> bool:
        """Whether the function still makes the traced calls. This also renews `inputs`.

        Unless `always_replay`, that is assumed while the variables that it names are unchanged.
        """
        variables = self._effects.variables()
        if not always_replay and function == self._function and are_same(variables, self._known):
            return True
        self._function, self._known = function, variables
        replay, snapshot = _Replay(self._device, self._traced), self._effects.snapshot()
        try:
            replay.run(function)
        except (Exception, Untraceable):  # if it is a real error, the eager path will raise it
            replay.has_matched = False
        self.inputs = replay.inputs
        # Side effects may begin later, behind a flag or in a hook that was not rehearsed.
        is_pure = are_same(variables, self._effects.variables())
        if not is_pure:
            undo_since(snapshot)  # the eager path will have them again, with real tensors
        return replay.has_matched and is_pure and self._effects.count_hooks() == self._hooks

    def confirm(self, function: Callable[..., Any], form: Any) -> str:
        """Check a new trace. Return a digest of it and of the arguments' form, for a checkpoint."""
        self._effects.forget_copies()
        self._hooks = self._effects.count_hooks()
        if not self.matches(function):
            raise Untraceable("your code does something else each time, or can't be recorded")
        return digest_of([self._traced.descriptions(), form, self._hooks])


def digest_of(value: Any) -> str:
    return sha256(re.sub(r" at 0x\w+", "", repr(value)).encode()).hexdigest()[:16]


def form_of(tensor: Tensor) -> tuple:
    """All that a graph assumes about one of its inputs."""
    return tensor.shape, tensor.is_contiguous() or tensor.stride(), tensor.dtype, tensor.device


class _Call(NamedTuple):
    description: list[Any]
    result: Any
    returned_input: int | None  # if the result is one of the inputs, as after `x.add_(1)`


class _Symbol:
    """A size that varies. Tracing may later find that it equals another, and rename it."""

    def __init__(self, size: Any) -> None:
        self.node = size.node

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Symbol) and self.node.expr == other.node.expr

    def __repr__(self) -> str:
        return str(self.node.expr)


class _Describer(TorchFunctionMode):
    """Turns calls into values that can be compared. A tensor is named by where it came from."""

    def __init__(self, device: torch.device, names: dict[int, str], inputs: list[Tensor]) -> None:
        self._kind, self.names, self.inputs = device.type, names, inputs

    def describe_call(self, func: Any, args: Any, kwargs: Any) -> list[Any]:
        names, kind = self.names, self._kind
        return [
            func,
            torch.is_grad_enabled(),
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
            [names.get(id(x)) or self.describe(x) for x in args],
            self.describe(kwargs) if kwargs else None,
        ]

    def describe(self, value: Any) -> Any:
        if type(value) in _CONSTANTS:
            return repr(value)  # which tells 1 from 1.0, and finds NaN equal to itself
        if isinstance(value, Tensor):
            return self.names.get(id(value)) or self.add_input(value)
        if isinstance(value, tuple | list):
            return [type(value), *map(self.describe, value)]
        if isinstance(value, dict):
            return [*value, *map(self.describe, value.values())]
        if isinstance(value, slice):
            return [slice, *map(self.describe, (value.start, value.stop, value.step))]
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return _Symbol(value)
        if isinstance(value, np.ndarray | np.generic):
            return value.dtype, value.shape, value.tobytes()
        if isinstance(value, Number | Enum | type):
            return repr(value)
        raise Untraceable(
            f"your code gives torch a {type(value).__name__}, which a graph can't use"
        )

    def add_input(self, tensor: Tensor) -> Any:
        self.names[id(tensor)] = f"input {len(self.inputs)}"
        self.inputs.append(tensor)
        return form_of(tensor), tensor.requires_grad and tensor.grad_fn is not None


class _Recorder(_Describer):
    """Runs a function with a stand-in for each tensor that it reads, and keeps its calls."""

    def __init__(
        self,
        device: torch.device,
        weights: Sequence[Tensor],
        stand_in: Callable[[Tensor, int], Tensor],
    ) -> None:
        super().__init__(device, {}, [])
        self.weights, self._make_stand_in, self._tracer = weights, stand_in, get_proxy_mode()
        self.calls: list[_Call] = []
        self._stand_ins: dict[int, tuple[Tensor, int]] = {}  # by an input's id, with its version
        self._input_of: dict[int, int] = {}  # by a stand-in's id
        for weight in weights:
            self.add_input(weight)

    def run(self, function: Callable[..., Any], arguments: Sequence[Any]) -> "_Recorder":
        self.arguments = tree_flatten(arguments)
        for index, leaf in enumerate(self.arguments[0]):
            if leaf is not None:
                self.names[id(leaf)] = f"argument {index}"
        with _without_validation(), self:
            result = function(*arguments)
        self.calls.append(_Call([None, self.describe(result)], None, None))
        self.result = tree_map_only(Tensor, self._stand_in, result)
        if self.weights and any(x.requires_grad for x in self.inputs[len(self.weights) :]):
            raise Untraceable("your code reads a weight that is not a parameter of the model")
        return self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if get_proxy_mode() is not self._tracer:  # a call of the tracer's own
            return func(*args, **kwargs or {})
        if func in _REFUSED:
            raise Untraceable(f"your code calls {torch.overrides.resolve_name(func) or func}")
        description = self.describe_call(func, args, kwargs)
        args, kwargs = tree_map_only(Tensor, self._stand_in, (args, kwargs or {}))
        result = func(*args, **kwargs)
        for index, leaf in enumerate(tree_leaves(result)):
            if isinstance(leaf, Tensor):
                self.names.setdefault(id(leaf), f"result {len(self.calls)}.{index}")
        self.describe(result)  # refuses what could be used behind our back, such as a `grad_fn`
        self.calls.append(_Call(description, result, returned := self._input_of.get(id(result))))
        return result if returned is None else self.inputs[returned]

    def add_input(self, tensor: Tensor) -> Any:
        if torch.func.debug_unwrap(tensor) is not tensor:
            raise Untraceable("your code uses torch.func or vmap")
        stand_in = self._make_stand_in(tensor, index := len(self.inputs))
        self._stand_ins[id(tensor)] = stand_in, stand_in._version
        self._input_of[id(stand_in)], self.names[id(stand_in)] = index, f"input {index}"
        return super().add_input(tensor)

    def descriptions(self) -> list[Any]:
        return [call.description for call in self.calls]

    def written(self) -> list[Tensor]:
        pairs = zip(self.inputs, self._stand_ins.values(), strict=True)
        return [x for x, (stand_in, version) in pairs if stand_in._version != version]

    def has_a_view_in(self, tensors: Sequence[Tensor]) -> bool:
        """Whether any of these shares memory with a stand-in, and so would miss later updates."""
        own = {_storage_of(stand_in) for stand_in, _ in self._stand_ins.values()}
        return any(_storage_of(x) in own for x in tensors)

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor.grad_fn, BackwardCFunction):
            raise Untraceable("your code has a backward pass in Python, which can't be checked")
        return self._stand_ins.get(id(tensor), [tensor])[0]


class _Replay(_Describer):
    """Runs a function on a recorder's results, and notes whether it makes the same calls."""

    def __init__(self, device: torch.device, recorded: _Recorder) -> None:
        names, count = recorded.names.copy(), len(recorded.weights)
        for tensor in recorded.inputs[count:]:  # another tensor may have taken its place
            del names[id(tensor)]
        super().__init__(device, names, recorded.inputs[:count])
        self._arguments, self._calls = recorded.arguments, iter(recorded.calls)
        self.has_matched = True

    def run(self, function: Callable[..., Any]) -> None:
        arguments = tree_unflatten(*self._arguments)
        with _without_validation(), self:
            result = function(*arguments)
        self.has_matched &= [None, self.describe(result)] == next(self._calls).description

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        expected, result, returned_input = next(self._calls, _NO_CALL)
        is_same = self.describe_call(func, args, kwargs) == expected
        if not is_same:
            self.has_matched = False
        if func is _SET_GRAD_MODE:
            return func(*args)
        # After a changed number the function goes on to its end, so it leaves nothing half done.
        if not (is_same or func == expected[0]):
            raise Untraceable
        return result if returned_input is None else self.inputs[returned_input]

    def add_input(self, tensor: Tensor) -> Any:
        # A fake tensor here was computed by something that we can't see, such as TorchScript.
        self.has_matched &= type(tensor) in (Tensor, nn.Parameter)
        return super().add_input(tensor)


_NO_CALL = _Call([None], None, None)


def _storage_of(tensor: Tensor) -> Any:
    return tensor.untyped_storage() if tensor.layout == torch.strided else id(tensor)


def _copy_of(tensor: Tensor, index: int) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


@contextmanager
def _without_validation() -> Iterator[None]:
    """Turn off argument validation in torch's distributions: fake tensors have no values."""
    before, Distribution._validate_args = Distribution._validate_args, False
    try:
        yield
    finally:
        Distribution._validate_args = before
