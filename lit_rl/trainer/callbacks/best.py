"""Which snapshot of a run becomes `best.ckpt`, given that scores are noisy."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from lit_rl.envs.arguments import fingerprint
from lit_rl.envs.info import info_columns
from lit_rl.policy.metrics_file import Mode
from lit_rl.policy.playing import MAX_EPISODE_STEPS, Episode
from lit_rl.policy.scorer import is_eval_column
from lit_rl.trainer.callbacks.counters import Counters
from lit_rl.utils.constraint_columns import costs_in, excess

_STANDARD_ERRORS = 2  # a smaller difference counts as noise


@dataclass(frozen=True)
class Score:
    """A column's value, negated if lower is better."""

    value: float
    standard_error: float = 0.0
    episodes: np.ndarray | None = None  # the value in each, if they have the same seeds each time
    excess: float = 0.0  # of the costs over their limits

    def is_clearly_above(self, other: "Score") -> bool:
        if self.excess != other.excess:
            return self.excess < other.excess
        noise = math.hypot(self.standard_error, other.standard_error)
        ours, theirs = self.episodes, other.episodes
        if ours is not None and theirs is not None and len(ours) == len(theirs):
            noise = standard_error(ours - theirs)  # the luck of each seed cancels
        return self.value - other.value > _STANDARD_ERRORS * noise


class Best:
    """The latest policy wins, unless the top score on the same task is clearly above its own.

    With limits, a policy that keeps them is above any other, and then one that is nearer to them.
    """

    def __init__(
        self, monitor: str, mode: Mode, counters: Counters, limits: Mapping[str, float]
    ) -> None:
        self._limits = limits
        self._monitor, self._sign, self._counters = monitor, 1 if mode == "max" else -1, counters
        self._top: Score | None = None
        self._task: dict[str, Any] | None = None
        self._since = 0  # the training episodes that had ended when this task began

    def state_dict(self) -> dict[str, Any]:
        return {"top": self._top and asdict(self._top), "task": self._task, "since": self._since}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._top = state["top"] and Score(**state["top"])
        self._task, self._since = state["task"], state["since"]

    def accepts(self, row: Mapping[str, float], envs: Mapping[str, Any], episodes: Any) -> bool:
        """Whether the policy of this row is the new best.

        Args:
            envs: What the run had changed in its envs by then, as a checkpoint has it.
            episodes: Those of the row's evaluation, if it had one.
        """
        if math.isnan(value := self._sign * row.get(self._monitor, math.nan)):
            return False
        task = self._task_in(envs)
        if fingerprint(task) != fingerprint(self._task):
            self._since = 0 if self._task is None else self._counters.episodes
            self._top, self._task = None, task
        score = Score(value)
        if totals := self._counters.totals.get(self._monitor):
            if not self._counters.covers_only(self._since):
                return True
            score = Score(value, totals.std / math.sqrt(totals.episodes))
        elif episodes and (values := _values_of(self._monitor, episodes)) is not None:
            score = Score(value, standard_error(values), self._sign * values)
        costs = costs_in(row, self._limits, "eval_" * is_eval_column(self._monitor))
        score = replace(score, excess=excess(costs, self._limits))
        if self._top is None or (-score.excess, value) >= (-self._top.excess, self._top.value):
            self._top = score
        return not self._top.is_clearly_above(score)

    def _task_in(self, envs: Mapping[str, Any]) -> dict[str, Any]:
        if not is_eval_column(self._monitor):
            return envs["training"]
        # Very long training episodes raise the cap on those of an evaluation.
        longest = envs["longest_episode"] * (2 * envs["longest_episode"] > MAX_EPISODE_STEPS)
        return {"settings": envs["settings"], "calls": envs["calls"], "longest": longest}


def _values_of(column: str, episodes: Sequence[Episode]) -> np.ndarray | None:
    """Each episode's value, if the column is a mean over an evaluation's episodes."""
    rows = (
        {"eval_return_mean": x.total_reward, "eval_length_mean": x.length}
        | info_columns(x.info, "eval_")
        for x in episodes
    )
    missing = 0.0 if column.startswith("eval_info_sum/") else np.nan
    values = np.array([row.get(column, missing) for row in rows], float)
    return None if np.isnan(values).all() else values


def standard_error(values: np.ndarray) -> float:
    known = values[np.isfinite(values)]
    return float(known.std(ddof=1)) / math.sqrt(len(known)) if len(known) > 1 else 0.0
