"""What our callbacks have in common."""

from typing import TYPE_CHECKING, Any, NamedTuple

from lightning import Callback
from tensordict import TensorDictBase

if TYPE_CHECKING:
    from lit_rl.training.trainer import Trainer

Row = dict[str, float]


class LateScore(NamedTuple):
    """An evaluation that belongs to an earlier row."""

    env_steps: int
    columns: Row
    snapshot: dict[str, Any]  # internal: the policy checkpoint that was scored


class RunCallback(Callback):
    """Acts after each batch, on that batch's row of metrics.

    The row is the `metrics` entry of what `training_step` returned. Callbacks run in order, and
    each sees what the earlier ones added. An off-policy algorithm leaves most of its rows empty.
    """

    trainer: "Trainer"

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.trainer = trainer

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.after_batch(outputs["metrics"], batch)

    def after_batch(self, row: Row, batch: TensorDictBase) -> None:
        """Read or add to the row."""

    def close(self) -> None:
        """Release what is held. Called however the fit ends."""
