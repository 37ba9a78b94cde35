"""Setting the process up for speed while it trains."""

from collections.abc import Callable
from typing import Any

from lit_rl.callbacks.base import RunCallback
from lit_rl.processes.tuning import reuse_freed_memory, settle_on_own_cores


class Tuning(RunCallback):
    def __init__(self) -> None:
        self._undo: Callable[[], None] | None = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        reuse_freed_memory()
        if trainer.world_size > 1 and pl_module.device.type == "cpu":
            self._undo = settle_on_own_cores()

    def close(self) -> None:
        if self._undo is not None:
            self._undo()
            self._undo = None
