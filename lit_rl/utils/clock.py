"""A run's counters, and what is due at the current batch."""

import math
import sys
from dataclasses import dataclass, field
from typing import Any

from lit_rl.utils.errors import InputError

_SAVED = (
    "env_steps", "updates", "skipped_updates", "epochs", "filling_since", "eager_because",
    "has_new_critic", "longest_episode", "traces",
    "seconds", "starting_seconds", "reserved_seconds", "spent_budget",
)  # fmt: skip


@dataclass
class Clock:
    """Shared by an algorithm, its update and the callbacks. Env steps are summed over ranks."""

    env_steps: int = 0
    updates: int = 0
    skipped_updates: int = 0
    epochs: int = 0
    filling_since: int = 0  # the env step at which the replay buffers were last empty
    eager_because: str | None = None  # why the run does not compile; a resume keeps the choice
    traces: dict[str, list[str]] = field(default_factory=dict)  # each graph's digest on each rank
    has_new_critic: bool = False  # whether `init_from` gave a policy without a trained critic
    longest_episode: int = 0  # of those that have ended in training
    seconds: float = 0.0  # of wall time, over all launches
    starting_seconds: float = 0.0  # until the first update had been taken
    reserved_seconds: float = 0.0  # of a time limit, for the last evaluation
    spent_budget: float = 0.0  # the time limit in seconds, if that has ended the run

    total_steps: float = math.inf  # with a time limit, an estimate that changes at each batch
    has_time_limit: bool = False
    deadline: float = math.inf  # on `time.monotonic`
    eval_every: int = 0
    steps_before_batch: int = 0
    is_log_due: bool = False
    ends_epoch: bool = False
    finished: bool = False
    diverging: bool = False  # while true, the last good checkpoint is not replaced
    non_finite_terms: list[str] = field(default_factory=list)  # of the latest skipped updates

    @property
    def attempted_updates(self) -> int:
        return self.updates + self.skipped_updates

    @property
    def has_doubled(self) -> bool:
        """Whether the present batch reaches a power of two, as ever fewer do."""
        return self.env_steps.bit_length() > self.steps_before_batch.bit_length()

    def crossed(self, every: int) -> bool:
        """Whether the present batch reaches a multiple of `every` env steps."""
        return crossed(every, self.steps_before_batch, self.env_steps)

    def next_multiple(self, every: int) -> int:
        """The first multiple of `every` env steps that is still to come."""
        return (self.env_steps // every + 1) * every

    def budget(self, remedy: str) -> int:
        """The env step at which training ends, for a schedule that needs to know it."""
        if math.isinf(self.total_steps) and not self.has_time_limit:
            raise InputError(
                f"A schedule needs the run's length. Give max_steps or max_epochs, or {remedy}."
            )
        return int(min(self.total_steps, sys.maxsize))

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SAVED}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in _SAVED:
            setattr(self, name, state[name])
        self.steps_before_batch = self.env_steps


def crossed(every: int, before: int, now: int) -> bool:
    """Whether a multiple of `every` lies in (before, now]. Batches rarely land on one."""
    return every > 0 and now // every > before // every
