"""What our callbacks have in common."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from lightning import Callback

from lit_rl.utils.clock import Clock

Row = dict[str, float]
EPISODES = "episodes"  # the key under which a scored snapshot has those of its evaluation


class LateScore(NamedTuple):
    """An evaluation, which may belong to an earlier row."""

    env_steps: int
    columns: Row
    snapshot: dict[str, Any]  # internal: the weights that were scored, as a checkpoint


class RunCallback(Callback):
    """Acts on the rows of metrics.

    A row is the `metrics` entry of a batch's outputs. Callbacks run in order, and each sees what
    the earlier ones added. With an off-policy algorithm, most batches have no row.
    """

    trainer: Any
    clock: Clock

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.trainer, self.clock = trainer, pl_module.run_clock

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self.clock.is_log_due:
            self.on_log(outputs["metrics"])

    def on_log(self, row: Row) -> None:
        """Read or add to the row."""

    def after_hooks(self, row: Row) -> None:
        """Called for each batch after all of Lightning's hooks, including any epoch-end hooks."""

    def on_last_score(self, score: LateScore) -> None:
        """Called on the first rank, if a finished run that lacked its last score has got it."""

    def before_failure(self) -> None:
        """Called if an error is about to end the fit while the learner's state is still valid."""

    def close(self) -> None:
        """Release what is held. Called however the fit ends, perhaps more than once."""

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.close()


def publish(trainer: Any, columns: Mapping[str, float]) -> None:
    """Put the columns that are not NaN into `trainer.callback_metrics`."""
    known = {name: float(value) for name, value in columns.items() if not math.isnan(value)}
    values = torch.tensor(list(known.values()), dtype=torch.float64).unbind()
    trainer.callback_metrics.update(zip(known, values, strict=True))
