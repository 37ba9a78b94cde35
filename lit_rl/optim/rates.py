"""Learning rates: our schedule in env steps, on top of whatever else sets them."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lit_rl.optim.layout import param_groups
from lit_rl.utils.errors import InputError, check_choice, check_range

RATE_KEYS = ("lr", "base_lr", "lr_factor")  # of a parameter group


class Rates:
    """A group's `lr` is its `base_lr` times its `lr_factor`, and our schedule sets only the factor.

    This also steps the schedulers, which Lightning does not do under manual optimisation. It leaves
    alone a scheduler that the user's code steps.
    """

    def __init__(self, module: Any) -> None:
        self._module, self._trainer = module, module.trainer
        # The schedulers are not stepped beyond these counts.
        self.last_counts = {"epoch": math.inf, "step": math.inf}
        self._configs = list(self._trainer.lr_scheduler_configs)
        for config in self._configs:
            check_choice("A scheduler's interval", config.interval, ("step", "epoch"))
            check_range("A scheduler's frequency", config.frequency, at_least=1)
            is_torchs = isinstance(config.scheduler, LRScheduler)
            if not (is_torchs or is_overridden("lr_scheduler_step", module)):
                raise InputError(
                    f"{type(config.scheduler).__name__} is no torch LRScheduler. "
                    "Override lr_scheduler_step to say how it is stepped."
                )
        self._first_lr = self.last_lr = module.lr
        self._first_rates = [group["lr"] for group in param_groups(self._trainer.optimizers)]
        self.left_at = [self._position(config) for config in self._configs]
        self.steps_with_updates = any(config.interval == "step" for config in self._configs)

    def follow(self, lr: float) -> None:
        """If the module's `lr` has changed, set the rates that the run would have begun with."""
        if lr != self.last_lr:
            self.last_lr, groups = lr, param_groups(self._trainer.optimizers)
            for group, first in zip(groups, self._first_rates, strict=False):
                group.update(lr=lr * (first / self._first_lr), lr_factor=1.0)

    def set_factor(self, factor: float) -> None:
        for optimizer in self._trainer.optimizers:
            for group in optimizer.param_groups:
                applied = group.get("lr_factor", 1.0)
                if applied == factor == 1:
                    continue
                if applied == 1 or group["lr"] != group["base_lr"] * applied:  # set from outside
                    group["base_lr"] = float(group["lr"]) / (applied or 1)
                group["lr"], group["lr_factor"] = group["base_lr"] * factor, factor

    def step_schedulers(
        self, interval: str, count: int, value_of: Callable[[str], torch.Tensor | None]
    ) -> None:
        """`count` updates or epochs have passed. `value_of` gives a monitored column, or None."""
        if count > self.last_counts[interval]:
            return
        for index, config in enumerate(self._configs):
            due = config.interval == interval and count % config.frequency == 0
            if not due or self._position(config) != self.left_at[index]:
                continue
            metric = value_of(config.monitor) if config.monitor else None
            if metric is None and isinstance(config.scheduler, ReduceLROnPlateau):
                continue
            with self._without_lr_factor():
                self._module.lr_scheduler_step(config.scheduler, metric)
            self.left_at[index] = self._position(config)

    @contextmanager
    def _without_lr_factor(self) -> Iterator[None]:
        """Remove our factor while a scheduler steps, since many set an absolute learning rate."""
        factor = self._trainer.optimizers[0].param_groups[0].get("lr_factor", 1.0)
        self.set_factor(1.0)
        yield
        self.set_factor(factor)

    @staticmethod
    def _position(config: Any) -> int | None:
        return getattr(config.scheduler, "last_epoch", None)


def scaled(group: Mapping[str, Any], lr: float, old_lr: float) -> dict[str, float]:
    """Return a saved group's learning rates, rescaled from a base of `old_lr` to one of `lr`."""
    return {key: lr * (group[key] / old_lr) for key in ("lr", "base_lr") if key in group}
