"""A budget in minutes, which the rest of a run sees as a budget in env steps that moves."""

import math
import time
from typing import Any

from lit_rl.trainer.callbacks.base import Row, RunCallback
from lit_rl.utils.clock import Clock
from lit_rl.utils.processes import ranks

_SECONDS_TO_EXIT = 1.0  # for the last checkpoint, and for closing
_MOST_RESERVED = 0.3  # of the budget, for the last evaluation


class TimeBudget(RunCallback):
    """Keeps `env_steps / total_steps` at the share of the training time that has passed.

    Every schedule reads that share, and so ends with the time. Training time runs from the
    first update, which compiles, to when the last evaluation must begin.
    """

    def __init__(self, minutes: float | None, evaluation: Any) -> None:
        self._seconds, self._evaluation = 60 * (minutes or math.inf), evaluation
        self.launched_at: float | None = None  # on `time.monotonic`; by default when `fit` starts

    def begin(self, clock: Clock, steps: float) -> None:
        """`steps` is the budget in env steps, which may end the run sooner."""
        self._steps = clock.total_steps = steps
        clock.has_time_limit, clock.deadline = math.isfinite(self._seconds), math.inf

    def is_spent(self, clock: dict[str, Any]) -> bool:
        """Whether the run of this saved clock has used up these minutes."""
        return self._seconds <= max(clock["seconds"], clock["spent_budget"])

    def spent(self) -> float:
        """The share of the minutes that this launch has taken so far."""
        now = time.monotonic()
        return (now - (self.launched_at or now)) / self._seconds

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        clock = self.clock
        self._zero = (self.launched_at or time.monotonic()) - clock.seconds
        self._batch_began, self._first_updates = time.monotonic(), clock.attempted_updates
        self._has_updated = False  # in this launch
        self._collecting, self._collected_steps = 0.0, 0
        if clock.has_time_limit:
            clock.deadline = self._zero + self._seconds
            self._set_total(self._seconds - clock.reserved_seconds)

    def on_train_batch_start(self, *_: Any) -> None:
        if self._has_updated:  # acting has been compiled
            self._collecting += time.monotonic() - self._batch_began
            self._collected_steps += self.clock.env_steps - self.clock.steps_before_batch

    def follow(self) -> None:
        """Call this once a batch has been learnt from. All ranks call it together."""
        clock, now = self.clock, time.monotonic()
        clock.seconds, clock.spent_budget = now - self._zero, 0
        # Up to its first update, a launch compiles, which says nothing of the next batch.
        batch = now - self._batch_began if self._has_updated else 0
        self._has_updated = clock.attempted_updates > self._first_updates
        if clock.has_time_limit:
            own = clock.seconds, batch, self._evaluation_seconds()
            clock.seconds, batch, evaluation = map(max, ranks.gather_numbers(*own))
        if self._has_updated:
            clock.starting_seconds = clock.starting_seconds or clock.seconds
        if not clock.has_time_limit:
            return
        # Random play, for the summary, takes about as long as an evaluation.
        reserve = min(2 * evaluation, _MOST_RESERVED * self._seconds) + _SECONDS_TO_EXIT
        end, clock.reserved_seconds = self._seconds - reserve, reserve
        if clock.seconds + batch / 2 + evaluation * clock.crossed(clock.eval_every) >= end:
            clock.total_steps, clock.spent_budget = clock.env_steps, self._seconds
        else:
            self._set_total(end)

    def after_hooks(self, row: Row) -> None:
        self._batch_began = time.monotonic()

    def _set_total(self, end: float) -> None:
        clock = self.clock
        passed, span = clock.seconds - clock.starting_seconds, end - clock.starting_seconds
        total = (
            clock.env_steps * span / passed if passed > 0 and clock.starting_seconds else math.inf
        )
        clock.total_steps = min(self._steps, max(total, clock.env_steps + 1))

    def _evaluation_seconds(self) -> float:
        """The latest one's, or what the longest episode so far would take, if that is more."""
        clock, evaluation = self.clock, self._evaluation
        if evaluation is None or not self.trainer.datamodule.has_envs:
            return 0
        a_step = self._collecting / max(1, self._collected_steps)
        length = clock.longest_episode or clock.env_steps / self.trainer.datamodule.num_envs
        length = min(length, evaluation.max_steps or math.inf)
        return max(evaluation.seconds, a_step * length * evaluation.episodes)
