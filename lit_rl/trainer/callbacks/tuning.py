"""Setting the process up for speed while it trains."""

from collections.abc import Callable
from typing import Any

import torch

from lit_rl.trainer.callbacks.base import Row, RunCallback
from lit_rl.utils.processes.crowding import Crowding
from lit_rl.utils.processes.performance import reuse_freed_memory, settle_on_own_cores


class Tuning(RunCallback):
    def __init__(self) -> None:
        self._undo: Callable[[], None] | None = None
        self._crowding: Crowding | None = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        reuse_freed_memory()
        if trainer.world_size > 1 and pl_module.device.type == "cpu":
            self._undo = settle_on_own_cores()
        self._crowding = Crowding()

    def after_hooks(self, row: Row) -> None:
        if self._crowding is not None:
            self._crowding.look(torch.get_num_threads())

    def close(self) -> None:
        if self._crowding is not None:
            self._crowding.close()
            self._crowding = None
        if self._undo is not None:
            self._undo()
            self._undo = None
