"""Making a task harder as training goes on."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np

from lit_rl.envs.info import is_info_column
from lit_rl.policy.scorer import is_eval_column
from lit_rl.trainer.callbacks.base import Row, RunCallback
from lit_rl.trainer.callbacks.counters import Counters
from lit_rl.utils.config_values import whole
from lit_rl.utils.errors import InputError, check_choice, check_range, suggestion
from lit_rl.utils.notices import log
from lit_rl.utils.processes import ranks


class Curriculum(RunCallback):
    """Sets an attribute of the envs, or calls a setter, by a schedule or by a metric.

    Args:
        name: The attribute or method. It may be dotted, as `model.opt.gravity` is.
        schedule: Values by the env step from which each holds.
        interpolate: Whether a schedule's numbers change linearly between those steps.
        levels: Values, from first to last. It moves to the next when `monitor` reaches `threshold`.
        monitor: The column that decides, such as `return_mean` or `info/is_success`.
        threshold: The value that it must reach.
        mode: `max` if it must be at least that, or `min` if at most.
        min_steps: The fewest env steps on a level.
        envs: Which of them to change.
    """

    def __init__(
        self,
        name: str,
        schedule: dict[Any, Any] | None = None,
        *,
        interpolate: bool = False,
        levels: list[Any] | None = None,
        monitor: str = "return_mean",
        threshold: float | None = None,
        mode: Literal["max", "min"] = "max",
        min_steps: int | float = 0,
        envs: Literal["training", "evaluation", "both"] = "training",
    ) -> None:
        check_choice("Curriculum's mode", mode, ("max", "min"))
        check_choice("Curriculum's envs", envs, ("training", "evaluation", "both"))
        check_range("Curriculum's threshold", threshold)
        check_range("Curriculum's min_steps", min_steps, at_least=0)
        if bool(schedule) == bool(levels) or bool(levels) == (threshold is None):
            raise InputError("Curriculum takes either a schedule, or levels with a threshold")
        if levels and (interpolate or not isinstance(levels, Sequence)):
            raise InputError("Curriculum's levels are a list, and only a schedule can interpolate")
        self.name, self.envs, self.interpolate = name, envs, interpolate
        self.monitor, self.threshold, self.mode = monitor, threshold, mode
        self.min_steps = min_steps
        self._steps, self._values = (
            _points(schedule, interpolate) if schedule else ([], levels or [])
        )
        self.level, self._since = 0, {"env_steps": 0, "episodes": 0}

    @property
    def state_key(self) -> str:
        return self._generate_state_key(name=self.name, envs=self.envs)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if self.clock.env_steps == 0:  # the callback may be reused from another run
            self.level, self._since = 0, {"env_steps": 0, "episodes": 0}
        self._has_warned = self._is_restored = self._is_postponed = False
        self._is_whole = (
            self.interpolate
            and all(isinstance(x, Integral) for x in self._values)
            and trainer.datamodule.holds_whole_numbers(self.name)
        )
        self._set(self._due())

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        is_new = self.clock.env_steps and not self._is_restored  # it was added to a resumed run
        if is_new or self._is_postponed:
            self._set(self._due())

    def evaluation_column(self) -> str | None:
        """The evaluation metric that it monitors, if any."""
        return self.monitor if not self._steps and is_eval_column(self.monitor) else None

    def state_dict(self) -> dict[str, Any]:
        state = {"level": self.level, "since": self._since, "value": self.value}
        return state | {"is_postponed": self._is_postponed}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.level = min(state_dict["level"], len(self._values) - 1)
        self._since, self._is_restored = state_dict["since"], True
        self._set(state_dict["value"])
        self._is_postponed = state_dict["is_postponed"]

    def on_log(self, row: Row) -> None:
        shown = self.value if isinstance(self.value, Real) else self.level
        row[f"curriculum{'_eval' * (self.envs == 'evaluation')}/{self.name}"] = float(shown)
        if not self._steps and self.level + 1 < len(self._values) and self._is_mastered(row):
            self.level += 1
            self._since = {key: int(row[key]) for key in self._since}
        if repr(value := self._due()) != repr(self.value):
            if self.clock.finished:  # the last checkpoint keeps the level that its policy has met
                self._is_postponed = True
            else:
                self._set(value)

    def _due(self) -> Any:
        if self._steps:
            self.level = max(
                0, int(np.searchsorted(self._steps, self.clock.env_steps, "right")) - 1
            )
        if self.interpolate:
            value = float(np.interp(self.clock.env_steps, self._steps, self._values))
            return round(value) if self._is_whole else value
        return self._values[self.level]

    def _set(self, value: Any) -> None:
        self.trainer.datamodule.set_env_attr(self.name, value, on=self.envs)
        self.value, self._is_postponed = value, False

    def _is_mastered(self, row: Row) -> bool:
        logged = {} if is_eval_column(self.monitor) else self.trainer.callback_metrics
        score = float(row.get(self.monitor, logged.get(self.monitor, math.nan)))
        score = ranks.gather_numbers(score)[0][0]  # a user's column may differ between ranks
        if self.monitor not in row and not is_eval_column(self.monitor):
            self._miss(row)
        if row["env_steps"] - self._since["env_steps"] < self.min_steps:
            return False
        # Wait until the previous level's episodes have left the mean, or they count twice.
        counters = Counters.of(self.trainer)
        is_of_episodes = self.level and self.monitor in counters.totals
        if is_of_episodes and not counters.covers_only(self._since["episodes"]):
            return False
        assert self.threshold is not None
        return score >= self.threshold if self.mode == "max" else score <= self.threshold

    def _miss(self, row: Row) -> None:
        cause = f"Curriculum monitors {self.monitor}, but no such column is logged"
        if not is_info_column(self.monitor):
            if self.clock.updates and self.monitor not in self.trainer.callback_metrics:
                raise InputError(f"{cause}.{suggestion(self.monitor, row)}")
        elif row["episodes"] and not self._has_warned:
            self._has_warned = True
            log.warning(f"{cause} so far.{suggestion(self.monitor, row)}")


def _points(schedule: Any, must_be_numbers: bool) -> tuple[list[int], list[Any]]:
    if not isinstance(schedule, Mapping):
        raise InputError("Curriculum's schedule must be like {0: 0.1, 100000: 1.0}")
    points = {whole(step): value for step, value in schedule.items()}
    for step, value in points.items():
        check_range("A step of Curriculum's schedule", step, at_least=0)
        if must_be_numbers:
            check_range("A value that Curriculum interpolates", value)
    if 0 not in points:
        raise InputError("Curriculum's schedule needs a value for step 0")
    return sorted(points), [points[step] for step in sorted(points)]
