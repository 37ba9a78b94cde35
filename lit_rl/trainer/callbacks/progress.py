"""Progress: a bar on a terminal or in a notebook, and plain lines in a log."""

import math
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from tqdm import tqdm

from lit_rl.trainer.callbacks.base import LateScore, Row, RunCallback
from lit_rl.trainer.runs.health import success_column
from lit_rl.utils.constraint_columns import costs_in, describe, limits_of
from lit_rl.utils.notices import can_draw_bars, log, short_number

_SECONDS_BETWEEN_LINES = 10
_MOST_SILENT_SECONDS = 3  # of the first batch
_SPEED_WINDOW_SECONDS = 60


class RecentSpeed:
    """Steps a second over the last minute. A mean over the run would lag after a fast warm-up."""

    def __init__(self) -> None:
        self._marks: deque[tuple[float, int]] = deque()

    def update(self, now: float, steps: int) -> float | None:
        """The first call gives None, so the first batch's compilation is left out."""
        self._marks.append((now, steps))
        while len(self._marks) > 2 and now - self._marks[1][0] >= _SPEED_WINDOW_SECONDS:
            self._marks.popleft()
        then, earlier_steps = self._marks[0]
        return (steps - earlier_steps) / (now - then) if now > then else None


class Progress(RunCallback):
    def __init__(self, scores: Sequence[LateScore]) -> None:
        self._scores = scores
        self._bar: tqdm | None = None
        self._notice: threading.Timer | None = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._limits = limits_of({"model": pl_module.settings()})
        self._evaluation, self._planned = "", self.clock.total_steps
        self._line_time = -math.inf
        self._speed = RecentSpeed()
        # A thread says it, since a single env step may take long.
        notice = "The first batch is taking a while. Progress is shown after it."
        self._notice = threading.Timer(_MOST_SILENT_SECONDS, log.info, [notice])
        self._notice.daemon = True
        self._notice.start()

    def on_train_batch_start(self, *_: Any) -> None:
        self._cancel_notice()

    def after_hooks(self, row: Row) -> None:
        for score in self._scores:
            self._evaluation = f" | eval {self._outcome(score.columns, 'eval_')}"
        if not (self.clock.is_log_due and self.trainer.is_global_zero):
            return
        clock, steps, now = self.clock, int(row["env_steps"]), time.monotonic()
        of_total = "" if clock.has_time_limit else f"/{int(clock.total_steps):,}"
        fields = [f"{steps:,}{of_total} steps", self._learning(row) + self._evaluation]
        if speed := self._speed.update(now, steps):
            fields.insert(1, f"{speed:,.0f}/s")
            left = min((self._planned - steps) / speed, clock.deadline - now)
            fields.append(f"{timedelta(seconds=round(max(0, left)))} left")
        text = " | ".join(fields)
        if can_draw_bars():
            self._draw(text, min(1, steps / clock.total_steps))
        elif now - self._line_time >= _SECONDS_BETWEEN_LINES or self.clock.finished:
            self._line_time = now
            print(text, file=sys.stderr, flush=True)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self.close()

    def close(self) -> None:
        self._cancel_notice()
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _cancel_notice(self) -> None:
        if self._notice is not None:
            self._notice.cancel()
            self._notice.join()
            self._notice = None

    def _draw(self, text: str, share: float) -> None:
        if self._bar is None:
            layout = "{percentage:3.0f}%|{bar}| {desc}"
            self._bar = tqdm(desc=text, total=1, bar_format=layout, dynamic_ncols=True)
        self._bar.set_description_str(text, refresh=False)
        self._bar.update(share - self._bar.n)

    def _learning(self, row: Row) -> str:
        if not self.trainer.datamodule.is_offline:
            return f"return {self._outcome(row)}"
        losses = {"loss": row.get("loss"), "held-out loss": row.get("held_out_loss")}
        return ", ".join(f"{name} {short_number(x)}" for name, x in losses.items() if x is not None)

    def _outcome(self, columns: Row, prefix: str = "") -> str:
        parts = [short_number(columns[f"{prefix}return_mean"])]
        if success := success_column(columns, prefix):
            parts.append(f"success {columns[success]:.0%}")
        parts.append(describe(costs_in(columns, self._limits, prefix), self._limits))
        return ", ".join(filter(None, parts))
