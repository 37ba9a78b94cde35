"""One run of a search in a worker: starting it, watching its scores, and its outcome."""

import errno
import math
import os
import re
import tempfile
import time
from typing import Any

from filelock import BaseFileLock

from lit_rl.experiments.pool import Worker, log_of, steps_so_far
from lit_rl.experiments.search.plan import Task
from lit_rl.experiments.search.study import SECONDS_BETWEEN_HEARTBEATS, Outcome, Study
from lit_rl.policy.metrics_file import read_metrics
from lit_rl.policy.run_folder import planned_steps
from lit_rl.trainer.runs.health import success_column
from lit_rl.utils.constraint_columns import describe, excess, latest_costs, limits_of
from lit_rl.utils.errors import InputError, RunError, suggestion
from lit_rl.utils.files import write_atomically
from lit_rl.utils.secrets import masked

_CHECKS_PER_RUN = 12  # pruning checks, for an objective that every row has
_LAUNCHES_WITHOUT_PROGRESS = 3
_OF_DISKS = [os.strerror(getattr(errno, x)) for x in ("ENOSPC", "EDQUOT", "EFBIG", "EIO", "ESTALE")]
# An error may come from a worker's env or rank as text, so text is all that we can go by.
_OUT_OF_MEMORY_OR_KILLED = re.compile(
    r"MemoryError|out of memory|allocate memory|bad_alloc|Too many open files"
    r"|A signal stopped it|status -(1|2|9|15)\b|SIGKILL|rank has died"
)
_PROBE_BYTES = 1_000_000


def is_disk_fault(error: str) -> bool:
    return any(text in error for text in _OF_DISKS)


class Interrupted(Exception):
    """The machine has ended the run, which stays open."""


class Attempt:
    """A run that crashes is resumed once in a new process, in case the old one was the cause."""

    def __init__(
        self, task: Task, claim: BaseFileLock, worker: Worker, config: Any, objective: str
    ) -> None:
        self.task, self.claim, self._worker = task, claim, worker
        self._config, self._objective = config, objective
        self._total_steps = steps = planned_steps(config)
        self._is_evaluated = objective.startswith("eval_")
        self._interval = config["eval_every"] if self._is_evaluated else steps / _CHECKS_PER_RUN
        self.is_pruned = False
        self._first_error: str | None = None
        self._step, self._started = 0, time.monotonic()
        self._seen_at = self._started
        self._submit()

    def share_done(self) -> float:
        return min(1.0, steps_so_far(self.task.run) / self._total_steps)

    def poll(self, study: Study, may_prune: bool) -> Outcome | None:
        """None while it goes on."""
        reply = self._worker.reply()
        if self.task.is_trial:
            self._watch(study, may_prune, has_ended=reply is not None and reply.status == 0)
        if reply is None:
            return None
        seconds = time.monotonic() - self._started
        if reply.status and not self.is_pruned:
            error = masked(reply.error)
            is_of_machine = bool(_OUT_OF_MEMORY_OR_KILLED.search(error))
            self._check_disk(error)
            if self._first_error is not None and is_of_machine:
                self._leave_open(error)
            is_final = reply.status == 1 and not (
                reply.has_died or is_of_machine
            )  # it diverged, say
            if self._first_error is None and not is_final:
                self._first_error = error
                self._worker.close()
                self._submit()
                return None
            if reply.status == 2 and self.task.is_trial and self.task.number == 0:
                raise InputError(reply.error)  # the trial stays open, to resume after the fix
            return Outcome(None, error[:300], seconds)
        *_, (steps, score) = [(0, math.nan), *self._scores().items()]
        is_stale = self._is_evaluated and steps < steps_so_far(self.task.run)
        if is_stale and not self.is_pruned:  # an earlier evaluation is no final score
            error = self._first_error or f"It has no {self._objective} at its end."
            return Outcome(None, error[:300], seconds)
        if not math.isfinite(score):
            return Outcome(None, f"It gave {self._objective} no finite value.", seconds)
        limits = limits_of(self._config)
        costs = latest_costs(read_metrics(self.task.run.metrics_file)[1], limits)
        if excess(costs, limits) and not self.is_pruned:  # or breaking them would win
            return Outcome(
                None, f"It ended outside its limits: {describe(costs, limits)}.", seconds
            )
        return Outcome(score, "", seconds)

    def _submit(self) -> None:
        self._worker.submit("train", [self._config], log_of(self.task.run))

    def _check_disk(self, error: str) -> None:
        """A full disk may also have kept the run from telling why it failed. That is an OSError."""
        if is_disk_fault(error):
            raise RunError(f"{self.task.name} stays open: {error} Run it again to go on.")
        for folder in (self.task.run.dir.parent, None):
            with tempfile.TemporaryFile(dir=folder) as file:
                file.write(bytes(_PROBE_BYTES))
                file.flush()

    def _leave_open(self, error: str) -> None:
        """A fault of the machine is no score, unless the run's settings always bring one."""
        steps, file = f"{steps_so_far(self.task.run):.0f}", self.task.run.dir.with_suffix(".faults")
        places = [*(file.read_text().split() if file.exists() else []), steps]
        write_atomically(file, " ".join(places).encode())
        if places.count(steps) < _LAUNCHES_WITHOUT_PROGRESS:
            self._worker.close()
            raise Interrupted(error)

    def _watch(self, study: Study, may_prune: bool, has_ended: bool) -> None:
        if time.monotonic() > self._seen_at + SECONDS_BETWEEN_HEARTBEATS:
            self._seen_at = time.monotonic()
            study.show_life(self.task.number)
        step = int(steps_so_far(self.task.run) // self._interval)
        if self.is_pruned or not (step > self._step or has_ended):
            return
        self._step = step
        if not study.ranked():
            self._refuse_unknown_objective(has_ended)
        # From the latest row to the first, so that each step keeps its first score.
        scores = {int(at // self._interval): x for at, x in reversed(self._scores().items())}
        warm_up = math.ceil(self._total_steps / 3 / self._interval)
        is_behind = study.should_prune(self.task.number, scores, warm_up)
        # With limits, a trial may be behind only because the others break them.
        may_prune &= not limits_of(self._config)
        if is_behind and may_prune and self.share_done() < 1:
            self.is_pruned = True
            self._worker.interrupt()

    def _scores(self) -> dict[float, float]:
        rows = read_metrics(self.task.run.metrics_file)[1]
        return {row["env_steps"]: row[self._objective] for row in rows if self._objective in row}

    def _refuse_unknown_objective(self, has_ended: bool) -> None:
        """Some columns appear only after an update, a finished episode and an evaluation."""
        columns, rows = read_metrics(self.task.run.metrics_file)
        is_evaluated = "eval_return_mean" in columns or not self._config["eval_every"]
        has_all = rows and rows[-1]["updates"] and rows[-1]["episodes"] and is_evaluated
        is_info = "/" in self._objective  # an env may give a key only now and then
        if self._objective not in columns and (has_ended or (has_all and not is_info)):
            success = success_column(columns, "eval_") if "success" in self._objective else None
            hint = f" Did you mean {success}?" if success else suggestion(self._objective, columns)
            hint = hint or f" See {self.task.run.metrics_file}."
            raise InputError(
                f"The objective is {self._objective}, but no such column is logged.{hint}"
            )
