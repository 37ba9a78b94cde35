"""Keeping the last, the best and any numbered checkpoints."""

import math
import time
from pathlib import Path
from typing import Any

from tensordict import TensorDictBase

from lit_rl.cadence import crossed
from lit_rl.callbacks.base import Row, RunCallback
from lit_rl.errors import InputError
from lit_rl.notices import log
from lit_rl.processes import ranks
from lit_rl.runs.checkpoint import CorruptCheckpoint, read_checkpoint, write_checkpoint
from lit_rl.runs.files import write_atomically
from lit_rl.runs.state import policy_checkpoint

_SECONDS_BETWEEN_BESTS = 2.0  # a training return can set a record on every batch


class Checkpoints(RunCallback):
    def __init__(self, every: int, seconds: float, keep_every: int, evaluated: bool) -> None:
        self.every, self.seconds, self.keep_every = every, seconds, keep_every
        self.evaluated = evaluated

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self.score = (
            "eval_return_mean" if self.evaluated and trainer.data.has_envs else "return_mean"
        )
        self._other_best: Path | None = None  # where to keep a best that another measure chose
        self._best_score = ranks.on_first(self._saved_best_score)
        self._unwritten_best: dict[str, Any] | None = None
        self._steps = pl_module.env_steps
        self._last_at, self._best_at = time.monotonic(), -math.inf

    def after_batch(self, row: Row, batch: TensorDictBase) -> None:
        trainer, now = self.trainer, time.monotonic()
        before, self._steps = self._steps, trainer.algorithm.env_steps
        for _, columns, snapshot in trainer.late_scores:
            if columns[self.score] > self._best_score:
                self._keep_as_best(snapshot, columns[self.score])
        if trainer.is_global_zero and row.get(self.score, math.nan) > self._best_score:
            self._keep_as_best(policy_checkpoint(trainer), row[self.score])
        overdue = any(ranks.gather(now - self._last_at >= self.seconds))
        on_cadence = overdue or crossed(self.every, before, self._steps)
        due = trainer.should_stop or (on_cadence and not trainer.diverging)
        if due or now - self._best_at >= _SECONDS_BETWEEN_BESTS:
            self._write_best()  # first, so that a resume never passes over a best that was lost
        if crossed(self.keep_every, before, self._steps):
            trainer.save_checkpoint(trainer.run.numbered_checkpoint(self._steps))
        if due:
            trainer.save_checkpoint(trainer.run.last_checkpoint)
            self._last_at = time.monotonic()

    def _keep_as_best(self, snapshot: dict[str, Any], score: float) -> None:
        self._best_score, self._unwritten_best = score, snapshot | {"score": {self.score: score}}

    def _write_best(self) -> None:
        if self._unwritten_best is not None:
            if self._other_best is not None:
                write_atomically(self._other_best, self.trainer.run.best_checkpoint.read_bytes())
                log.info(f"The best is now by {self.score}. The old one is {self._other_best}")
                self._other_best = None
            write_checkpoint(self.trainer.run.best_checkpoint, self._unwritten_best)
            self._unwritten_best, self._best_at = None, time.monotonic()

    def _saved_best_score(self) -> float:
        """From the file itself, which may be newer than the checkpoint that was resumed."""
        run = getattr(self.trainer, "run", None)
        if run is None or not run.best_checkpoint.exists():
            return -math.inf
        try:
            best = read_checkpoint(run.best_checkpoint)
        except CorruptCheckpoint as error:
            raise InputError(f"{error}. Move it away to resume without it.") from None
        if self.score not in best.get("score", {}):
            self._other_best = run.best_checkpoint.with_name(f"best-at-{best['env_steps']}.ckpt")
        return best.get("score", {}).get(self.score, -math.inf)
