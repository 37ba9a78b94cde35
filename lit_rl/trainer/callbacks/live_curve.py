"""A learning curve that grows in a notebook cell."""

import io
import math
import time
from typing import Any

from lit_rl.trainer.callbacks.base import Row, RunCallback
from lit_rl.utils.extras import import_extra


class LiveCurve(RunCallback):
    """Draws the whole run so far, from before a resume too.

    Args:
        seconds: The least time between two drawings.
    """

    def __init__(self, seconds: float = 2.0) -> None:
        self.seconds = seconds
        self._display = import_extra("IPython.display", "notebook")
        self._figure = import_extra("matplotlib.figure", "notebook").Figure

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._handle: Any = None
        self._drawn_at = -math.inf
        self._rows: list[Row] = []

    def on_log(self, row: Row) -> None:
        self._rows.append(row)  # not a copy, so that it gets the columns that later callbacks add
        if time.monotonic() - self._drawn_at >= self.seconds:
            self._draw()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._draw()

    def _draw(self) -> None:
        if not self.trainer.is_global_zero:
            return
        run = getattr(self.trainer, "run", None)  # Lightning's own Trainer has none
        rows = self._rows if run is None else run.metrics()
        figure = self._figure(figsize=(6, 3), layout="constrained")
        axes = figure.subplots()
        for column, look, name in (
            ("return_mean", "-", "training"),
            ("eval_return_mean", "o", "evaluation"),
        ):
            known = [row for row in rows if column in row]
            axes.plot([x["env_steps"] for x in known], [x[column] for x in known], look, label=name)
        end = 1.03 * self.clock.total_steps
        axes.set(xlabel="env steps", ylabel="return", xlim=(0, end if math.isfinite(end) else None))
        axes.legend(loc="upper left")
        content = io.BytesIO()
        figure.savefig(content, format="png")
        picture = self._display.Image(content.getvalue())
        if self._handle is None:
            self._handle = self._display.display(picture, display_id=True)
        else:
            self._handle.update(picture)
        self._drawn_at = time.monotonic()
