"""Updates through Lightning's backward pass and optimiser step, with all their hooks."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from lightning import Callback, LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from tensordict import TensorDictBase
from torch import Tensor
from torch.optim import Optimizer

from lit_rl.networks.readers import Tensors
from lit_rl.optim import fused_adam
from lit_rl.optim.averaging import GradientAverage, spread_non_finite
from lit_rl.optim.layout import Layout
from lit_rl.optim.terms import Terms
from lit_rl.utils import internals
from lit_rl.utils.errors import InputError
from lit_rl.utils.trees import tree_map

Loss = Callable[[Any], Tensors]
Pairs = Sequence[tuple[Tensor, Tensor]]

_HOOKS = (
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
)


class Request(NamedTuple):
    """What a step is asked for: an update on each row of `minibatches`."""

    loss: Loss
    samples: Any  # a tree of tensors
    minibatches: Tensor  # indices into the samples [updates, size]
    layout: Layout
    max_norm: float | None
    taus: Sequence[float]  # for the Polyak update that follows each

    def evaluate(self, indices: Tensor) -> tuple[Tensors, Tensor]:
        """The terms of the loss on these samples, and the value to call `backward` on."""
        terms = self.loss(self.minibatch(indices))
        if not isinstance(terms, dict) or "loss" not in terms:
            raise InputError('`loss` must return a dict of tensors, with one named "loss"')
        return terms, spread_non_finite(terms["loss"])

    def minibatch(self, indices: Tensor) -> Any:
        if isinstance(self.samples, TensorDictBase):
            return self.samples[indices]
        return tree_map(lambda x: x.index_select(0, indices), self.samples)


class EagerStep:
    """The reference for what an update does. Tests hold `CompiledStep` to it.

    Args:
        targets: Each tensor of a target network, paired with its online tensor.
    """

    def __init__(self, module: LightningModule, targets: Pairs) -> None:
        self.module, self.targets = module, targets
        trainer: Any = module.trainer
        self._trainer, self.scaler = trainer, getattr(trainer.precision_plugin, "scaler", None)
        self._average = GradientAverage(module) if trainer.world_size > 1 else None
        self._must_settle_buckets = self._average is not None
        self.has_hooks = any(
            is_overridden(name, callback, Callback)
            for callback in trainer.callbacks
            for name in _HOOKS
        ) or any(is_overridden(name, module, LightningModule) for name in (*_HOOKS, "backward"))

    def take(
        self, request: Request, evaluate: Callable[[Tensor], tuple[Tensors, Tensor]] | None = None
    ) -> Terms:
        """Take the updates. `evaluate` replaces the request's own."""
        if self._average is not None and self._must_settle_buckets:
            # DDP rebuilds its buckets after its first backward pass, which changes the order of its
            # sums. Trigger that now, so that a resumed run rounds as an uninterrupted one does.
            self._must_settle_buckets = False
            internals.backward_without_hooks(self._trainer, self._average.link())
        layout, updates = request.layout, []
        for indices, tau in zip(request.minibatches, request.taus, strict=True):
            for optimizer in layout.optimizers if self.has_hooks else ():
                internals.call_hooks(self._trainer, "on_before_zero_grad", optimizer)
            _drop_gradients([*layout.weights, *layout.others])
            terms, total = (evaluate or request.evaluate)(indices)
            self._backward(total, layout)
            norm = self._step_optimizers(layout, request.max_norm, total.device)
            if tau:
                with torch.no_grad():
                    for target, source in self.targets:
                        follow(target, source, tau, isinstance(source, torch.nn.Parameter))
            updates.append({k: x.detach().float() for k, x in terms.items()} | {"grad_norm": norm})
        return Terms.stacked(updates)

    def _backward(self, total: Tensor, layout: Layout) -> None:
        with torch.autocast(self.module.device.type, enabled=False):
            self.module.manual_backward(total + self._average.link() if self._average else total)
        if self._average:
            self._average.average_the_rest(layout.weights)
            self._average.drop_unused(layout.weights, total)
        _drop_gradients(layout.others)

    def _step_optimizers(self, layout: Layout, max_norm: float | None, device: Any) -> Tensor:
        """Clip and step. Return the gradient's norm."""
        norms = [torch.full((), torch.nan, device=device)]  # if a plugin skips the step

        def clip(optimizer: Optimizer) -> None:
            if self.scaler is not None and getattr(optimizer, "_step_supports_amp_scaling", False):
                self.scaler.unscale_(optimizer)  # Lightning leaves that to a fused optimiser's step
            norms.append(self._clip(layout, max_norm))

        internals.step_optimizers(self._trainer, layout.optimizers, clip)
        for optimizer in layout.optimizers:  # a stale flag would skip a step that user code takes
            vars(optimizer).pop("found_inf", None)
        return norms[-1]

    def _clip(self, layout: Layout, max_norm: float | None) -> Tensor:
        """Clip each group's gradient, or skip the step if one is not finite. Return their norm."""
        gradients = [[x.grad for x in y if x.grad is not None] for y in layout.clip_groups]
        norms = [torch.nn.utils.get_total_norm(group) for group in gradients]
        total = reduce(torch.hypot, norms)
        on_device = self.scaler is None and fused_adam.can_skip_on_device(layout.optimizers, total)
        if on_device:
            fused_adam.skip_unless_finite(layout.optimizers, total)
        elif not total.isfinite():
            _drop_gradients(layout.weights)  # optimisers ignore a weight without a gradient
            return total
        for group, norm in zip(layout.clip_groups, norms, strict=True):
            if max_norm and (on_device or norm + 1e-6 > max_norm):  # or it would multiply by 1
                torch.nn.utils.clip_grads_with_norm_(group, max_norm, norm)
        return total


def follow(target: Tensor, source: Tensor, tau: Tensor | float, is_weight: bool) -> None:
    """A Polyak update. Ids, flags and infinities in a buffer can't be mixed, so they are copied."""
    if is_weight:
        target.lerp_(source, tau)
        return
    moved = torch.where(tau > 0, source, target) if torch.is_tensor(tau) else source
    if target.is_floating_point():
        mixed = target.lerp(source, tau)
        moved = torch.where(mixed.isfinite(), mixed, moved)
    target.copy_(moved)


def _drop_gradients(weights: Sequence[Tensor]) -> None:
    for weight in weights:
        weight.grad = None
