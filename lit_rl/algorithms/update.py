"""Gradient steps on an algorithm's loss: compiled where that works, eager otherwise."""

from typing import TYPE_CHECKING, Any, Literal

import torch
from lightning import Callback
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.utils._pytree import tree_map

from lit_rl import ranks
from lit_rl.algorithms.compiled import CompiledStep, compiler_obstacle, spread_non_finite
from lit_rl.errors import first_line
from lit_rl.networks.actor_critic import Tensors
from lit_rl.notices import log

if TYPE_CHECKING:
    from lit_rl.algorithms.base import Algorithm

Compile = bool | Literal["auto"]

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
    - Compiled step: gather, loss, gradient, clipping and Adam are one graph.
    """

    def __init__(self, algorithm: "Algorithm") -> None:
        self.algorithm = algorithm
        self.parameters = [item for item in algorithm.parameters() if item.requires_grad]
        self.obstacle = self._find_obstacle()
        self._compiled: CompiledStep | None = None
        self._started = False
        self._grad_norm = torch.zeros(())

    def steps(self, samples: Any, minibatches: Tensor) -> Tensors:
        """Take a step for each row of indices into `samples`, a tree of tensors.

        Returns each step's value [steps] of `grad_norm` and of all that the loss reports.
        """
        if not self._started:
            self._start(samples, minibatches[0])
        if self._compiled is not None and self._compiled.includes_optimizer:
            return self._compiled.steps(samples, minibatches)
        steps = [self._step(samples, indices) for indices in minibatches]
        return {name: torch.stack([step[name] for step in steps]) for name in steps[0]}

    def clip_gradients(self) -> None:
        gradients = [item.grad for item in self.parameters if item.grad is not None]
        self._grad_norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
        if not self._grad_norm.isfinite():
            # Optimisers pass over a parameter without a gradient, so this skips the step.
            self.algorithm.zero_grad()
        elif (limit := self.algorithm.optimizer.max_grad_norm) is not None:
            torch.nn.utils.clip_grads_with_norm_(self.parameters, limit, self._grad_norm, True)

    def _step(self, samples: Any, indices: Tensor) -> Tensors:
        if self._compiled is None:
            terms = self.algorithm.loss(tree_map(lambda item: item[indices], samples))
            loss = spread_non_finite(terms["loss"])
        else:
            terms, gradients = self._compiled.gradient(samples, indices)
            loss = _WithGradient.apply(gradients, *self.parameters)
        optimizer: Any = self.algorithm.optimizers()
        optimizer.zero_grad()
        with torch.autocast(self.algorithm.device.type, enabled=False):
            self.algorithm.manual_backward(loss)
            optimizer.step()
        logged = {name: term.detach().float() for name, term in terms.items()}
        return logged | {"grad_norm": self._grad_norm}

    def _start(self, samples: Any, indices: Tensor) -> None:
        self._started = True
        obstacle = self.obstacle
        if obstacle is None:
            log.info("Update: compiling, which takes about half a minute unless it is cached.")
            try:
                self._compiled = CompiledStep(self.algorithm, samples, indices, self._can_fuse())
            except Exception as error:  # compiling is never required
                obstacle = f"compiling failed: {first_line(error)}"
        # The ranks round alike only if all take the same path.
        self.obstacle = next((reason for reason in ranks.gather(obstacle) if reason), None)
        if self.obstacle is not None:
            self._compiled = None
            log.info(f"Update: eager, because {self.obstacle}.")

    def _find_obstacle(self) -> str | None:
        algorithm = self.algorithm
        if algorithm.compile_mode is False:
            return "model.compile is false"
        if algorithm.trainer.precision != "32-true":
            return f"the precision is {algorithm.trainer.precision}"
        if algorithm.compile_mode == "auto" and not algorithm.loss.__module__.startswith("lit_rl."):
            return "a graph would freeze the Python values in your loss (see model.compile)"
        return compiler_obstacle(algorithm.device)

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
