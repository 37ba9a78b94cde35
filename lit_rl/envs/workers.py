"""The back end for slow envs: worker processes with several envs each."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import psutil

from lit_rl.envs.batch import DESCRIBED, EnvBatch, Step
from lit_rl.envs.commands import Command
from lit_rl.envs.copies import check_alike
from lit_rl.envs.packing import pack, unpack_step
from lit_rl.envs.recipe import EnvRecipe
from lit_rl.envs.spaces.observations import concatenate
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.envs.worker import WorkersShare
from lit_rl.utils.errors import CannotRestore
from lit_rl.utils.processes.crowding import ENV_WORKERS
from lit_rl.utils.processes.helper import SECONDS_TO_START, Helper, Reply, close_all


class WorkerEnvs(EnvBatch):
    name = "gymnasium workers"
    _workers: list[Helper]

    def __init__(self, recipe: EnvRecipe, num_envs: int, count: int, timeout: float) -> None:
        count = min(count, num_envs)
        self.summary = f"stepped in {count} worker process{'es' * (count > 1)}"
        # The trainer has seeded this generator.
        self._start(recipe, num_envs, count, timeout, seed=int(np.random.randint(2**31)))
        self._wait_until_made()

    def reset(self, seeds: Sequence[int]) -> Arrays:
        return concatenate(self._call("reset", [(seeds[rows],) for rows in self._rows]))

    def step(self, samples: np.ndarray) -> Step:
        return self._joined(_results(self._step_shares(samples)))

    def command(self, command: Command) -> list[Any]:
        everyone = [(command,)] * len(self._workers)
        seconds = SECONDS_TO_START + self._timeout  # it may have to import
        return [x for results in self._call("command", everyone, seconds) for x in results]

    def state(self) -> dict[str, Any]:
        return {"workers": self._call("state", [()] * len(self._workers))}

    def restore(self, state: dict[str, Any]) -> None:
        saved = state["workers"]
        if len(saved) != len(self._workers):
            raise CannotRestore("the number of workers changed")
        steps = max(episode["steps"] for worker in saved for episode in worker["episodes"])
        self._call("restore", [(worker,) for worker in saved], self._timeout * (steps + 2))

    def close(self) -> None:
        workers, self._workers = self._workers, []
        close_all(workers)

    def _start(
        self, recipe: EnvRecipe, num_envs: int, count: int, timeout: float, seed: int
    ) -> None:
        self._recipe, self._seed = recipe.portable(), seed
        self.num_envs, self._timeout = num_envs, timeout
        self._rows = [
            slice(i * num_envs // count, (i + 1) * num_envs // count) for i in range(count)
        ]
        self._workers = []
        with self._closed_on_error():
            for rows in self._rows:
                self._workers.append(self._new_worker(rows))
            for worker, rows in zip(self._workers, self._rows, strict=True):
                worker.send(*self._first_message(rows))

    def _wait_until_made(self) -> None:
        with self._closed_on_error():
            replies = self._replies(SECONDS_TO_START + self._timeout, "while it made its envs")
            spaces = _results(replies)
            check_alike([found[:2] for found in spaces], "worker")
        vars(self).update(zip(DESCRIBED, spaces[0], strict=True))

    @contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _new_worker(self, rows: slice, spins: bool = False) -> Helper:
        last = rows.stop - 1
        envs = f"env {last}" if rows.start == last else f"envs {rows.start} to {last}"
        kind = "evaluation " if self._recipe.for_evaluation else ""
        helper = Helper(f"The worker of {kind}{envs}", spins)
        ENV_WORKERS[helper] = psutil.Process(helper.process.pid)
        return helper

    def _first_message(self, rows: slice) -> tuple[Any, ...]:
        return WorkersShare, self._recipe, rows, self._seed

    def _step_shares(self, samples: np.ndarray) -> list[Reply]:
        self._send_actions(samples, first=0)
        return self._receive_steps(first=0)

    def _send_actions(self, samples: np.ndarray, first: int) -> None:
        for worker, rows in zip(self._workers[first:], self._rows[first:], strict=True):
            worker.send("packed_step", pack(samples[rows]), has_code=False)

    def _receive_steps(self, first: int) -> list[Reply]:
        replies = [worker.receive(self._timeout, "in step") for worker in self._workers[first:]]
        return [(packed and unpack_step(packed), error) for packed, error in replies]

    def _joined(self, steps: list[Step]) -> Step:
        latest, reached, reward, terminated, truncated, infos, lost, *_ = zip(*steps, strict=True)
        final_info = {
            rows.start + index: info
            for rows, by_index in zip(self._rows, infos, strict=True)
            for index, info in by_index.items()
        }
        flat = np.concatenate(reward), np.concatenate(terminated), np.concatenate(truncated)
        life_lost = None if any(x is None for x in lost) else np.concatenate(lost)
        following = concatenate(reached)
        observation = concatenate(latest) if final_info else following
        goal_info = []
        if any(step.goal_info for step in steps):  # a worker that failed gives none
            goal_info = [x for step in steps for x in step.goal_info or [b""] * len(step.reward)]
        return Step(
            observation, following, *flat, final_info, life_lost, goal_info=tuple(goal_info)
        )

    def _call(self, method: str, arguments: list[Any], seconds: float | None = None) -> list[Any]:
        return _results(self._ask(method, arguments, seconds))

    def _ask(self, method: str, arguments: list[Any], seconds: float | None = None) -> list[Reply]:
        for worker, own in zip(self._workers, arguments, strict=True):
            worker.send(method, *own)
        return self._replies(seconds or self._timeout, f"in {method}")

    def _replies(self, seconds: float, task: str) -> list[Reply]:
        """Wait for every worker, so that no stale reply is taken for that of a later call."""
        return [worker.receive(seconds, task) for worker in self._workers]


def _results(replies: list[Reply]) -> list[Any]:
    for _, error in replies:
        if error is not None:
            raise error
    return [result for result, _ in replies]
