"""Choosing actions in rollouts. With few envs dispatch is most of the cost, so it is compiled."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_rl.envs.spaces.parts import Arrays
from lit_rl.optim.compilation.compiler import CHANGED, Compiler
from lit_rl.optim.compilation.cuda_graphs import CudaGraph
from lit_rl.optim.compilation.graph import compile_graph
from lit_rl.optim.compilation.recording import Recording
from lit_rl.optim.compilation.varying_sizes import fixed_shape, never_empty
from lit_rl.policy.policy import Policy
from lit_rl.utils.process_state import TorchStream
from lit_rl.utils.transfers import upload
from lit_rl.utils.trees import tree_leaves

_MAX_ENVS = 16  # with more envs, compiling pays off only for sets and graphs
Choose = Callable[..., Any]


class Actor:
    """Acts as `policy.choose` does on arrays, or as `policy.choose_tensors` does on tensors.

    One argument is a dict of arrays, and each other an array or None. The result is an array, or a
    tuple of arrays and Nones.
    """

    def __init__(self, policy: Policy, compiler: Compiler, num_envs: int, steps: int) -> None:
        self._policy, self._compiler, self._steps = policy, compiler, steps
        pays = policy.device.type == "cpu" and (num_envs <= _MAX_ENVS or bool(compiler.padded))
        self._should_compile = pays or compiler.uses_cuda_graphs
        self._compiled: _CompiledActor | None = None

    def for_batch(self, stream: TorchStream, *example: Any) -> Choose:
        """The function that chooses one batch's actions, given the arguments of its first call.

        Call this outside the envs' globals. Within them, the function draws from `stream`.
        """
        policy, compiler, method = self._policy, self._compiler, self._policy.step
        eager = policy.choose_tensors if _are_tensors(example) else policy.choose
        if self._should_compile:
            self._should_compile = False
            self._compiled = compiler.attempt(
                ["acting", [key for key, _ in _items_of(example)]],
                lambda: _CompiledActor(method, example, policy.device, compiler),
            )
        if self._compiled is None or compiler.fallback_reason:
            return stream.swapped_for(eager)
        if (choose := self._compiled.for_batch(method, eager, stream, self._steps)) is None:
            compiler.give_up(CHANGED)
        return choose or stream.swapped_for(eager)


class _CompiledActor:
    def __init__(
        self, method: Choose, example: Sequence[Any], device: torch.device, compiler: Compiler
    ) -> None:
        self._padded, self._recorded = compiler.padded, None
        self._to_tensor, self._from_tensor = _conversions(_are_tensors(example), device)
        items = _items_of(example)
        self._form, tensors = self._form_of(items), self._tensors_of(items)
        pairs = list(zip(items, tensors, strict=True))
        varying = {x: self._padded[key] for (key, _), x in pairs if key in self._padded}

        def arguments_of(tensors: list[Any]) -> list[Any]:
            found = {key: x for (key, _), x in zip(items, tensors, strict=True)}
            return [
                {key: found[key] for key in x} if isinstance(x, dict) else found.get(position)
                for position, x in enumerate(example)
            ]

        def trace(inputs: list[Tensor], tensors: list[Tensor]) -> list[Tensor]:
            result = self._recording.trace(method, arguments_of(tensors), inputs)
            self._is_present = [x is not None for x in result] if type(result) is tuple else None
            return [x for x in tree_leaves(result) if x is not None]

        with torch.no_grad():
            self._recording = Recording(method, arguments_of(tensors))
            self._graph: Any = compile_graph(trace, [self._recording.inputs, tensors], varying)
            self.digest = self._recording.confirm(method, self._form)
        self._buffers: Any = None  # the graph's own inputs, as tensors and as arguments of arrays
        if compiler.uses_cuda_graphs:
            self._recorded = CudaGraph(self._graph, [*self._recording.inputs, *tensors])
        elif getattr(self._graph, "tape", None) and not _are_tensors(example):
            own = [x.clone() for x in tensors]
            self._buffers = own, arguments_of([x.numpy() for x in own])

    @torch.no_grad()
    def for_batch(
        self, method: Choose, eager: Choose, stream: TorchStream, steps: int
    ) -> Choose | None:
        """A function that is valid until the normalisers change, or None if the graph is not."""
        if not self._recording.matches(method):
            return None
        inputs = [x.detach() for x in self._recording.inputs]
        graph = self._recorded.bind(*inputs) if self._recorded else partial(self._graph, *inputs)
        form, from_tensor, is_present = self._form, self._from_tensor, self._is_present

        def choose(*arguments: Any) -> Any:
            items = _items_of(arguments)
            if self._form_of(items) != form:  # such as a mask that comes only now and then
                return eager(*arguments)
            outputs = map(from_tensor, graph(*self._tensors_of(items)))
            if is_present is None:
                return next(outputs)
            return tuple([next(outputs) if x else None for x in is_present])

        general = stream.swapped_for(choose)
        if self._buffers is None or not self._graph.draws_ahead(steps):
            return general
        return self._on_buffers(inputs, steps, general, stream)

    def _on_buffers(
        self, inputs: list[Tensor], steps: int, general: Choose, stream: TorchStream
    ) -> Choose:
        """Bind the tape once. A call then only copies arrays in and out, and makes no tensor."""
        tensors, (seen, *others) = self._buffers
        series = partial(self._graph.series, [*inputs, *tensors], [])
        before_draws, play = torch.get_rng_state(), series(steps)
        action, *state = (x.numpy() for x in self._graph.tape.outputs)
        taken, has_left = 0, False

        def undo_unused_draws() -> None:
            torch.set_rng_state(before_draws)
            series(taken)

        def choose(observation: Arrays, *rest: Any) -> Any:
            nonlocal taken, has_left
            if has_left or len(observation) != len(seen):  # a mask has come or gone
                if not has_left:
                    has_left = True
                    stream.swapped_for(undo_unused_draws)()
                return general(observation, *rest)
            for key, buffer in seen.items():
                buffer[...] = observation[key]
            if state:
                others[0][...], others[1][...] = rest
            play(taken)
            taken += 1
            return action.copy(), state[0].copy() if state else None

        return choose

    def _form_of(self, items: list[tuple[Any, Any]]) -> list[tuple]:
        padded = self._padded
        return [(key, fixed_shape(x, key in padded), x.dtype) for key, x in items]

    def _tensors_of(self, items: list[tuple[Any, Any]]) -> list[Tensor]:
        padded, convert = self._padded, self._to_tensor
        return [never_empty(convert(x)) if key in padded else convert(x) for key, x in items]


def _items_of(arguments: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Each array, with its key or its position. Several times as fast as flattening a tree."""
    items: list[tuple[Any, Any]] = []
    for position, argument in enumerate(arguments):
        if isinstance(argument, dict):
            items += sorted(argument.items())
        elif argument is not None:
            items.append((position, argument))
    return items


def _are_tensors(arguments: Sequence[Any]) -> bool:
    return torch.is_tensor(_items_of(arguments)[0][1])


def _conversions(are_tensors: bool, device: torch.device) -> tuple[Callable, Callable]:
    """Return converters from the envs' data to a graph's input, and from its output back."""
    if are_tensors:
        return lambda x: upload(x, device).contiguous(), lambda x: x
    if device.type == "cpu":
        return _tensor, Tensor.numpy
    return lambda x: upload(_tensor(x), device), lambda x: x.cpu().numpy()


def _tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array))
