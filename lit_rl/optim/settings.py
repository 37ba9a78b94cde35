"""The `model.optimizer` keys, and making an optimiser and a scheduler from them."""

import inspect
from collections.abc import Mapping
from dataclasses import field
from typing import Any, Literal

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lit_rl.utils.clock import Clock
from lit_rl.utils.config_values import class_entry, import_class, name_the_class, settings_group
from lit_rl.utils.errors import InputError, check_choice, check_range, first_line
from lit_rl.utils.schedules import ramp

# Marks a field of a group of settings that a graph takes as an input, and that may so change.
GRAPH_INPUT = {"graph_input": True}

_DEFAULT_EPS = 1e-8
_SCHEDULER_KEYS = ("interval", "frequency", "monitor")


@settings_group
class Optimizer:
    """The optimiser, and the schedule of its learning rate.

    Args:
        max_grad_norm: Gradients with a larger norm are scaled down to this; null for no limit.
        eps: Adam's epsilon.
        warmup_steps: The learning rate rises linearly to `lr` over these env steps.
        final_lr_factor: It then decays to this multiple of `lr`.
        decay_steps: The env step where the decay ends; null for `total_steps`.
        halve_every: The learning rate is also halved at this interval in env steps; null for never.
        decay: The shape of the decay.
        class_path: A subclass of `torch.optim.Optimizer`; null for Adam.
        init_args: Its arguments, apart from `lr`.
        lr_scheduler: A torch scheduler, as `class_path` and `init_args`, optionally with
            Lightning's `interval`, `frequency` and `monitor`.
    """

    max_grad_norm: float | None = 0.5
    eps: float = _DEFAULT_EPS
    warmup_steps: int = 0
    final_lr_factor: float = 1.0
    decay_steps: int | None = None
    halve_every: int | None = None
    decay: Literal["linear", "cosine"] = "linear"
    class_path: str | type | None = None
    init_args: dict[str, Any] = field(default_factory=dict)
    lr_scheduler: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        check_range("model.optimizer.max_grad_norm", self.max_grad_norm, above=0)
        check_range("model.optimizer.eps", self.eps, above=0)
        check_range("model.optimizer.warmup_steps", self.warmup_steps, at_least=0)
        check_range("model.optimizer.final_lr_factor", self.final_lr_factor, at_least=0)
        check_range("model.optimizer.decay_steps", self.decay_steps, above=self.warmup_steps)
        check_range("model.optimizer.halve_every", self.halve_every, at_least=1)
        check_choice("model.optimizer.decay", self.decay, ("linear", "cosine"))
        name_the_class(self, "model.optimizer")
        if "lr" in self.init_args:
            raise InputError("model.optimizer.init_args can't set lr. Use model.lr.")
        if "eps" in self.init_args and self.eps != _DEFAULT_EPS:
            raise InputError("Set eps once, in model.optimizer.eps or in its init_args")

    def lr_factor(self, clock: Clock, batch_end: int) -> float:
        """The multiple of `lr` for the batch that goes from the clock's env step to `batch_end`.

        Warm-up uses the batch's last step and decay its first, so that no batch gets a zero rate.
        """
        if batch_end < self.warmup_steps:
            return batch_end / self.warmup_steps
        halvings = clock.steps_before_batch // self.halve_every if self.halve_every else 0
        return self.decayed(1, self.final_lr_factor, clock) * 0.5**halvings

    def decayed(self, start: float, end: float, clock: Clock) -> float:
        """Interpolate from `start` to `end`, on the schedule of the learning rate's decay."""
        if start == end:
            return start
        last = self.decay_steps or clock.budget("set model.optimizer.decay_steps")
        step, span = clock.steps_before_batch - self.warmup_steps, last - self.warmup_steps
        return ramp(start, end, step, max(1, span), self.decay)

    def build(self, groups: list[dict[str, Any]], lr: float, may_fuse: bool) -> dict[str, Any]:
        """What Lightning's `configure_optimizers` returns, for these parameter groups."""
        kind = import_class(str(self.class_path or "torch.optim.Adam"), torch.optim.Optimizer)
        arguments: dict[str, Any] = {"lr": lr}
        if issubclass(kind, torch.optim.Adam) or self.eps != _DEFAULT_EPS:
            arguments["eps"] = self.eps
        if (
            may_fuse
            and kind in (torch.optim.Adam, torch.optim.AdamW)
            and "foreach" not in self.init_args
        ):
            arguments["fused"] = True
        optimizer = _made("model.optimizer", kind, groups, arguments | self.init_args)
        if self.lr_scheduler is None:
            return {"optimizer": optimizer}
        return {"optimizer": optimizer, "lr_scheduler": _scheduler(self.lr_scheduler, optimizer)}


def _scheduler(entry: Mapping[str, Any], optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    where = "model.optimizer.lr_scheduler"
    kind, arguments = class_entry(
        where, {k: x for k, x in entry.items() if k not in _SCHEDULER_KEYS}
    )
    kind = kind if inspect.isclass(kind) else import_class(kind, LRScheduler)
    if issubclass(kind, ReduceLROnPlateau) and "monitor" not in entry:
        raise InputError(f"{where} needs a monitor, such as eval_return_mean")
    options = {key: entry[key] for key in _SCHEDULER_KEYS if key in entry}
    return {"scheduler": _made(where, kind, optimizer, arguments), **options}


def _made(where: str, kind: type, first: Any, arguments: Mapping[str, Any]) -> Any:
    try:
        return kind(first, **arguments)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{where}: can't make {kind.__name__}: {first_line(error)}") from None
