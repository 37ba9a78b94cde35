"""Running an off-policy algorithm's small batches outside Lightning's loop.

Such a batch is often one env step and one update. The loop, building a TensorDict and checking the
graph's guards then take longer than both, and are only needed for hooks between two batches.
Without such hooks, this makes the same calls in the same order, so results are bit-identical.
"""

import time
from collections.abc import Callable
from typing import Any

from lightning import Callback, LightningModule
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.profilers import PassThroughProfiler

from lit_rl.trainer.callbacks.base import RunCallback
from lit_rl.utils import internals
from lit_rl.utils.notices import log
from lit_rl.utils.processes.signals import StopSignals

_MAX_SECONDS = 0.2  # the longest delay for timers, and for scores from another process
_CALLBACK_HOOKS = ("on_train_batch_start", "on_train_batch_end")
_TRANSFER_HOOKS = (
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
)
_DATA_METHODS = (*_TRANSFER_HOOKS, "train_dataloader", "batches", "shape_for_learning")
_MODULE_METHODS = (
    *_CALLBACK_HOOKS,
    *_TRANSFER_HOOKS,
    "training_step",
    "learn",
    "optimize",
    "groups_to_update",
    "set_exploration",
    "update_normalizers",
)


class Rounds:
    """A round is a batch after which no logging, evaluation, checkpoint or stop is due."""

    def __init__(self, trainer: Any, signals: StopSignals) -> None:
        self._trainer, self._signals = trainer, signals
        self._module, self._data = trainer.lightning_module, trainer.datamodule
        self._is_watched = False

    def take(self, learn_from: Callable[[Any], None]) -> int:
        """Collect the next rounds and pass each to `learn_from`. Return how many there were."""
        module, trainer, clock = self._module, self._trainer, self._module.run_clock
        if not (module.reuses_data and self._is_allowed()):
            return 0
        size = self._data.num_envs * module.rollout_steps
        end = self._next_due()
        if clock.env_steps + size >= end:
            return 0
        count, deadline = 0, time.monotonic() + _MAX_SECONDS
        try:
            with self._data.plain_batches() as batches, module.compiler.modules_unchanged():
                while clock.env_steps + size < end and time.monotonic() < deadline:
                    if self._signals.received or trainer.should_stop or module.compiler.obstacle:
                        break
                    learn_from(next(batches))
                    count += 1
        finally:
            internals.count_batches(trainer, count)
            module.count_updates()
        return count

    def _next_due(self) -> float:
        clock = self._module.run_clock
        callbacks = [x for x in self._trainer.callbacks if isinstance(x, RunCallback)]
        cadences = [every for x in callbacks for every in x.cadences if every]
        return min(clock.total_steps, *map(clock.next_multiple, cadences))

    def _is_allowed(self) -> bool:
        """Recheck until a watcher is found, since a hook may add a callback or replace a method."""
        is_possible = self._data.has_plain_batches and self._module.update.is_all_in_graphs
        if self._is_watched or not is_possible:
            return False
        if watcher := self._watcher():
            self._is_watched = True
            log.info(f"Each batch goes through Lightning's loop, which is slower, for {watcher}.")
        return watcher is None

    def _watcher(self) -> str | None:
        """Name something that must see every batch or could change the model between batches."""
        if type(self._trainer.profiler) is not PassThroughProfiler:
            return "the profiler"
        owners = [(x, _CALLBACK_HOOKS) for x in self._trainer.callbacks]
        for owner, names in [*owners, (self._data, _DATA_METHODS), (self._module, _MODULE_METHODS)]:
            for name in names:
                function = getattr(getattr(owner, name), "__func__", None)
                stock = (getattr(x, name, None) for x in (Callback, Timer, LightningModule))
                # `__module__` would mislead here, because `functools.wraps` copies it.
                home = getattr(function, "__globals__", {}).get("__name__", "")
                if function is None or not (home.startswith("lit_rl.") or function in stock):
                    return f"{type(owner).__name__}.{name}"
        return None
