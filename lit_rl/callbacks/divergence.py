"""Watching skipped updates and the fp16 loss scale, and ending a run that has diverged."""

from typing import Any

from tensordict import TensorDictBase

from lit_rl.callbacks.base import Row, RunCallback
from lit_rl.errors import RunError
from lit_rl.processes import ranks

_PATIENCE_BATCHES = 3
_PATIENCE_UPDATES = 30  # more than fp16 skips while its loss scale settles


class Divergence(RunCallback):
    """A row is bad if most of its updates were skipped. A streak of them stops the run."""

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._counts = pl_module.updates, pl_module.skipped_updates
        self._bad_batches = self._skipped_in_them = 0

    def after_batch(self, row: Row, batch: TensorDictBase) -> None:
        if not row:
            return
        algorithm = self.trainer.algorithm
        row["skipped_updates"] = algorithm.skipped_updates
        if scaler := getattr(self.trainer.precision_plugin, "scaler", None):
            row["loss_scale"] = scaler.get_scale()
        before, self._counts = self._counts, (algorithm.updates, algorithm.skipped_updates)
        taken, skipped = (now - then for now, then in zip(self._counts, before, strict=True))
        if skipped > taken:
            self._bad_batches += 1
            self._skipped_in_them += skipped
        else:
            self._bad_batches = self._skipped_in_them = 0
        self.trainer.diverging = self._bad_batches > 0
        if name := algorithm.non_finite_weight():
            self._stop(f"{name} is not finite")
        if self._bad_batches >= _PATIENCE_BATCHES and self._skipped_in_them >= _PATIENCE_UPDATES:
            terms = ranks.first_of(", ".join(algorithm.update.non_finite_terms)) or "the gradient"
            self._stop(f"{self._skipped_in_them} updates were skipped for NaN or inf in {terms}")

    def _stop(self, cause: str) -> None:
        raise RunError(
            f"Training diverged at {self.trainer.algorithm.env_steps:,} steps: {cause}. "
            "The last checkpoint stands. Try a lower model.lr, and check the size of the rewards."
        )
