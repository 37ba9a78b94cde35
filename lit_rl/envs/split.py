"""The back end for fast envs: this process steps some of them, and workers step the rest."""

import time
from typing import Any

import numpy as np

from lit_rl.envs.in_process import InProcessEnvs
from lit_rl.envs.recipe import EnvRecipe, NotGymnasium
from lit_rl.envs.worker import ONLY_SINGLE_ENVS
from lit_rl.envs.workers import WorkerEnvs
from lit_rl.utils.errors import InputError
from lit_rl.utils.processes.helper import Helper, Reply


class SplitEnvs(WorkerEnvs):
    name = "gymnasium split"

    def __init__(self, recipe: EnvRecipe, num_envs: int, workers: int, timeout: float) -> None:
        self._begin(recipe, num_envs, workers, timeout, seed=int(np.random.randint(2**31)))
        self._wait_until_made()

    def close(self) -> None:
        self._workers = [worker for worker in self._workers if isinstance(worker, Helper)]
        super().close()
        self._own.close()

    def _begin(
        self, recipe: EnvRecipe, num_envs: int, workers: int, timeout: float, seed: int
    ) -> None:
        workers, self._own = min(workers, num_envs - 1), _OwnShare()
        self.summary = "stepped in this process" + f" and {workers} more" * (workers > 0)
        self._start(recipe, num_envs, workers + 1, timeout, seed)

    def _step_shares(self, samples: np.ndarray) -> list[Reply]:
        self._send_actions(samples, first=1)
        self._own.send("step", samples[self._rows[0]])
        return [self._own.receive(), *self._receive_steps(first=1)]

    def _new_worker(self, rows: slice, spins: bool = True) -> Any:
        return self._own if rows.start == 0 else super()._new_worker(rows, spins)


class _OwnShare:
    """This process's envs, with a worker's interface.

    The call runs in `receive` and not in `send`, so that it overlaps with the workers' calls.
    """

    def __init__(self) -> None:
        self._envs: InProcessEnvs | None = None
        self.seconds = 0.0  # the duration of the last call

    def send(self, method: Any, *arguments: Any) -> None:
        self._call = method, arguments

    def receive(self, *_: Any) -> Reply:
        (method, arguments), started = self._call, time.perf_counter()
        try:
            if self._envs is not None:
                return getattr(self._envs, method)(*arguments), None
            recipe, rows, _ = arguments
            self._envs = InProcessEnvs(recipe, rows.stop)
            return self._envs.describe(), None
        except NotGymnasium:
            return None, InputError(ONLY_SINGLE_ENVS)
        except (Exception, SystemExit) as error:  # raised after all workers have replied
            return None, error  # type: ignore[return-value]
        finally:
            self.seconds = time.perf_counter() - started

    def close(self) -> None:
        if self._envs is not None:
            self._envs.close()


class SpareEnvs(SplitEnvs):
    """Workers that start in the background, take over running episodes, and can hand them back."""

    def __init__(self, recipe: EnvRecipe, num_envs: int, workers: int, timeout: float) -> None:
        self._begin(recipe, num_envs, workers, timeout, seed=0)
        self._is_made = False

    @property
    def seconds_alone(self) -> float:
        """The estimated time of the last step, had this process stepped all the envs."""
        return self._own.seconds * self.num_envs / self._rows[0].stop

    def is_ready(self) -> bool:
        if not self._is_made and all(worker.is_ready() for worker in self._workers[1:]):
            self._wait_until_made()
            self._is_made = True
        return self._is_made

    def state(self) -> dict[str, Any]:
        return {"episodes": [x for share in super().state()["workers"] for x in share["episodes"]]}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore({"workers": [{"episodes": state["episodes"][x]} for x in self._rows]})
