"""The back end for slow envs: worker processes with several envs each."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lit_rl.envs.batch import EnvBatch, Step
from lit_rl.envs.commands import Command
from lit_rl.envs.copies import check_alike
from lit_rl.envs.recipe import EnvRecipe
from lit_rl.envs.worker import WorkersShare
from lit_rl.errors import CannotRestore
from lit_rl.processes.helper import SECONDS_TO_START, Helper, close_all
from lit_rl.spaces.observations import concatenate
from lit_rl.spaces.parts import Arrays


class WorkerEnvs(EnvBatch):
    name = "gymnasium workers"

    def __init__(self, recipe: EnvRecipe, num_envs: int, count: int, timeout: float) -> None:
        self._recipe, count = recipe.portable(), min(count, num_envs)
        self.num_envs, self._timeout = num_envs, timeout
        self.summary = f"stepped in {count} worker process{'es' * (count > 1)}"
        self._rows = [
            slice(i * num_envs // count, (i + 1) * num_envs // count) for i in range(count)
        ]
        self._workers: list[Helper] = []
        try:
            for rows in self._rows:
                self._workers.append(self._new_worker(rows))
            self._seed = int(np.random.randint(2**31))  # the trainer has seeded this generator
            shares = [self._first_message(rows)[1:] for rows in self._rows]
            spaces = self._call(WorkersShare, shares, seconds=SECONDS_TO_START + timeout)
            check_alike([found[:2] for found in spaces], "worker")
        except BaseException:
            self.close()
            raise
        self.observation_space, self.action_space, self.stacked_frames, self.warnings = spaces[0]

    def reset(self, seeds: Sequence[int]) -> Arrays:
        return concatenate(self._call("reset", [(seeds[rows],) for rows in self._rows]))

    def step(self, samples: np.ndarray) -> Step:
        return self._joined(self._call("step", self._shares_of(samples)))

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

    def _new_worker(self, rows: slice) -> Helper:
        last = rows.stop - 1
        envs = f"env {last}" if rows.start == last else f"envs {rows.start} to {last}"
        return Helper(f"The worker of {envs}")

    def _first_message(self, rows: slice) -> tuple[Any, ...]:
        return WorkersShare, self._recipe, rows, self._seed

    def _shares_of(self, samples: np.ndarray) -> list[tuple[np.ndarray]]:
        return [(samples[rows],) for rows in self._rows]

    def _joined(self, steps: list[Step]) -> Step:
        latest, reached, reward, terminated, truncated, infos, lost, _ = zip(*steps, strict=True)
        final_info = {
            rows.start + index: info
            for rows, by_index in zip(self._rows, infos, strict=True)
            for index, info in by_index.items()
        }
        flat = np.concatenate(reward), np.concatenate(terminated), np.concatenate(truncated)
        life_lost = None if any(x is None for x in lost) else np.concatenate(lost)
        return Step(concatenate(latest), concatenate(reached), *flat, final_info, life_lost)

    def _call(self, method: Any, arguments: list[Any], seconds: float | None = None) -> list[Any]:
        replies = self._ask(method, arguments, seconds)
        for _, error in replies:
            if error is not None:
                raise error
        return [result for result, _ in replies]

    def _ask(
        self, method: Any, arguments: list[Any], seconds: float | None = None
    ) -> list[tuple[Any, Exception | None]]:
        """Hears every worker out, so that no reply is left to answer a later call."""
        for worker, own in zip(self._workers, arguments, strict=True):
            worker.send(method, *own)
        task = f"in {method}" if isinstance(method, str) else "while it made its envs"
        return [worker.receive(seconds or self._timeout, task) for worker in self._workers]
