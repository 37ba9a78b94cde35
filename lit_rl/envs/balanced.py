"""Envs that move to worker processes while that is faster, and back when it is not.

An episode is moved by replaying its actions, as on a resume, and must reach exactly the same state.
Results therefore do not depend on when envs move, so timing can decide it.
"""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from lit_rl.envs.batch import EnvBatch
from lit_rl.envs.commands import Command
from lit_rl.envs.in_process import InProcessEnvs
from lit_rl.envs.recipe import EnvRecipe
from lit_rl.envs.self_contained import is_self_contained
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.envs.step import Step
from lit_rl.envs.workers import WorkerEnvs
from lit_rl.utils.errors import CannotRestore, InputError, RunError, first_line
from lit_rl.utils.notices import log

_MIN_SECONDS_PER_WORKER = 60e-6  # with less work in a step, a worker costs as much as it saves
_MOST_WORKERS = 15
_SECONDS_PER_CHECK = 0.05  # counts only the time spent in `step`
_CHECKS_BEFORE_RETURN = 8  # consecutive timing checks at which the workers saved no time
_SECONDS_BEFORE_RETRY = 10  # time spent in `step`; doubles after each return
_SECONDS_BEFORE_HINT = 10


class BalancedEnvs(EnvBatch):
    name = InProcessEnvs.name

    def __init__(self, home: InProcessEnvs, recipe: EnvRecipe, cores: int, timeout: float) -> None:
        self._home, self._recipe, self._cores, self._timeout = home, recipe, cores, timeout
        self._free_cores = cores
        self._spare: WorkerEnvs | None = None
        self._away: WorkerEnvs | None = None  # `_spare`, while it runs the episodes
        self._can_move = is_self_contained(recipe, home.first)
        self.num_envs = home.num_envs
        self.summary = home.summary + " (in more processes when that is faster)" * self._can_move
        vars(self).update(home.describe())
        self._steps, self._seconds = 0, 0.0  # since the last check
        self._idle_checks, self._pause = 0, _SECONDS_BEFORE_RETRY
        self._next_check = _SECONDS_PER_CHECK if self._can_move else _SECONDS_BEFORE_HINT

    def reset(self, seeds: Sequence[int]) -> Arrays:
        return (self._away or self._home).reset(seeds)

    def step(self, samples: np.ndarray) -> Step:
        if self._seconds >= self._next_check:
            self._look()
        started = time.perf_counter()
        step = (self._away or self._home).step(samples)
        self._seconds += time.perf_counter() - started
        self._steps += 1
        return step

    def command(self, command: Command) -> list[Any]:
        """A replay may not reproduce a command's effect, so the envs stop moving after one."""
        self._move_back()
        if self._away is None:
            self._stop_moving()
        self._next_check = math.inf
        return (self._away or self._home).command(command)

    def use_cores(self, free: int) -> None:
        self._free_cores = free

    def state(self) -> dict[str, Any]:
        if self._away is None:
            return self._home.state()
        return {"episodes": [x for y in self._away.state()["workers"] for x in y["episodes"]]}

    def restore(self, state: dict[str, Any]) -> None:
        self._away = None
        self._home.restore(state)

    def close(self) -> None:
        self._stop_moving()
        self._home.close()

    def _look(self) -> None:
        shares = int(self._seconds / self._steps / _MIN_SECONDS_PER_WORKER)
        workers = min(shares - 1, self._cores - 1, _MOST_WORKERS)
        if (away := self._away) is not None:
            alone = away.own_seconds * self.num_envs / away.rows[0].stop  # had we stepped them all
            self._idle_checks = self._idle_checks + 1 if alone < self._seconds else 0
            away.own_seconds = 0.0
        self._steps, self._seconds, self._next_check = 0, 0.0, _SECONDS_PER_CHECK
        if not self._can_move:
            self._next_check = math.inf
            if workers > 0:
                log.info(
                    "The envs use only one core. If their copies share nothing with each other "
                    "or with your script, data.backend split is faster."
                )
        elif self._idle_checks >= _CHECKS_BEFORE_RETURN or (away and self._free_cores == 1):
            self._move_back()
            self._idle_checks = 0
            self._next_check, self._pause = self._pause, 2 * self._pause
        elif self._away is None and (workers := min(workers, self._free_cores - 1)) > 0:
            self._try_move_to_workers(workers)

    def _try_move_to_workers(self, workers: int) -> None:
        try:
            if self._spare is None:
                self._spare = WorkerEnvs(
                    self._recipe, self.num_envs, workers, self._timeout, seed=0, is_split=True
                )
            if (spare := self._spare).is_made():
                episodes = self._home.state()["episodes"]
                spare.restore({"workers": [{"episodes": episodes[rows]} for rows in spare.rows]})
                self._away, spare.own_seconds = spare, 0.0
                log.debug(f"The envs are now {spare.summary}.")
        except (CannotRestore, InputError, RunError, OSError) as error:
            log.info(f"The envs stay on one core: {first_line(error)}")
            self._stop_moving()

    def _move_back(self) -> None:
        if self._away is not None:
            with suppress(CannotRestore):  # a very long episode, say, stays in the workers
                self._home.restore(self.state())
                self._away = None

    def _stop_moving(self) -> None:
        spare, self._spare, self._away, self._next_check = self._spare, None, None, math.inf
        if spare is not None:
            spare.close()
