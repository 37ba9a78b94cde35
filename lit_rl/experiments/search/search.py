"""Keeping this machine's workers busy with a plan, and its folder up to date."""

import json
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from filelock import FileLock

from lit_rl.experiments.groups import text
from lit_rl.experiments.jobs import Progress
from lit_rl.experiments.search.attempt import Attempt, Interrupted
from lit_rl.experiments.search.plan import FURTHER_SEEDS, Plan
from lit_rl.experiments.search.space import with_settings
from lit_rl.experiments.search.study import Outcome
from lit_rl.experiments.search.summary import summarize
from lit_rl.experiments.studies import BEST, SUMMARY
from lit_rl.experiments.worker import Worker
from lit_rl.trainer.runs.changes import flat_settings
from lit_rl.utils.config_files import as_yaml
from lit_rl.utils.errors import RunError
from lit_rl.utils.files import write_atomically
from lit_rl.utils.notices import short_number
from lit_rl.utils.processes.cores import own_cores
from lit_rl.utils.processes.signals import Stopped, StopSignals

_MAX_FAILURES = 10  # while no trial has a score
_SECONDS_TO_SAVE = 60


class Search:
    """Runs a plan. `description` is the result of a worker's `describe` task for the config."""

    def __init__(
        self, plan: Plan, folder: Path, description: dict[str, Any], objective: str
    ) -> None:
        self._plan, self._study, self._folder = plan, plan.study, folder
        self._config, self._ranks = description["config"], description["ranks"]
        self._objective, self._secrets = objective, description["secrets"]
        self._interruption = ""  # the latest
        self._running: list[Attempt] = []
        self._failures: list[str] = []

    def run(self, workers: list[Worker], deadline: float) -> dict[str, Any]:
        """A signal makes the runs save and stop, and then raises as `Trainer.fit` does."""
        self._started, self._deadline = time.monotonic(), deadline
        with StopSignals() as signals, Progress(1) as self._progress:
            signals.defer()
            try:
                self._publish()
                while self._running or not self._plan.is_finished:
                    if signals.received:
                        self._say("Saving and stopping. Run it again to go on.")
                        raise Stopped(signals.received)
                    if time.monotonic() > deadline:
                        self._say("The time is up. Run it again to go on.")
                        break
                    self._turn(workers)
            finally:
                self._stop()
            if self._plan.is_finished and not self._study.ranked():
                self._give_up()
            self._progress.show(self._share_done(), self._status())
            return self._publish()

    def _turn(self, workers: list[Worker]) -> None:
        busy = [attempt.worker for attempt in self._running]
        idle = next((worker for worker in workers if worker not in busy), None)
        if idle and self._start_on(idle):
            return
        if self._interruption and not self._running:
            self._end_with_open_runs()
        time.sleep(0.5 if idle else 0.1)
        for attempt in list(self._running):
            try:
                if outcome := attempt.poll(self._study, self._plan.options.prune):
                    self._finish(attempt, outcome)
            except Interrupted as error:
                self._postpone(attempt, str(error))
        if self._progress.is_due():
            self._progress.show(self._share_done(), self._status())

    def _start_on(self, worker: Worker) -> bool:
        was_closed = self._plan.is_closed
        taken = self._plan.take(self._deadline - time.monotonic())
        if self._plan.is_closed and not was_closed:
            self._say(
                "No more trials start, because the remaining time is kept for the finalists and "
                "the test. Give more minutes to search further."
            )
        if taken is None:
            return False
        task, claim = taken
        cores = max(1, own_cores() // (self._plan.options.jobs * self._ranks))
        own = {"seed_everything": task.seed, "run_dir": str(task.run.dir)}
        config = with_settings(self._config, self._secrets)
        config = with_settings(config, self._study.settings_of(task.number) | own)
        config["threads"] = config["threads"] or cores
        self._running.append(Attempt(task, claim, worker, config, self._objective))
        return True

    def _finish(self, attempt: Attempt, outcome: Outcome) -> None:
        task = attempt.task
        if task.is_trial:
            self._study.tell(task.number, outcome, attempt.is_pruned)
        else:
            self._study.record(task.number, task.seed, outcome)
        self._running.remove(attempt)
        attempt.claim.release()
        if self._ranks > 1:  # Lightning starts the other ranks only once in a process
            attempt.worker.close()
        settings = self._study.settings_of(task.number) if task.is_trial else {}
        listed = "".join(f" --{key}={text(value)}" for key, value in settings.items())
        if outcome.score is None:
            self._failures.append(f"{outcome.failure} (see {task.beside('.log')})")
            self._say(f"{task.name} failed: {self._failures[-1]}")
        else:
            how = "was pruned at" if attempt.is_pruned else "scores"
            self._say(
                f"{task.name} {how} {short_number(outcome.score)}{':' * bool(listed)}{listed}"
            )
        self._publish()
        if len(self._failures) >= _MAX_FAILURES and not self._study.ranked():
            self._give_up()

    def _postpone(self, attempt: Attempt, error: str) -> None:
        self._running.remove(attempt)
        attempt.claim.release()
        self._plan.postponed.add(attempt.task)
        self._interruption = f"{attempt.task.name} stays open: {error[:300]}"
        self._say(self._interruption)
        if len(self._plan.postponed) >= _MAX_FAILURES:
            self._end_with_open_runs()

    def _end_with_open_runs(self) -> None:
        self._publish()
        raise RunError(
            f"{self._interruption} Run it again to go on, perhaps with fewer jobs. "
            "A run that gets no further in three launches counts as failed."
        )

    def _give_up(self) -> None:
        first = self._failures[0] if self._failures else f"see {self._folder / SUMMARY}"
        raise RunError(
            f"Every trial has failed. Fix the cause, and give a new run_dir. The first: {first}"
        )

    def _stop(self) -> None:
        """Stop the running attempts. Their trials stay open, for the next launch to resume."""
        with ExitStack() as stack:
            for attempt in self._running:
                attempt.worker.ask_to_stop()
                stack.callback(attempt.claim.release)
                stack.callback(attempt.worker.close, _SECONDS_TO_SAVE)
            self._running = []

    def _publish(self) -> dict[str, Any]:
        with FileLock(self._folder / ".summary.lock"):
            summary = summarize(self._plan, self._objective, flat_settings(self._config, whole=()))
            write_atomically(self._folder / SUMMARY, json.dumps(summary, indent=1).encode())
            best = as_yaml(with_settings(self._config, summary["settings"]))
            changes = "".join(f"#   {key}: {x!r}\n" for key, x in summary["settings"].items())
            header = f"# {summary['verdict']}\n{changes}"
            write_atomically(self._folder / BEST, (header + best).encode())
        return summary

    def _share_done(self) -> float:
        options, study = self._plan.options, self._study
        if self._plan.is_finished:
            return 1.0
        finalists, winner = self._plan.finalists() or [], self._plan.winner() or 0
        ended = sum(trial.state.is_finished() for trial in study.trials())
        ended += sum(len(study.outcomes(x, self._plan.finalist_seeds)) for x in finalists)
        ended += sum(len(study.outcomes(x, self._plan.test_seeds)) for x in {0, winner})
        runs = options.trials + FURTHER_SEEDS * options.finalists + 2 * options.test_seeds
        by_time = (time.monotonic() - self._started) / (self._deadline - self._started)
        return min(1.0, max(ended / runs, by_time))

    def _status(self) -> str:
        ended = sum(trial.state.is_finished() for trial in self._study.trials())
        fields = [f"trials ended: {ended}"]
        for trial in self._study.ranked()[:1]:
            fields.append(f"best {short_number(trial.values[0])}")
        fields += [f"{x.task.name.lower()}: {x.share_done():.0%}" for x in self._running]
        is_over = self._plan.is_finished or time.monotonic() > self._deadline
        is_waiting = not (self._running or is_over)
        return " | ".join(fields) + " | waiting for another worker" * is_waiting

    def _say(self, line: str) -> None:
        self._progress.write(line, file=sys.stderr)
