"""The back ends `workers` and `split`: each of several processes steps a share of the envs."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, Self

import numpy as np
import psutil

from lit_rl.envs.batch import EnvBatch
from lit_rl.envs.commands import Command
from lit_rl.envs.copies import check_alike
from lit_rl.envs.recipe import EnvRecipe
from lit_rl.envs.spaces.observations import concatenate
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.envs.step import Form, Step, joined
from lit_rl.envs.worker import Share, WorkersShare
from lit_rl.utils.errors import CannotRestore
from lit_rl.utils.processes.crowding import ENV_WORKERS
from lit_rl.utils.processes.helper import SECONDS_TO_START, Helper, Reply, close_all


class WorkerEnvs(EnvBatch):
    """The workers start in the background. Call `wait_until_made` before anything else.

    With `is_split`, this process steps the first share while the workers step theirs. They then
    stay awake between steps, which suits fast envs.
    """

    form: Form | None

    def __init__(
        self,
        recipe: EnvRecipe,
        num_envs: int,
        workers: int,
        timeout: float,
        seed: int,
        is_split: bool = False,
    ) -> None:
        self._recipe, self._timeout, self._seed = recipe.portable(), timeout, seed
        self.num_envs, self._is_split, self._is_made = num_envs, is_split, False
        shares = min(workers + is_split, num_envs)
        edges = [index * num_envs // shares for index in range(shares + 1)]
        self.rows = [slice(*pair) for pair in pairwise(edges)]  # of each share
        if is_split:
            self.name, self._rows_of_workers = "gymnasium split", self.rows[1:]
            self.summary = "stepped in this process" + f" and {shares - 1} more" * (shares > 1)
        else:
            self.name, self._rows_of_workers = "gymnasium workers", self.rows
            self.summary = f"stepped in {shares} worker process{'es' * (shares > 1)}"
        self.own_seconds = 0.0  # the time that this process has spent in its own envs
        self._own: Share | None = None
        self._workers: list[Helper] = []
        with self._closed_on_error():
            for rows in self._rows_of_workers:
                self._workers.append(self._new_worker(rows))
            for worker, rows in zip(self._workers, self._rows_of_workers, strict=True):
                worker.send(WorkersShare, self._recipe, rows, seed)

    def is_made(self) -> bool:
        """Use this in place of `wait_until_made`, to do other work while the workers start."""
        if not self._is_made and all(worker.is_ready() for worker in self._workers):
            self.wait_until_made()
        return self._is_made

    def wait_until_made(self) -> Self:
        with self._closed_on_error():
            self._own = Share(self._recipe, self.rows[0]) if self._is_split else None
            replies = self._own_reply("describe")
            replies += self._replies(SECONDS_TO_START + self._timeout, "while it made its envs")
            described = _results(replies)
            check_alike([(x["observation_space"], x["action_space"]) for x in described], "worker")
        vars(self).update(described[0])
        self._is_made = True
        return self

    def reset(self, seeds: Sequence[int]) -> Arrays:
        return concatenate(_results(self._ask("reset", [[seeds[rows]] for rows in self.rows])))

    def step(self, samples: np.ndarray) -> Step:
        return joined(_results(self._step_shares(samples)), self.form)

    def command(self, command: Command) -> list[Any]:
        return [x for results in _results(self._command_shares(command)) for x in results]

    def state(self) -> dict[str, Any]:
        return {"workers": _results(self._ask("state", [[]] * len(self.rows)))}

    def restore(self, state: dict[str, Any]) -> None:
        saved = state["workers"]
        if len(saved) != len(self.rows):
            raise CannotRestore("the number of workers changed")
        steps = max(episode["steps"] for share in saved for episode in share["episodes"])
        _results(self._ask("restore", [[share] for share in saved], self._timeout * (steps + 2)))

    def close(self) -> None:
        workers, self._workers = self._workers, []
        close_all(workers)
        if self._own is not None:
            self._own.close()

    @contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _new_worker(self, rows: slice) -> Helper:
        last = rows.stop - 1
        envs = f"env {last}" if rows.start == last else f"envs {rows.start} to {last}"
        kind = "evaluation " if self._recipe.for_evaluation else ""
        helper = Helper(f"The worker of {kind}{envs}", spins=self._is_split)
        ENV_WORKERS[helper] = psutil.Process(helper.process.pid)
        return helper

    def _step_shares(self, samples: np.ndarray) -> list[Reply]:
        samples = samples.astype(np.float32, copy=False)
        for worker, rows in zip(self._workers, self._rows_of_workers, strict=True):
            worker.send("step_on", samples[rows].tobytes(), has_code=False)
        own = self._own_reply("step_on", samples[self.rows[0]].tobytes())
        return own + self._replies(self._timeout, "in step")

    def _command_shares(self, command: Command) -> list[Reply]:
        seconds = SECONDS_TO_START + self._timeout  # a worker may have to import what it is sent
        return self._ask("command", [[command]] * len(self.rows), seconds)

    def _ask(self, method: str, arguments: list[Any], seconds: float | None = None) -> list[Reply]:
        """Call a method of each share, with that share's arguments."""
        of_workers = arguments[1:] if self._is_split else arguments
        for worker, given in zip(self._workers, of_workers, strict=True):
            worker.send(method, *given)
        own = self._own_reply(method, *arguments[0])
        return own + self._replies(seconds or self._timeout, f"in {method}")

    def _own_reply(self, method: str, *arguments: Any) -> list[Any]:
        """The reply of this process's share, if it has one."""
        if self._own is None:
            return []
        started = time.perf_counter()
        try:
            return [(getattr(self._own, method)(*arguments), None)]
        except (Exception, SystemExit) as error:  # raised once the workers have replied
            return [(None, error)]
        finally:
            self.own_seconds += time.perf_counter() - started

    def _replies(self, seconds: float, task: str) -> list[Reply]:
        """Wait for every worker, so that no stale reply is taken for that of a later call."""
        return [worker.receive(seconds, task) for worker in self._workers]


def _results(replies: list[Reply]) -> list[Any]:
    for _, error in replies:
        if error is not None:
            raise error
    return [result for result, _ in replies]
