"""Completing each row, and passing it to the loggers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from lit_rl.trainer.callbacks.base import LateScore, Row, RunCallback
from lit_rl.trainer.callbacks.run_logger import RunLogger
from lit_rl.utils.notices import log


class Logs(RunCallback):
    """Every logger gets the rows against env steps.

    Args:
        config: Gives the run's config.
        run_logger: The run folder's files, if there is one.
        scores: The list to which `Evaluation` appends its results.
    """

    def __init__(
        self,
        config: Callable[[], dict[str, Any]],
        run_logger: RunLogger | None = None,
        scores: Sequence[LateScore] = (),
    ) -> None:
        self._config, self._run_logger, self._scores = config, run_logger, scores
        self._least_updates: int | None = None
        self._replaced: set[str] = set()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._least_updates, self._logged_at = trainer.log_every_n_steps, trainer.global_step
        self._let_others_log(True)
        self._early: Row = {}  # columns that were added between two rows
        for logger in trainer.loggers:
            logger.log_hyperparams(self._config())

    def after_hooks(self, row: Row) -> None:
        for env_steps, columns, _ in self._scores:
            if env_steps != row.get("env_steps"):
                self._amend(env_steps, columns)
        if not self.clock.is_log_due:
            self._early |= row
            self._let_others_log(False)
            return
        logged = self._logged()
        for name in sorted(logged.keys() & row.keys() - self._replaced):
            self._replaced.add(name)
            log.warning(f"self.log replaces the column {name}. Another name would keep both.")
        added, self._early = self._early | row | logged, {}
        row.update({name: int(x) if isinstance(x, int) else float(x) for name, x in added.items()})
        if self._run_logger is not None:
            self._run_logger.write(row)
        updates = self.trainer.global_step - self._logged_at
        is_due = self.clock.ends_epoch or not 0 < updates < (self._least_updates or math.inf)
        if is_due:
            self._logged_at = self.trainer.global_step
            self._pass_on({k: x for k, x in row.items() if not math.isnan(x)}, self.clock.env_steps)
        self._let_others_log(is_due)

    def on_last_score(self, score: LateScore) -> None:
        self._amend(score.env_steps, score.columns)

    def _amend(self, env_steps: int, columns: Row) -> None:
        if self._run_logger is not None:
            self._run_logger.amend(env_steps, columns)
        self._pass_on(columns, env_steps)

    def close(self) -> None:
        if self._least_updates is not None:
            self.trainer.log_every_n_steps, self._least_updates = self._least_updates, None

    def _logged(self) -> Row:
        """What was passed to `self.log` since the last row. Lightning would repeat older values."""
        names, metrics = self.trainer.lightning_module.logged_names, self.trainer.callback_metrics
        due = [name for name, waits in names.items() if self.clock.ends_epoch or not waits]
        for name in due:
            del names[name]
        return {name: metrics[name].item() for name in due if name in metrics}

    def _pass_on(self, columns: Row, step: int) -> None:
        for logger in self.trainer.loggers if self.trainer.is_global_zero else []:
            if logger is not self._run_logger:
                logger.log_metrics(columns, step)
                logger.save()

    def _let_others_log(self, allowed: bool) -> None:
        """Make callbacks such as LearningRateMonitor, which read this, log only once per row."""
        self.trainer.log_every_n_steps = int(allowed and bool(self._least_updates))
