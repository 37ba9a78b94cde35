"""Choosing actions in training. With few envs dispatch is most of the cost, so it is compiled."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from lit_rl.algorithms.compiler import Compiler
from lit_rl.compilation.graph import Method, compile_graph
from lit_rl.networks.normalizer import Normalizer
from lit_rl.networks.readers import Tensors
from lit_rl.policy.policy import Policy
from lit_rl.spaces.parts import Arrays

_MAX_ENVS = 16  # with more, the saving does not repay the compilation


class Actor:
    def __init__(self, policy: Policy, compiler: Compiler, num_envs: int) -> None:
        self._policy, self._compiler = policy, compiler
        self._worth_compiling = policy.device.type == "cpu" and num_envs <= _MAX_ENVS
        self._compiled: _CompiledActor | None = None

    def for_batch(self, observations: Arrays) -> Callable[[Arrays], np.ndarray]:
        policy, compiler = self._policy, self._compiler
        if self._compiled is None and self._worth_compiling:
            self._compiled = compiler.attempt(lambda: _CompiledActor(policy, observations))
        if self._compiled is None or compiler.obstacle:
            return policy.choose
        return self._compiled.for_batch()


class _CompiledActor:
    """Samples as `Policy.choose` does, for batches shaped like the example."""

    def __init__(self, policy: Policy, example: Arrays) -> None:
        self._method, self._form = Method(policy, "sample"), _form_of(example)
        self._eager = policy.choose
        self._weights = {name: x.detach() for name, x in self._method.named_parameters()}
        self._weights |= dict(self._method.named_buffers())
        modules = self._method.named_modules()
        self._normalizers = {name: x for name, x in modules if isinstance(x, Normalizer)}
        observations = [_tensor(array) for array in example.values()]
        self._graph = compile_graph(self._trace, [self._tensors(), observations])

    def for_batch(self) -> Callable[[Arrays], np.ndarray]:
        """A function to act with, until the normalisers next change."""
        graph, form, tensors = self._graph, self._form, list(self._tensors().values())

        def choose(observations: Arrays) -> np.ndarray:
            if _form_of(observations) != form:  # such as a mask that comes only now and then
                return self._eager(observations)
            return graph(*tensors, *[_tensor(observations[k]) for k in form])[0].numpy()

        return choose

    def _tensors(self) -> Tensors:
        """Weights change in place, whereas a normaliser replaces its tensors."""
        tensors = dict(self._weights)
        for name, normalizer in self._normalizers.items():
            tensors |= {f"{name}.mean": normalizer.mean, f"{name}.std": normalizer.std}
        return tensors

    def _trace(self, tensors: Tensors, observations: list[Tensor]) -> list[Tensor]:
        named = dict(zip(self._form, observations, strict=True))
        return [torch.func.functional_call(self._method, tensors, (named,))]


def _tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array))


def _form_of(arrays: Arrays) -> dict[str, tuple]:
    return {key: (array.shape, array.dtype) for key, array in arrays.items()}
