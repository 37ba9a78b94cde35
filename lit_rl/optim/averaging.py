"""Averaging gradients over ranks, whichever of the weights an update touches."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lit_rl.utils.processes import ranks
from lit_rl.utils.transfers import download


class GradientAverage:
    """Makes DDP's gradient averaging work when the set of trained weights changes.

    DDP waits for a gradient for each weight that was trainable when it wrapped the module. It fails
    if one is later frozen or left out of a loss, and it ignores one that is later unfrozen. Create
    this before any weight is frozen or unfrozen.
    """

    def __init__(self, module: nn.Module) -> None:
        self._known = [weight for weight in module.parameters() if weight.requires_grad]
        self._known_set = set(self._known)

    def link(self) -> Tensor:
        """Return a zero to add to the loss, so that the backward pass reaches all DDP's weights."""
        frozen = [weight for weight in self._known if not weight.requires_grad]
        for weight in frozen:
            weight.requires_grad_(True)
        zero = _NoGradient.apply(*self._known)
        for weight in frozen:
            weight.requires_grad_(False)
        return zero

    def average_the_rest(self, weights: Sequence[Tensor]) -> None:
        unknown = (weight for weight in weights if weight not in self._known_set)
        average_over_ranks(weight.grad for weight in unknown if weight.grad is not None)

    def drop_unused(self, weights: Sequence[Tensor], loss: Tensor) -> None:
        """Drop the zero gradients of weights that no rank used, or momentum would move them."""
        is_moved = download({x: x.grad.any() for x in weights if x.grad is not None})
        zeros = [weight for weight, flag in is_moved.items() if not flag]
        if zeros:  # they are the same on every rank, since the gradients are
            used = _leaves_of(loss)
            on_each_rank = ranks.gather_numbers(*(weight in used for weight in zeros))
            for weight, flags in zip(zeros, on_each_rank, strict=True):
                weight.grad = weight.grad if any(flags) else None


def spread_non_finite(loss: Tensor) -> Tensor:
    """The same loss, but with a NaN gradient if it is not finite.

    DDP's average then carries the fault to every rank, and all of them skip the step.
    """
    return loss * torch.where(loss.detach().isfinite(), 1.0, torch.nan)


def _leaves_of(loss: Tensor) -> set[Tensor]:
    seen: set[Any] = set()
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += (parent for parent, _ in node.next_functions)
    return {node.variable for node in seen if hasattr(node, "variable")}


def average_over_ranks(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        dist.all_reduce(tensor)
        tensor /= dist.get_world_size()


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        ctx.count = len(weights)
        return weights[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[None, ...]:
        return (None,) * ctx.count
