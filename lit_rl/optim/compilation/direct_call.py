"""Calling a compiled graph without torch's wrappers, which take as long as a small graph does."""

from collections.abc import Callable
from operator import is_
from typing import Any
from unittest.mock import patch

from torch import Tensor
from torch.autograd.graph import increment_version


class DirectCall:
    """Bypasses the wrappers if, on the first call, they only passed the tensors through."""

    def __init__(self, wrapped: Callable[..., list[Tensor]]) -> None:
        self._wrapped, self._is_first = wrapped, True
        self.inner: Callable[[list[Tensor]], list[Tensor]] | None = None
        self._constants: list[Tensor] = []
        self._written: list[int] = []

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        if self.inner is None:
            return self._first_call(inputs) if self._is_first else self._wrapped(*inputs)
        if self._written:  # so that autograd still detects in-place changes to a weight
            increment_version([inputs[index] for index in self._written])
        return self.inner([*self._constants, *inputs])

    def _first_call(self, inputs: tuple[Tensor, ...]) -> list[Tensor]:
        from torch._inductor.output_code import CompiledFxGraph

        calls, usual_call, self._is_first = [], CompiledFxGraph.__call__, False

        def watched_call(graph: Any, given: list[Tensor]) -> Any:
            calls.append((graph, [*given], results := usual_call(graph, given)))
            return results

        versions = list(map(_version_of, inputs))
        with patch.object(CompiledFxGraph, "__call__", watched_call):
            outputs = self._wrapped(*inputs)
        if len(calls) == 1:
            ((graph, given, results),) = calls
            if _are_same(given[-len(inputs) :], inputs) and _are_same(results, outputs):
                self.inner, self._constants = graph.current_callable, given[: -len(inputs)]
                self._written = [i for i, x in enumerate(inputs) if _version_of(x) != versions[i]]
        return outputs


def _version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _are_same(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))
