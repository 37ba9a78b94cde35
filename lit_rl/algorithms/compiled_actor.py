"""Acting as one compiled graph. With few envs, dispatch is most of what acting costs."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from lit_rl.algorithms.compiler import Method, compile_graph
from lit_rl.networks.normalizer import Normalizer
from lit_rl.networks.readers import Tensors
from lit_rl.policy.policy import Policy
from lit_rl.spaces.parts import Arrays

MAX_ENVS = 16  # with more, the saving does not repay the compilation


class CompiledActor:
    """Samples as `Policy.choose` does, for batches shaped like the example."""

    def __init__(self, policy: Policy, example: Arrays) -> None:
        self._method, self._keys = Method(policy, "sample"), list(example)
        self._eager = policy.choose
        self._weights = {name: x.detach() for name, x in self._method.named_parameters()}
        self._weights |= dict(self._method.named_buffers())
        modules = self._method.named_modules()
        self._normalizers = {name: x for name, x in modules if isinstance(x, Normalizer)}
        observations = [torch.from_numpy(array) for array in example.values()]
        self._graph = compile_graph(self._trace, [self._tensors(), observations])

    def for_batch(self) -> Callable[[Arrays], np.ndarray]:
        """A function to act with, until the normalisers next change."""
        graph, keys, tensors = self._graph, self._keys, list(self._tensors().values())

        def choose(observations: Arrays) -> np.ndarray:
            if len(observations) != len(keys):  # an env that gives a mask only now and then
                return self._eager(observations)
            return graph(*tensors, *[torch.from_numpy(observations[k]) for k in keys])[0].numpy()

        return choose

    def _tensors(self) -> Tensors:
        """Weights change in place, whereas a normaliser replaces its tensors."""
        tensors = dict(self._weights)
        for name, normalizer in self._normalizers.items():
            tensors |= {f"{name}.mean": normalizer.mean, f"{name}.std": normalizer.std}
        return tensors

    def _trace(self, tensors: Tensors, observations: list[Tensor]) -> list[Tensor]:
        named = dict(zip(self._keys, observations, strict=True))
        return [torch.func.functional_call(self._method, tensors, (named,))]
