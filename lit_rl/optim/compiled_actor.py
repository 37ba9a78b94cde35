"""Choosing actions in rollouts. With few envs dispatch is most of the cost, so it is compiled."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_rl.networks.normalizer import Normalizer
from lit_rl.optim.compilation.compiler import CHANGED, Compiler
from lit_rl.optim.compilation.cuda_graphs import CudaGraph
from lit_rl.optim.compilation.graph import Traced, compile_graph
from lit_rl.optim.compilation.varying_sizes import fixed_shape, never_empty
from lit_rl.policy.policy import Policy
from lit_rl.utils.transfers import upload

_MAX_ENVS = 16  # with more envs, compiling pays off only for sets and graphs
_STATISTICS = ("mean", "std")
Choose = Callable[[Any], Any]
Observations = dict[str, Any]  # of arrays, or of tensors


class Actor:
    def __init__(self, policy: Policy, compiler: Compiler, num_envs: int) -> None:
        self._policy, self._compiler = policy, compiler
        pays = policy.device.type == "cpu" and (num_envs <= _MAX_ENVS or bool(compiler.padded))
        self._should_compile = pays or compiler.uses_cuda_graphs
        self._compiled: _CompiledActor | None = None

    def for_batch(self, observations: Observations) -> Choose:
        """The function that chooses one batch's actions, given its first observations."""
        policy, compiler = self._policy, self._compiler
        eager = policy.choose_tensors if _are_tensors(observations) else policy.choose
        if self._should_compile:
            self._should_compile = False
            parts = policy, observations, eager, compiler
            self._compiled = compiler.attempt(lambda: _CompiledActor(*parts))
        if self._compiled is None or compiler.obstacle:
            return eager
        if not self._compiled.is_current(was_checked=self in compiler.checked):
            compiler.give_up(CHANGED)
            return eager
        if compiler.are_modules_unchanged:
            compiler.checked[self] = True
        return self._compiled.for_batch()


class _CompiledActor:
    """Samples as `eager` does, for batches shaped like the example."""

    def __init__(
        self, policy: Policy, example: Observations, eager: Choose, compiler: Compiler
    ) -> None:
        self._eager, self._records, self._padded = eager, compiler.uses_cuda_graphs, compiler.padded
        self._form = self._form_of(example)
        self._to_tensor, self._from_tensor = _conversions(example, policy.device)
        self._sample = Traced(
            policy, policy.sample, *_STATISTICS, "moments", forced=compiler.forced
        )
        self._weights = list(self._sample.tensors.values())
        self._layouts = [(x.shape, x.stride(), x.dtype) for x in self._weights]
        # Weights change in place, whereas a normaliser replaces its tensors.
        self._owners = []
        for name, module in self._sample.named_modules():
            for statistic in _STATISTICS if isinstance(module, Normalizer) else ():
                if module.device == policy.device:
                    self._owners.append((module, statistic))
                    self._sample.tensors[f"{name}.{statistic}"] = getattr(module, statistic)
        self._example = self._tensors_of(example)
        tensors = [weight.detach() for weight in self._weights] + self._statistics()
        named = zip(example, self._example, strict=True)
        varying = {x: self._padded[key] for key, x in named if key in self._padded}
        self._graph = compile_graph(self._trace, [tensors, self._example], varying)
        self._hold_weights()
        self._sample.guard.arm()

    def is_current(self, was_checked: bool) -> bool:
        if was_checked:
            return self._sample.guard.users_values_hold()
        if list(map(Tensor.data_ptr, self._weights)) != self._addresses:
            if [(x.shape, x.stride(), x.dtype) for x in self._weights] != self._layouts:
                return False
            self._hold_weights()
        return self._sample.guard.holds()

    def for_batch(self) -> Choose:
        """Return a function that chooses actions. It is valid until the normalisers change."""
        form, from_tensor = self._form, self._from_tensor
        if self._recorded is None:
            graph: Any = partial(self._graph, *self._held, *self._statistics())
        else:
            graph = self._recorded
            graph.load(self._example + self._statistics())

        def choose(observations: Observations) -> Any:
            if self._form_of(observations) != form:  # such as a mask that comes only now and then
                return self._eager(observations)
            return from_tensor(graph(*self._tensors_of(observations))[0])

        return choose

    def _hold_weights(self) -> None:
        self._held = [weight.detach() for weight in self._weights]
        self._addresses, count = list(map(Tensor.data_ptr, self._weights)), len(self._example)
        self._recorded: CudaGraph | None = None
        if self._records:
            self._recorded = CudaGraph(
                lambda *inputs: self._graph(*self._held, *inputs[count:], *inputs[:count]),
                self._example + self._statistics(),
            )

    def _tensors_of(self, observations: Observations) -> list[Tensor]:
        tensors = [self._to_tensor(observations[key]) for key in self._form]
        if not self._padded:
            return tensors
        named = zip(self._form, tensors, strict=True)
        return [never_empty(x) if key in self._padded else x for key, x in named]

    def _form_of(self, observations: Observations) -> dict[str, tuple]:
        padded = self._padded
        return {key: (fixed_shape(x, key in padded), x.dtype) for key, x in observations.items()}

    def _statistics(self) -> list[Tensor]:
        return [getattr(module, name) for module, name in self._owners]

    def _trace(self, tensors: list[Tensor], observations: list[Tensor]) -> list[Tensor]:
        return [self._sample.call(tensors, dict(zip(self._form, observations, strict=True)))]


def _conversions(example: Observations, device: torch.device) -> tuple[Callable, Callable]:
    """Return converters from the envs' data to a graph's input, and from its output back."""
    if _are_tensors(example):
        return lambda x: upload(x, device).contiguous(), lambda x: x
    if device.type == "cpu":
        return _tensor, Tensor.numpy
    return lambda x: upload(_tensor(x), device), lambda x: x.cpu().numpy()


def _are_tensors(observations: Observations) -> bool:
    return torch.is_tensor(next(iter(observations.values())))


def _tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array))
