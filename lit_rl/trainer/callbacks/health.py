"""Warning, once for each fault, that a run is going wrong."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from lit_rl.trainer.callbacks.base import Row, RunCallback
from lit_rl.trainer.runs.changes import flat_settings
from lit_rl.trainer.runs.health import Health, History, broken_limits
from lit_rl.utils.constraint_columns import limits_of
from lit_rl.utils.notices import log


class HealthChecks(RunCallback):
    """Runs after `Logs`, which completes the row."""

    def __init__(self, config: Callable[[], dict[str, Any]]) -> None:
        self._config = config
        self._history: History | None = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self.clock.env_steps == 0 or self._history is None:
            self._history = History(is_complete=self.clock.env_steps == 0)
        self._settings, self._module = flat_settings(self._config()), pl_module
        self._health = Health(self._settings, self._history)

    def after_hooks(self, row: Row) -> None:
        self._settings["model.gamma"] = self._module.gamma  # a callback may change it
        self._settings["total_steps"] = self.clock.total_steps
        for finding in self._health.see(row) if self.clock.is_log_due else []:
            log.warning(f"Warning {finding}")

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        limits = limits_of(self._config())
        if limits and self.clock.finished and trainer.is_global_zero:
            for finding in broken_limits(limits, trainer.run.metrics()):
                log.warning(f"Warning {finding}")

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._history) if self._history else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._history = History(**state_dict)
