"""Ending a run that has diverged."""

from typing import Any

import torch
from torch import nn
from torch.nn.utils import get_total_norm

from lit_rl.trainer.callbacks.base import Row, RunCallback
from lit_rl.utils.errors import RunError
from lit_rl.utils.processes import ranks
from lit_rl.utils.transfers import download

_PATIENCE_ROWS = 3
_PATIENCE_UPDATES = 30  # more than fp16 skips while its loss scale settles


class Divergence(RunCallback):
    """Stops the run after several consecutive rows in which most updates were skipped."""

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._counts = self.clock.updates, self.clock.skipped_updates
        self._bad_rows = self._skipped_in_them = 0
        self.clock.diverging = False

    def on_log(self, row: Row) -> None:
        clock = self.clock
        before, self._counts = self._counts, (clock.updates, clock.skipped_updates)
        taken, skipped = (now - then for now, then in zip(self._counts, before, strict=True))
        if skipped > taken:
            self._bad_rows += 1
            self._skipped_in_them += skipped
        else:
            self._bad_rows = self._skipped_in_them = 0
        clock.diverging = self._bad_rows > 0
        if name := non_finite_weight(self.trainer.lightning_module):
            self._stop(f"{name} is not finite")
        if self._bad_rows >= _PATIENCE_ROWS and self._skipped_in_them >= _PATIENCE_UPDATES:
            terms = ranks.first_of(", ".join(clock.non_finite_terms)) or "the gradient"
            self._stop(f"{self._skipped_in_them} updates were skipped for NaN or inf in {terms}")

    def _stop(self, cause: str) -> None:
        raise RunError(
            f"Training diverged at {self.clock.env_steps:,} steps: {cause}. "
            "The last checkpoint stands. Try a lower model.lr, and check the size of the rewards."
        )


def non_finite_weight(module: nn.Module) -> str | None:
    weights = {
        k: x for k, x in module.named_parameters() if x.is_floating_point() or x.is_complex()
    }
    with torch.no_grad():
        if get_total_norm(weights.values()).isfinite():  # a few calls, however many weights
            return None
    is_finite = download({name: x.isfinite().all() for name, x in weights.items()})
    return next((name for name, flag in is_finite.items() if not flag), None)
