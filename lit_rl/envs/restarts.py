"""Fault tolerance: a worker that fails is replaced, and its episodes are truncated."""

import time
from collections import deque
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from lit_rl.envs.batch import check_finite
from lit_rl.envs.commands import Command
from lit_rl.envs.goal_info import has_goals
from lit_rl.envs.spaces.observations import concatenate, stack
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.envs.step import End, Step, joined
from lit_rl.envs.worker import WorkersShare
from lit_rl.envs.workers import WorkerEnvs
from lit_rl.utils.errors import CannotRestore, InputError, RunError
from lit_rl.utils.notices import log
from lit_rl.utils.processes.helper import SECONDS_TO_START, close_all

MOST_FAILURES, WITHIN_STEPS = 10, 200  # per worker; more frequent failures end the run
_LOGGED_FAILURES = 3


class RestartingWorkers(WorkerEnvs):
    """A failure is an exception, a death, a time-out, or a number that is not finite."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.summary += ", which restart if they fail"
        self._steps = self._failures = 0
        self._failed_at = [deque[int](maxlen=MOST_FAILURES) for _ in self.rows]
        self._latest: list[Arrays] = []  # each worker's observations
        self._commands: list[Command] = []  # sent again, in order, to a restarted worker

    def reset(self, seeds: Sequence[int]) -> Arrays:
        replies = self._ask("reset", [[seeds[rows]] for rows in self.rows])
        self._latest = [
            found if error is None else self._restart(index, error, seeds[self.rows[index]])
            for index, (found, error) in enumerate(replies)
        ]
        return concatenate(self._latest)

    def step(self, samples: np.ndarray) -> Step:
        self._steps += 1
        steps, failed = [], np.zeros(self.num_envs, bool)
        for index, (share, error) in enumerate(self._step_shares(samples)):
            if error := error or _non_finite(step := joined([share], self.form)):
                step, failed[self.rows[index]] = self._cut_short(index, error), True
            steps.append(step)
        self._latest = [step.observation for step in steps]
        return joined([x.for_a_pipe() for x in steps], self.form)._replace(failed=failed)

    def command(self, command: Command) -> list[Any]:
        replies, results = self._command_shares(command), list[Any]()
        for worker, rows, (found, error) in zip(self._workers, self.rows, replies, strict=True):
            if error is not None and worker.process.poll() is None:  # a dead one gets it on restart
                raise error
            results += found or [None] * (rows.stop - rows.start)
        if command.is_setting:  # only its latest value matters, whereas method calls may add up
            self._commands = [x for x in self._commands if x.name != command.name]
        self._commands.append(command)
        return results

    def state(self) -> dict[str, Any]:
        try:
            return super().state()
        except RunError:  # a worker died between steps; the next step restarts it
            return {"workers": None}

    def restore(self, state: dict[str, Any]) -> None:
        if state["workers"] is None:
            raise CannotRestore("a worker had died")
        try:
            super().restore(state)
        except RunError:
            raise CannotRestore("a worker failed while it replayed its episodes") from None
        self._latest = [
            stack([episode["observation"] for episode in worker["episodes"]])
            for worker in state["workers"]
        ]

    def _cut_short(self, index: int, error: Exception) -> Step:
        """Restart the worker, and return a step with zero reward that truncates its episodes."""
        count, before = len(range(self.num_envs)[self.rows[index]]), self._latest[index]
        first = self._restart(index, error, _new_seeds(count))
        ends = {row: End(False, True, {}) for row in range(count)}
        goal_info = (b"",) * count if has_goals(self.observation_space) else ()
        info: list[Any] = [{}] * count * self._recipe.reports_info
        return Step(before, first, (0.0,) * count, ends, [False] * count, goal_info, info)

    def _restart(self, index: int, error: Exception | None, seeds: Sequence[int]) -> Arrays:
        """Replace the worker, and return the new one's first observations."""
        waits = chain([0.0], (self._timeout / 2**x for x in range(MOST_FAILURES - 2, 0, -1)))
        while error is not None:
            self._count(index, error)
            time.sleep(next(waits, 0))  # a simulator's server may need time to come back
            close_all([self._workers[index]], seconds=1)
            self._workers[index] = worker = self._new_worker(self.rows[index])
            start: Any = WorkersShare, self._recipe, self.rows[index], self._seed
            for message in (start, *(("command", x) for x in self._commands), ("reset", seeds)):
                worker.send(*message)
                found, error = worker.receive(SECONDS_TO_START + self._timeout, "in a restart")
                if error is not None:  # the seeds may be the cause, so try new ones
                    error, seeds = RunError(str(error)), _new_seeds(len(seeds))
                    break
        return found

    def _count(self, index: int, error: Exception) -> None:
        if not isinstance(error, RunError):  # a restart can't fix bad input
            raise error
        times, name = self._failed_at[index], self._workers[index].name
        times.append(self._steps)
        if len(times) == MOST_FAILURES and times[-1] - times[0] < WITHIN_STEPS:
            raise RunError(
                f"{name} has failed {MOST_FAILURES} times within {WITHIN_STEPS} steps, "
                f"which is too often to go on. {error}"
            )
        self._failures += 1
        if self._failures <= _LOGGED_FAILURES:
            rest = " Later failures are only counted." * (self._failures == _LOGGED_FAILURES)
            log.warning(f"{name} restarts.{rest} {str(error).strip().splitlines()[-1]}")


def _non_finite(step: Step) -> RunError | None:
    try:
        for arrays in (step.next_observation, step.observation | {"reward": step.reward}):
            check_finite(arrays, "of the worker")
    except InputError as error:
        return RunError(str(error).partition(": ")[2])
    return None


def _new_seeds(count: int) -> list[int]:
    return np.random.randint(2**31, size=count).tolist()  # the caller has seeded this generator
