"""Gradient steps on an algorithm's loss: compiled where that works, eager otherwise."""

from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from lightning import Callback
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.utils._pytree import tree_map

from lit_rl.algorithms.compiled_step import CompiledStep
from lit_rl.errors import InputError
from lit_rl.functional.losses import spread_non_finite
from lit_rl.networks.readers import Tensors
from lit_rl.random_state import globals_kept
from lit_rl.spaces.parts import Arrays

if TYPE_CHECKING:
    from lit_rl.algorithms.base import Algorithm

_STEP_HOOKS = (
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
)


class Update:
    """Takes the steps in one of three ways, which tests hold equal.

    - Eager: the loss, then Lightning's backward and optimiser step.
    - Compiled gradient: a graph gives the gradient, and Lightning still averages it and steps.
    - Compiled step: gather, loss, gradient, clipping, Adam and a target's move are one graph.
    """

    def __init__(self, algorithm: "Algorithm") -> None:
        self.algorithm = algorithm
        self.parameters = [item for item in algorithm.parameters() if item.requires_grad]
        self._groups = [group.weights for group in algorithm.weight_groups()]
        self._targets = algorithm.target_weights()
        self._compiled: CompiledStep | None = None
        self._started = False
        self._grad_norm = torch.zeros(())
        self.non_finite_terms: list[str] = []  # on this rank, in the latest steps that were skipped

    def steps(self, samples: Any, minibatches: Tensor, taus: Sequence[float] = ()) -> Arrays:
        """Take a step for each row of indices into `samples`, a tree of tensors.

        After each, the algorithm's `target_weights` move by that step's share in `taus`.

        Returns each step's value [steps] of `grad_norm` and of all that the loss reports. A step
        whose loss or gradient is not finite, on any rank, is skipped on all of them.
        """
        first, taus = minibatches[0], taus or [0] * len(minibatches)
        if not self._started:
            self._start(samples, first)
        inputs = self._graph_inputs(samples, first)
        if inputs and self._compiled and self._compiled.includes_optimizer:
            terms = self._compiled.steps(inputs, minibatches, taus)
        else:
            steps = [self._step(samples, inputs, *x) for x in zip(minibatches, taus, strict=True)]
            terms = {key: torch.stack([x[key] for x in steps]).cpu().numpy() for key in steps[0]}
        taken = int(np.isfinite(terms["grad_norm"]).sum())
        self.algorithm.updates += taken
        if taken < len(taus):
            self.algorithm.skipped_updates += len(taus) - taken
            faulty = [name for name, values in terms.items() if not np.isfinite(values).all()]
            self.non_finite_terms = [name for name in faulty if name != "grad_norm"]
        return terms

    def clip_gradients(self) -> None:
        gradients = [[x.grad for x in group if x.grad is not None] for group in self._groups]
        norms = [torch.nn.utils.get_total_norm(group) for group in gradients]
        self._grad_norm = reduce(torch.hypot, norms)
        if not self._grad_norm.isfinite():
            # Optimisers pass over a parameter without a gradient, so this skips the step.
            self.algorithm.zero_grad()
        elif (limit := self.algorithm.optimizer.max_grad_norm) is not None:
            for group, norm in zip(self._groups, norms, strict=True):
                if norm + 1e-6 > limit:  # or torch would spend a pass on multiplying by 1
                    torch.nn.utils.clip_grads_with_norm_(group, limit, norm)

    def _graph_inputs(self, samples: Any, indices: Tensor) -> list[Tensor] | None:
        """None for the eager path, which takes over for good if the graph does not fit."""
        if self._compiled is None:
            return None
        if self._compiled.is_outdated:
            self.algorithm.compiler.give_up("a setting changed, and the graph holds its old value")
        elif inputs := self._compiled.inputs_for(samples, indices):
            return inputs
        else:
            self.algorithm.eager_because = "its batches vary in shape"
            self.algorithm.compiler.give_up(self.algorithm.eager_because)
        self._compiled = None
        return None

    def _step(
        self, samples: Any, inputs: list[Tensor] | None, indices: Tensor, tau: float
    ) -> Tensors:
        optimizer: Any = self.algorithm.optimizers()
        optimizer.zero_grad()
        terms = self._backward(samples, inputs, indices)
        optimizer.step()
        if tau:
            with torch.no_grad():
                torch._foreach_lerp_([*self._targets.values()], [*self._targets], tau)
        logged = {name: term.detach().float() for name, term in terms.items()}
        return logged | {"grad_norm": self._grad_norm}

    def _backward(self, samples: Any, inputs: list[Tensor] | None, indices: Tensor) -> Tensors:
        if self._compiled is None or inputs is None:
            terms = self.algorithm.loss(tree_map(lambda x: x.index_select(0, indices), samples))
            if not isinstance(terms, dict) or "loss" not in terms:
                raise InputError('`loss` must return a dict of tensors, with one named "loss"')
            loss = spread_non_finite(terms["loss"])
        else:
            terms, gradients = self._compiled.gradient(inputs, indices)
            loss = _WithGradient.apply(gradients, *self.parameters)
        with torch.autocast(self.algorithm.device.type, enabled=False):
            self.algorithm.manual_backward(loss)
        return terms

    def _start(self, samples: Any, indices: Tensor) -> None:
        self._started = True
        algorithm = self.algorithm
        self._compiled = algorithm.compiler.attempt(
            lambda: CompiledStep(algorithm, samples, indices, self._can_fuse())
        )
        if algorithm.trainer.world_size > 1:
            # DDP rearranges its buckets after its first backward pass, which changes the order of
            # its sums. Get that over with, so that a resumed run rounds as an unbroken one does.
            with globals_kept(algorithm.device):
                self._backward(samples, self._graph_inputs(samples, indices), indices)

    def _can_fuse(self) -> bool:
        """Whether nothing needs to come between the gradient and the optimiser's step."""
        algorithm, trainer = self.algorithm, self.algorithm.trainer
        hooked = any(
            is_overridden(hook, callback, Callback)
            for callback in trainer.callbacks
            for hook in _STEP_HOOKS
        )
        customised = any(
            not getattr(algorithm, method).__module__.startswith(("lit_rl.", "lightning."))
            for method in (*_STEP_HOOKS, "backward", "configure_optimizers")
        )
        return trainer.world_size == 1 and not hooked and not customised


class _WithGradient(torch.autograd.Function):
    """A scalar whose gradient is given, so that DDP's hooks see an ordinary backward pass."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *parameters: Tensor) -> Tensor:
        ctx.gradients = gradients
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.gradients
