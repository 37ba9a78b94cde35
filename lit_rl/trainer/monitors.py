"""Callbacks and schedulers that monitor a metric, which in RL may have no value for a while."""

import math
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import Tensor

from lit_rl.envs.info import is_info_column
from lit_rl.policy.scorer import is_eval_column
from lit_rl.trainer.callbacks.curriculum import Curriculum
from lit_rl.utils import internals
from lit_rl.utils.clock import Clock, crossed
from lit_rl.utils.errors import InputError, suggestion
from lit_rl.utils.notices import log


class Monitors:
    def __init__(self, trainer: Any, clock: Clock) -> None:
        self._trainer, self._clock = trainer, clock
        self._announced: set[str] = set()
        model_checkpoints = [x for x in trainer.callbacks if isinstance(x, ModelCheckpoint)]
        self._periodic = [x for x in model_checkpoints if internals.triggers_of(x) != (0, math.inf)]
        self._saved_at = dict.fromkeys(self._periodic, time.monotonic())
        self._polls = trainer.datamodule.polls
        self._polls.questions |= {x: partial(self._is_overdue, x) for x in self._periodic}

    def evaluation_columns(self) -> list[str]:
        """Return the evaluation metrics that callbacks and schedulers monitor."""
        callbacks = [
            x for x in self._trainer.callbacks if isinstance(x, EarlyStopping | ModelCheckpoint)
        ]
        watched = [x.monitor for x in (*callbacks, *self._trainer.lr_scheduler_configs)]
        watched += [
            x.evaluation_column() for x in self._trainer.callbacks if isinstance(x, Curriculum)
        ]
        return [name for name in watched if name and is_eval_column(name)]

    def scheduler_columns(self) -> dict[str, Tensor]:
        """The latest value of each column that a scheduler watches."""
        watched = {config.monitor for config in self._trainer.lr_scheduler_configs}
        return {name: x for name, x in self._trainer.callback_metrics.items() if name in watched}

    def value_of(self, name: str, row: Mapping[str, float], strict: bool = True) -> Tensor | None:
        """A column's latest value, or None while it has none. An unknown name is refused."""
        metrics = self._trainer.callback_metrics
        if name in metrics:
            return metrics[name]
        if is_info_column(name):
            if name not in self._announced:
                self._announced.add(name)
                log.warning(
                    f"{name} is monitored, but has no value yet.{suggestion(name, metrics)}"
                )
        elif strict and self._clock.updates and not (name in row or is_eval_column(name)):
            hint = suggestion(name, metrics) or " Try eval_return_mean or return_mean."
            raise InputError(f"{name} is monitored, but no such column is logged.{hint}")
        return None

    def is_ready(self, callback: Any, row: Mapping[str, float]) -> bool:
        if (name := getattr(callback, "monitor", None)) is None:
            return True
        return self.value_of(name, row, getattr(callback, "strict", True)) is not None

    def save_periodic_checkpoints(self, step_before_batch: int) -> None:
        """Save for each ModelCheckpoint whose interval has passed.

        On its own it would miss a multiple of steps inside a batch, and ignore its timer here.
        """
        for callback in self._periodic:
            steps, seconds = internals.triggers_of(callback)
            due = crossed(steps, step_before_batch, self._trainer.global_step)
            if math.isfinite(seconds):
                due = any(self._polls.answers(callback, now=self._clock.is_log_due))
            if due and callback.monitor in (None, *self._trainer.callback_metrics):
                internals.save_with(callback, self._trainer)
                self._saved_at[callback] = time.monotonic()

    def _is_overdue(self, callback: ModelCheckpoint) -> bool:
        return time.monotonic() - self._saved_at[callback] >= internals.triggers_of(callback)[1]
