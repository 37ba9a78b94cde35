"""Choosing actions in training. With few envs dispatch is most of the cost, so it is compiled."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from lit_rl.compilation.compiler import CHANGED, Compiler
from lit_rl.compilation.graph import Traced, compile_graph
from lit_rl.networks.normalizer import Normalizer
from lit_rl.policy.policy import Policy
from lit_rl.spaces.parts import Arrays

_MAX_ENVS = 16  # with more, the saving does not repay the compilation
_STATISTICS = ("mean", "std")


class Actor:
    def __init__(self, policy: Policy, compiler: Compiler, num_envs: int) -> None:
        self._policy, self._compiler = policy, compiler
        self._should_compile = policy.device.type == "cpu" and num_envs <= _MAX_ENVS
        self._compiled: _CompiledActor | None = None

    def for_batch(self, observations: Arrays) -> Callable[[Arrays], np.ndarray]:
        """The function that chooses one batch's actions, given its first observations."""
        policy, compiler = self._policy, self._compiler
        if self._should_compile:
            self._should_compile = False
            self._compiled = compiler.attempt(lambda: _CompiledActor(policy, observations))
        if self._compiled is None or compiler.obstacle:
            return policy.choose
        if not self._compiled.is_current():
            compiler.give_up(CHANGED)
            return policy.choose
        return self._compiled.for_batch()


class _CompiledActor:
    """Samples as `Policy.choose` does, for batches shaped like the example."""

    def __init__(self, policy: Policy, example: Arrays) -> None:
        self._eager, self._form = policy.choose, _form_of(example)
        self._sample = Traced(policy, policy.sample, *_STATISTICS, "moments")
        self._weights = list(self._sample.tensors.values())
        self._layouts = [(x.shape, x.stride(), x.dtype) for x in self._weights]
        self._hold_weights()
        # Weights change in place, whereas a normaliser replaces its tensors.
        self._statistics = []
        for name, module in self._sample.named_modules():
            for statistic in _STATISTICS if isinstance(module, Normalizer) else ():
                self._statistics.append((module, statistic))
                self._sample.tensors[f"{name}.{statistic}"] = getattr(module, statistic)
        observations = [_tensor(array) for array in example.values()]
        self._graph = compile_graph(self._trace, [self._tensors(), observations])
        self._sample.guard.arm()

    def is_current(self) -> bool:
        if list(map(Tensor.data_ptr, self._weights)) != self._addresses:
            self._hold_weights()
            if [(x.shape, x.stride(), x.dtype) for x in self._weights] != self._layouts:
                return False
        return self._sample.guard.holds()

    def for_batch(self) -> Callable[[Arrays], np.ndarray]:
        """A function to act with, until the normalisers next change."""
        graph, form, tensors = self._graph, self._form, self._tensors()

        def choose(observations: Arrays) -> np.ndarray:
            if _form_of(observations) != form:  # such as a mask that comes only now and then
                return self._eager(observations)
            return graph(*tensors, *[_tensor(observations[k]) for k in form])[0].numpy()

        return choose

    def _hold_weights(self) -> None:
        self._held = [weight.detach() for weight in self._weights]
        self._addresses = list(map(Tensor.data_ptr, self._weights))

    def _tensors(self) -> list[Tensor]:
        return self._held + [getattr(module, name) for module, name in self._statistics]

    def _trace(self, tensors: list[Tensor], observations: list[Tensor]) -> list[Tensor]:
        return [self._sample.call(tensors, dict(zip(self._form, observations, strict=True)))]


def _tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array))


def _form_of(arrays: Arrays) -> dict[str, tuple]:
    return {key: (array.shape, array.dtype) for key, array in arrays.items()}
