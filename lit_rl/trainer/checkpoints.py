"""Keeping the last, the best and any numbered checkpoints in the run folder."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint

from lit_rl.policy.checkpoint import CorruptCheckpoint
from lit_rl.policy.metrics_file import Mode, best_mode
from lit_rl.policy.run_folder import Run
from lit_rl.policy.scorer import is_eval_column
from lit_rl.trainer import task
from lit_rl.trainer.callbacks.base import EPISODES, LateScore, Row, RunCallback
from lit_rl.trainer.callbacks.best import Best
from lit_rl.trainer.callbacks.counters import Counters
from lit_rl.trainer.run_folder import RunFolder
from lit_rl.utils.constraint_columns import limits_of
from lit_rl.utils.errors import InputError
from lit_rl.utils.files import FileInUse, writing
from lit_rl.utils.notices import log
from lit_rl.utils.processes import ranks

_SECONDS_BETWEEN_BESTS = 2.0  # a training return can set a record on every batch


class Checkpoints(RunCallback, Checkpoint):
    """Saves checkpoints. It has the ModelCheckpoint attributes that `log_model` reads."""

    save_top_k = 1
    save_last = True

    def __init__(
        self,
        store: RunFolder,
        scores: Sequence[LateScore],
        intervals: tuple[int, float, int],
        monitor: str | None,
        mode: Mode | None,
    ) -> None:
        self._store, self._scores = store, scores
        self.every, self.seconds, self.keep_every = intervals
        self._chosen, self.monitor, self.mode = monitor, monitor, best_mode(monitor, mode)
        self.best_model_path = self.last_model_path = ""
        self.best_model_score: float | None = None
        self.best_steps = 0
        self.current_score: float | None = None

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        evaluated = self.clock.eval_every and trainer.datamodule.has_envs
        self.monitor = self._chosen or ("eval_return_mean" if evaluated else "return_mean")
        limits = limits_of(self._store.config)
        self._best = Best(self.monitor, self.mode, Counters.of(trainer), limits)
        self._other_best: dict[str, Any] | None = None  # one for another task or column
        self.best_model_score = None
        ranks.on_first(self._resume_best)
        self._unwritten_best: dict[str, Any] | None = None
        self._last_at, self._best_at = time.monotonic(), -math.inf
        self._saved_steps = self.clock.env_steps
        questions = trainer.datamodule.polls.questions
        questions[self] = lambda: time.monotonic() - self._last_at >= self.seconds

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._set_other_best_aside()

    def on_last_score(self, score: LateScore) -> None:
        assert self._store.run is not None
        if self.monitor in score.columns:
            self._set_other_best_aside()
            self._consider(score.columns, score.snapshot)
            self._write_best(self._store.run)

    def after_hooks(self, row: Row) -> None:
        trainer, clock, now, run = self.trainer, self.clock, time.monotonic(), self._store.run
        assert run is not None
        if trainer.is_global_zero:
            self._look_for_a_best(row)
        overdue = any(trainer.datamodule.polls.answers(self, now=clock.is_log_due))
        due = trainer.should_stop or (
            (overdue or clock.crossed(self.every)) and not clock.diverging
        )
        if due or now - self._best_at >= _SECONDS_BETWEEN_BESTS:
            # Write the best first, or a crash in between would lose it for a resumed run.
            self._unless_in_use(self._write_best, run)
        if clock.crossed(self.keep_every):
            trainer.save_checkpoint(run.numbered_checkpoint(clock.env_steps))
        if due:
            self._unless_in_use(self._write_last, run, must=trainer.should_stop)

    def before_failure(self) -> None:
        run, clock = self._store.run, self.clock
        if run is None or clock.diverging or clock.env_steps == self._saved_steps:
            return
        self._unless_in_use(self._write_best, run)
        self._write_last(run)
        log.warning(f"The run is saved at {clock.env_steps:,} steps, its last whole batch.")

    def _unless_in_use(self, write: Callable[[Run], None], run: Run, must: bool = False) -> None:
        try:
            write(run)
        except FileInUse as error:
            if must:
                raise
            log.warning(f"{error} The run goes on, and saves again later.")
            self._last_at = time.monotonic()
            self._best_at = self._last_at + self.seconds

    def _write_last(self, run: Run) -> None:
        is_doubtful = self._store.session.hook_failed or self.clock.diverging
        if is_doubtful and (earlier := self._store.read(run.last_checkpoint)):
            self._store.write(run.numbered_checkpoint(earlier["env_steps"]), earlier)
        self.trainer.save_checkpoint(run.last_checkpoint)
        self._last_at, self.last_model_path = time.monotonic(), str(run.last_checkpoint)
        self._saved_steps = self.clock.env_steps
        self._tell_loggers()

    def _look_for_a_best(self, row: Row) -> None:
        for env_steps, columns, snapshot in self._scores:
            self._consider(row if env_steps == row.get("env_steps") else columns, snapshot)
        is_scored = any(env_steps == row.get("env_steps") for env_steps, *_ in self._scores)
        if not is_scored and self.monitor in row:  # the scored weights may be averaged ones
            self._consider(row, None)

    def _consider(self, row: Row, scored: dict[str, Any] | None) -> None:
        snapshot = dict(scored or {})
        envs = snapshot.get("envs") or self.trainer.datamodule.for_evaluation()
        self.current_score = score = row.get(str(self.monitor), self.current_score)
        if self._best.accepts(row, envs, snapshot.pop(EPISODES, None)):
            self.best_model_score = score
            chosen: dict[str, Any] = {"score": {self.monitor: score}, "score_mode": self.mode}
            chosen["selection"] = self._best.state_dict()
            self._unwritten_best = (snapshot or self._store.session.state.snapshot()) | chosen
            self.best_steps = self._unwritten_best["env_steps"]

    def _write_best(self, run: Run) -> None:
        if self._unwritten_best is not None:
            self._store.write(run.best_checkpoint, self._unwritten_best)
            self._unwritten_best, self._best_at = None, time.monotonic()
            self.best_model_path = str(run.best_checkpoint)

    def _set_other_best_aside(self) -> None:
        """At once, or `load` would give it until the next score."""
        run, best, self._other_best = self._store.run, self._other_best, None
        if run is None or best is None:
            return
        names = (f"best-at-{best['env_steps']}{f'-{n}' * (n > 1)}.ckpt" for n in count(1))
        aside = next(x for x in map(run.best_checkpoint.with_name, names) if not x.exists())
        with writing(aside), suppress(FileNotFoundError):  # a plugin may keep its files anywhere
            run.best_checkpoint.rename(aside)
        log.info(f"The best starts afresh, since its task or its column is new. See {aside}")

    def _tell_loggers(self) -> None:
        # A logger may remember only one such callback, and then it should be the user's.
        if self.trainer.is_global_zero and not any(
            isinstance(callback, ModelCheckpoint) for callback in self.trainer.callbacks
        ):
            for logger in self.trainer.loggers:
                logger.after_save_checkpoint(self)

    def _resume_best(self) -> None:
        """Read the scores from best.ckpt, which may be newer than the resumed checkpoint."""
        run = self._store.run
        try:
            best = run and self._store.read(run.best_checkpoint)
        except CorruptCheckpoint as error:
            raise InputError(f"{error}. Move it away to resume without it.") from None
        if not (run and best):
            return
        is_by_it = self.monitor in best.get("score", {}) and best["score_mode"] == self.mode
        keys = task.OF_AN_EVALUATION if is_eval_column(str(self.monitor)) else task.OF_A_COLUMN
        now = self._store.session.state.origin()
        if is_by_it and not task.change_of_task(task.changes_between(best, now), keys):
            self._best.load_state_dict(best["selection"])
            self.best_model_path = str(run.best_checkpoint)
            self.best_model_score, self.best_steps = best["score"][self.monitor], best["env_steps"]
        else:
            self._other_best = best
