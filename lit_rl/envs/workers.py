"""The back end for slow envs: worker processes with several envs each.

Workers are fresh interpreters and not `multiprocessing` children. So they don't import torch or
run the user's script again, and their envs may start processes of their own.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

import cloudpickle
import numpy as np

from lit_rl.envs.batch import CannotRestore, EnvBatch, Step
from lit_rl.envs.recipe import EnvRecipe
from lit_rl.errors import InputError, RunError, first_line
from lit_rl.spaces.observations import concatenate
from lit_rl.spaces.parts import Arrays

_SECONDS_TO_START = 120
_SECONDS_TO_CLOSE = 5


class _Worker:
    def __init__(self, rows: slice) -> None:
        self.rows = rows
        self.connection, theirs = Pipe()
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        with theirs:
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "lit_rl.envs.worker",
                    str(theirs.fileno()),
                    str(os.getpid()),
                ],
                env=environment | {"OMP_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def send(self, method: str, *arguments: Any) -> None:
        with suppress(OSError):  # if it has died, `receive` says so
            self.connection.send_bytes(cloudpickle.dumps((method, arguments)))

    def receive(self, seconds: float) -> tuple[Any, Exception | None]:
        name = f"The worker of envs {self.rows.start} to {self.rows.stop - 1}"
        deadline = time.monotonic() + seconds
        with suppress(EOFError, OSError):
            # An env's own child may hold the pipe open, so watch the process too.
            while (ready := self.connection.poll(0.2)) or self.process.poll() is None:
                if ready:
                    return self.connection.recv()
                if time.monotonic() > deadline:
                    raise RunError(f"{name} timed out after {seconds:g} s (data.step_timeout).")
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        raise RunError(f"{name} died, with exit status {self.process.returncode}.")


class WorkerEnvs(EnvBatch):
    name = "gymnasium workers"

    def __init__(self, recipe: EnvRecipe, num_envs: int, count: int, timeout: float) -> None:
        if os.name != "posix":
            raise InputError("data.backend workers needs Linux or macOS")
        recipe = recipe.portable()
        try:
            cloudpickle.dumps(recipe)
        except Exception as error:
            raise InputError(f"Can't send the env to a worker: {first_line(error)}") from None
        count = min(count, num_envs)
        self.num_envs, self._timeout = num_envs, timeout
        self.summary = f"stepped in {count} worker process{'es' * (count > 1)}"
        self._workers: list[_Worker] = []
        try:
            for index in range(count):
                rows = slice(index * num_envs // count, (index + 1) * num_envs // count)
                self._workers.append(_Worker(rows))
            seed = int(np.random.randint(2**31))  # the trainer has seeded this generator
            shares = [(recipe, worker.rows, seed) for worker in self._workers]
            spaces = self._call("open", shares, seconds=_SECONDS_TO_START + timeout)
        except BaseException:
            self.close()
            raise
        self.observation_space, self.action_space, self.stacked_frames = spaces[0]

    def reset(self, seeds: Sequence[int]) -> Arrays:
        return concatenate(self._call("reset", [(seeds[w.rows],) for w in self._workers]))

    def step(self, samples: np.ndarray) -> Step:
        steps = self._call("step", [(samples[worker.rows],) for worker in self._workers])
        latest, reached, reward, terminated, truncated, infos, lost = zip(*steps, strict=True)
        final_info = {
            worker.rows.start + index: info
            for worker, by_index in zip(self._workers, infos, strict=True)
            for index, info in by_index.items()
        }
        flat = np.concatenate(reward), np.concatenate(terminated), np.concatenate(truncated)
        life_lost = None if any(x is None for x in lost) else np.concatenate(lost)
        return Step(concatenate(latest), concatenate(reached), *flat, final_info, life_lost)

    def state(self) -> dict[str, Any]:
        return {"workers": self._call("state", [()] * len(self._workers))}

    def restore(self, state: dict[str, Any]) -> None:
        saved = state["workers"]
        if len(saved) != len(self._workers):
            raise CannotRestore("the number of workers changed")
        steps = max(episode["steps"] for worker in saved for episode in worker["episodes"])
        self._call("restore", [(worker,) for worker in saved], self._timeout * (steps + 2))

    def close(self) -> None:
        for worker in self._workers:
            worker.connection.close()
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        while self._workers:
            process = self._workers.pop().process
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _call(self, method: str, arguments: list[Any], seconds: float | None = None) -> list[Any]:
        for worker, own in zip(self._workers, arguments, strict=True):
            worker.send(method, *own)
        # Hear every worker out first, so that no reply is left to answer a later call.
        replies = [worker.receive(seconds or self._timeout) for worker in self._workers]
        for _, error in replies:
            if error is not None:
                raise error
        return [result for result, _ in replies]
