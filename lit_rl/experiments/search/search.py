"""Keeping this machine's workers busy with a plan, and its folder up to date."""

import time
from typing import Any

from lit_rl.experiments.groups import SUMMARY, text
from lit_rl.experiments.pool import Pool, Worker, gpus_for_a_run, log_of, say
from lit_rl.experiments.search.attempt import Attempt, Interrupted
from lit_rl.experiments.search.plan import Plan
from lit_rl.experiments.search.study import Outcome
from lit_rl.experiments.search.summary import publish
from lit_rl.utils.config_files import with_settings
from lit_rl.utils.errors import RunError
from lit_rl.utils.notices import short_number
from lit_rl.utils.processes.cores import own_cores

_MAX_FAILURES = 10  # while no trial has a score


class Search(Pool[Attempt]):
    """Runs a plan. `resolved` is what `Runner.resolve` says of the config."""

    seconds_to_close = 60

    def __init__(
        self, plan: Plan, resolved: dict[str, Any], objective: str, deadline: float
    ) -> None:
        super().__init__(plan.options.jobs, deadline)
        self._plan, self._study, self._objective = plan, plan.study, objective
        self._config, self._ranks = resolved["config"], resolved["ranks"]
        self._with_secrets = with_settings(self._config, resolved["secrets"])
        self._started = time.monotonic()
        self._interruption = ""  # the latest
        self._failures: list[str] = []

    def result(self) -> dict[str, Any]:
        """Search, and return the summary. Runs that are stopped stay open for the next launch."""
        self._publish()
        try:
            self.run()
        finally:
            for attempt in self.running.values():
                attempt.claim.release()
        if self._plan.is_finished and not self._study.ranked():
            self._give_up()
        return self._publish()

    def is_finished(self) -> bool:
        return self._plan.is_finished

    def start_on(self, worker: Worker) -> Attempt | None:
        was_closed = self._plan.is_closed
        taken = self._plan.take(self.deadline - time.monotonic())
        if self._plan.is_closed and not was_closed:
            say(
                "No more trials start, because the remaining time is kept for the finalists and "
                "the test. Give more minutes to search further."
            )
        if taken is None:
            if self._interruption and not self.running:
                self._end_with_open_runs()
            return None
        task, claim = taken
        own = {"seed_everything": task.seed, "run_dir": str(task.run.dir)}
        config = with_settings(self._with_secrets, self._study.settings_of(task.number) | own)
        cores = max(1, own_cores() // (len(self.workers) * self._ranks))
        config["threads"] = config["threads"] or cores
        self.give_gpus(worker, gpus_for_a_run(self._config, {}))
        return Attempt(task, claim, worker, config, self._objective)

    def poll(self, job: Attempt, worker: Worker) -> bool:
        try:
            if (outcome := job.poll(self._study, self._plan.options.prune)) is None:
                return False
            self._finish(job, outcome)
        except Interrupted as error:
            self._plan.postponed.add(job.task)
            self._interruption = f"{job.task.name} stays open: {str(error)[:300]}"
            say(self._interruption)
            if len(self._plan.postponed) >= _MAX_FAILURES:
                self._end_with_open_runs()
        job.claim.release()
        if self._ranks > 1:  # Lightning starts the other ranks only once in a process
            worker.close()
        return True

    def status(self) -> tuple[float, str]:
        ended = sum(trial.state.is_finished() for trial in self._study.trials())
        fields = [f"trials ended: {ended}"]
        fields += [f"best {short_number(x.values[0])}" for x in self._study.ranked()[:1]]
        fields += [f"{x.task.name.lower()}: {x.share_done():.0%}" for x in self.running.values()]
        by_time = (time.monotonic() - self._started) / max(1, self.deadline - self._started)
        if not (self.running or self._plan.is_finished or time.monotonic() > self.deadline):
            fields.append("waiting for another worker")
        return min(1.0, max(self._plan.share_done(), by_time)), " | ".join(fields)

    def _finish(self, attempt: Attempt, outcome: Outcome) -> None:
        task, flags = attempt.task, ""
        if task.is_trial:
            self._study.tell(task.number, outcome, attempt.is_pruned)
            settings = self._study.settings_of(task.number)
            flags = "".join(f" --{key}={text(value)}" for key, value in settings.items())
        else:
            self._study.record(task.number, task.seed, outcome)
        if outcome.score is None:
            self._failures.append(f"{outcome.failure} (see {log_of(task.run)})")
            say(f"{task.name} failed: {self._failures[-1]}")
        else:
            how = "was pruned at" if attempt.is_pruned else "scores"
            say(f"{task.name} {how} {short_number(outcome.score)}{':' * bool(flags)}{flags}")
        self._publish()
        if len(self._failures) >= _MAX_FAILURES and not self._study.ranked():
            self._give_up()

    def _end_with_open_runs(self) -> None:
        self._publish()
        raise RunError(
            f"{self._interruption} Run it again to go on, perhaps with fewer jobs. "
            "A run that gets no further in three launches counts as failed."
        )

    def _give_up(self) -> None:
        first = self._failures[0] if self._failures else f"see {self._plan.folder / SUMMARY}"
        raise RunError(
            f"Every trial has failed. Fix the cause, and give a new run_dir. The first: {first}"
        )

    def _publish(self) -> dict[str, Any]:
        return publish(self._plan, self._objective, self._config)
