"""Keeping the last and the best checkpoint current."""

import math
import time
from typing import Any

from tensordict import TensorDictBase

from lit_rl.callbacks.base import Row, RunCallback
from lit_rl.runs.checkpoint import write_checkpoint


class Checkpoints(RunCallback):
    def __init__(self, every_seconds: float, score: str) -> None:
        self.every_seconds, self.score = every_seconds, score
        self._best_score = -math.inf

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._save_last()

    def after_batch(self, row: Row, batch: TensorDictBase) -> None:
        if row.get(self.score, math.nan) > self._best_score:
            self._best_score = row[self.score]
            write_checkpoint(self.trainer.run.best_checkpoint, self._contents())
        if self.trainer.finished or time.monotonic() - self._saved_at >= self.every_seconds:
            self._save_last()

    def _contents(self) -> dict[str, Any]:
        algorithm = self.trainer.algorithm
        return {
            "env_steps": algorithm.env_steps,
            "config": self.trainer.config,
            "policy": algorithm.policy.to_checkpoint(),
        }

    def _save_last(self) -> None:
        write_checkpoint(self.trainer.run.last_checkpoint, self._contents())
        self._saved_at = time.monotonic()
