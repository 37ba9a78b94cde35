"""Which run comes next: a trial, a finalist on another seed, or a seed of the final test.

The plan depends only on the study, so all workers agree on it, also after a resume.
"""

import math
import random
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from filelock import BaseFileLock, FileLock, Timeout
from optuna.trial import TrialState

from lit_rl.experiments.groups import TEST_RUNS
from lit_rl.experiments.pool import log_of
from lit_rl.experiments.search.study import Study, outcome_of
from lit_rl.policy.run_folder import Run
from lit_rl.trainer.runs.lock import is_locked

_FURTHER_SEEDS = 2  # of each finalist
# Offsets from the config's seed. A trial's offset is its number, so the three ranges are disjoint.
_FINALIST_SEEDS, _TEST_SEEDS = 100_000, 200_000


class Options(NamedTuple):
    """The arguments of `tune` that may change when it is run again."""

    trials: int
    minutes: float | None
    jobs: int  # 0 until it is known how many fit on the cores
    sampler: str
    prune: bool
    finalists: int
    test_seeds: int


class Task(NamedTuple):
    number: int  # of the trial whose settings it has
    seed: int
    run: Run
    is_trial: bool

    @property
    def name(self) -> str:
        return f"Trial {self.number}" + f" on seed {self.seed}" * (not self.is_trial)


class Plan:
    """`start` has the config's own settings, by dotted keys."""

    def __init__(self, study: Study, folder: Path, options: Options, start: dict[str, Any]) -> None:
        self.study, self.options, self.folder, self.start = study, options, folder, start
        self._seed = seed = start["seed_everything"]
        self.finalist_seeds = [seed + _FINALIST_SEEDS + x for x in range(_FURTHER_SEEDS)]
        self.test_seeds = [seed + _TEST_SEEDS + x for x in range(options.test_seeds)]
        self._limits = [options.trials, options.minutes]
        self.postponed: set[Task] = set()  # until the next launch

    def take(self, seconds_left: float) -> tuple[Task, BaseFileLock] | None:
        """Claim a task that no other worker has, and return it with its lock."""
        for task in (x for x in self._tasks(seconds_left) if x not in self.postponed):
            task.run.dir.parent.mkdir(parents=True, exist_ok=True)
            claim = FileLock(task.run.dir.with_name(f".{task.run.dir.name}.claim"))
            try:
                claim.acquire(timeout=0)
            except Timeout:
                continue
            # A killed search may still be saving this run, or a live one may just have finished it.
            if is_locked(task.run) or self._is_over(task):
                claim.release()
                continue
            if task.is_trial:
                self.study.choose(task.number, self.options.sampler, self._seed, self.start)
            return task, claim
        return None

    @property
    def is_searching(self) -> bool:
        return len(self.study.trials()) < self.options.trials and not self.is_closed

    @property
    def is_closed(self) -> bool:
        """Whether the search ended early, to leave time for the later stages."""
        return self.study.is_search_closed(self._limits)

    def finalists(self) -> list[int] | None:
        """None until every trial has ended."""
        if self.is_searching or self.study.trials(TrialState.RUNNING):
            return None
        return [trial.number for trial in self.study.ranked()[: self.options.finalists]]

    def finalist_scores(self, number: int) -> list[float]:
        """The search's own score, and then those on the further seeds."""
        return [self.study.trials()[number].values[0], *self.scores(number, self.finalist_seeds)]

    def winner(self) -> int | None:
        finalists = self.finalists()
        if not finalists or any(self._finalist_tasks(finalists)):
            return None

        def merit(number: int) -> tuple[int, float]:
            failures = self.failures(number, self.finalist_seeds)
            return -failures, self.study.sign * fmean(self.finalist_scores(number))

        return max(finalists, key=merit)

    def scores(self, number: int, seeds: list[int]) -> list[float]:
        """A failed run counts as the worst run of the whole study."""
        found = [outcome.score for outcome in self.study.outcomes(number, seeds).values()]
        return [self.study.worst_score() if score is None else score for score in found]

    def failures(self, number: int, seeds: list[int]) -> int:
        return sum(outcome.score is None for outcome in self.study.outcomes(number, seeds).values())

    @property
    def is_finished(self) -> bool:
        if self.finalists() == []:
            return True
        return (winner := self.winner()) is not None and not any(self._test_tasks(0, winner))

    def share_done(self) -> float:
        if self.is_finished:
            return 1.0
        options, study = self.options, self.study
        ended = sum(trial.state.is_finished() for trial in study.trials())
        ended += sum(len(study.outcomes(x, self.finalist_seeds)) for x in self.finalists() or [])
        ended += sum(len(study.outcomes(x, self.test_seeds)) for x in {0, self.winner() or 0})
        return ended / (
            options.trials + _FURTHER_SEEDS * options.finalists + 2 * options.test_seeds
        )

    def _tasks(self, seconds_left: float) -> Iterator[Task]:
        for trial in self.study.trials(TrialState.RUNNING):
            task = self._trial_task(trial.number)
            if log_of(task.run).exists() or self.study.is_abandoned(trial):
                yield task
        if self.is_searching and seconds_left < self._seconds_to_reserve():
            self.study.close_search(self._limits)
        if self.is_searching:
            yield self._trial_task(self.study.ask())
        elif self.study.ranked():
            finalists = self._finalist_tasks(self.finalists() or [])
            for tasks in map(list, (finalists, self._test_tasks(0, self.winner() or 0))):
                # Shuffled, because machines that share no folder can't see each other's claims.
                yield from random.Random().sample(tasks, len(tasks))

    def _trial_task(self, number: int) -> Task:
        return Task(number, self._seed + number, Run(self.folder / "trials" / str(number)), True)

    def _finalist_tasks(self, finalists: list[int]) -> Iterator[Task]:
        for number in finalists if len(finalists) > 1 else []:
            yield from self._missing("finalists", number, self.finalist_seeds)

    def _test_tasks(self, *numbers: int) -> Iterator[Task]:
        for number in dict.fromkeys(numbers):
            yield from self._missing(TEST_RUNS, number, self.test_seeds)

    def _missing(self, stage: str, number: int, seeds: list[int]) -> Iterator[Task]:
        done, folder = self.study.outcomes(number, seeds), self.folder / stage / f"trial-{number}"
        return (Task(number, x, Run(folder / f"seed-{x}"), False) for x in seeds if x not in done)

    def _is_over(self, task: Task) -> bool:
        if task.is_trial:
            return self.study.trials()[task.number].state.is_finished()
        return bool(self.study.outcomes(task.number, [task.seed]))

    def _seconds_to_reserve(self) -> float:
        """The time to reserve for one more trial and the later stages; at most half the budget."""
        options, ranked = self.options, self.study.ranked()
        if options.minutes is None or not ranked:
            return 0
        finalists = [outcome_of(x).seconds for x in ranked[: options.finalists]]
        start = outcome_of(self.study.trials()[0]).seconds
        stages = [
            (1, max(outcome_of(x).seconds for x in ranked)),
            (_FURTHER_SEEDS * len(finalists), fmean(finalists)),
            (2 * options.test_seeds, (start + max(finalists)) / 2),
        ]
        needed = sum(math.ceil(runs / options.jobs) * seconds for runs, seconds in stages)
        return min(1.15 * needed, 30 * options.minutes)
