"""Gradient clipping and Adam's step in traceable form. Tests check that they match torch's."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks


class AdamWeight(NamedTuple):
    weight: Tensor
    state: list[Tensor]  # the step count and the two moments
    clip_group: int
    group: int
    decay: str | None  # see `decay_of`


def can_fuse(optimizer: Optimizer) -> bool:
    if type(optimizer) not in (Adam, AdamW) or _has_hooks(optimizer):
        return False
    return not any(
        group["amsgrad"] or group["maximize"] or not (group["fused"] or group["params"][0].is_cpu)
        for group in optimizer.param_groups
        if group["params"]
    )


def _has_hooks(optimizer: Optimizer) -> bool:
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def can_skip_on_device(optimizers: Sequence[Optimizer], norm: Tensor) -> bool:
    """Whether every optimiser can skip its step on a flag tensor, without a host sync."""
    fused = (
        type(x) in (Adam, AdamW) and all(y["fused"] for y in x.param_groups) for x in optimizers
    )
    return norm.device.type not in ("cpu", "mps") and all(fused)


def skip_unless_finite(optimizers: Sequence[Optimizer], norm: Tensor) -> None:
    """Set `found_inf`, as GradScaler does, so that a fused optimiser skips a non-finite step."""
    for optimizer in optimizers:
        vars(optimizer)["found_inf"] = (~norm.isfinite()).float()


def scale_state(scaler: Any, device: torch.device) -> list[Tensor]:
    """Return the fp16 scaler's own tensors: the loss scale, and the steps since it changed."""
    if scaler._scale is None:
        scaler._lazy_init_scale_growth_tracker(device)
    return [scaler._scale, scaler._growth_tracker]


def update_scale(scaler: Any, state: list[Tensor], norm: Tensor) -> None:
    """Do what `scaler.update` does, in place."""
    (scale, streak), finite = state, norm.isfinite()
    grows = finite & (streak + 1 >= scaler.get_growth_interval())
    grown = scale * scaler.get_growth_factor()
    kept = torch.where(grows & grown.isfinite(), grown, scale)
    scale.copy_(torch.where(finite, kept, scale * scaler.get_backoff_factor()))
    streak.copy_(torch.where(finite & ~grows, streak + 1, 0))


def settings_of(group: dict[str, Any]) -> list[float]:
    return [group["lr"], *group["betas"], group["eps"], group["weight_decay"]]


def decay_of(group: dict[str, Any]) -> str | None:
    if not group["weight_decay"]:
        return None
    return "decoupled" if group["decoupled_weight_decay"] else "L2"


def state_of(optimizer: Optimizer, weight: Tensor) -> list[Tensor]:
    state = optimizer.state[weight]
    if not state:
        state["step"] = weight.new_zeros(())
        state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(weight), torch.zeros_like(weight)
    return [state["step"], state["exp_avg"], state["exp_avg_sq"]]


def clip_and_step(
    weights: Sequence[AdamWeight], gradients: Sequence[Tensor], settings: Tensor, max_norm: Tensor
) -> Tensor:
    """Update the weights and states in place if the gradient is finite, and return its norm.

    `settings` has a row of `settings_of` for each parameter group.
    """
    groups = sorted({item.clip_group for item in weights})
    sums = [(x.clip_group, y.square().sum()) for x, y in zip(weights, gradients, strict=True)]
    squares = torch.stack([torch.stack([y for x, y in sums if x == own]).sum() for own in groups])
    norm = squares.sum().sqrt()
    finite, scales = norm.isfinite(), (max_norm.float() / (squares.sqrt() + 1e-6)).clamp(max=1)

    # A weight that was frozen for a while has taken fewer steps, so each has its own count.
    counts = torch.stack([item.state[0] for item in weights]).double() + 1
    lr, beta1, beta2, eps, decay = settings[[item.group for item in weights]].T
    columns = [lr / (1 - beta1**counts), (1 - beta2**counts).sqrt(), 1 - beta1, 1 - beta2, eps]
    # Stacked so that Inductor computes them once, and not again for each element of a weight.
    table = torch.stack([x.float() for x in (*columns, decay, 1 - lr * decay)], dim=1)
    for item, unclipped, row in zip(weights, gradients, table, strict=True):
        step_size, second_bias, first_rate, second_rate, eps, decay, shrink = row
        weight, (count, first, second) = item.weight, item.state
        gradient = unclipped * scales[groups.index(item.clip_group)]
        if item.decay == "L2":
            gradient = gradient + decay * weight
        new_first = first + first_rate * (gradient - first)
        new_second = second + second_rate * (gradient.square() - second)
        start = weight * shrink if item.decay == "decoupled" else weight
        new_weight = start - step_size * new_first / (new_second.sqrt() / second_bias + eps)
        for old, new in ((weight, new_weight), (first, new_first), (second, new_second)):
            old.copy_(torch.where(finite, new, old))
        count.add_(finite)
    return norm
