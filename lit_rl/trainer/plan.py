"""What differs between a fit under `lit_rl.Trainer` and one under Lightning's own."""

from os import PathLike
from typing import Any

from lit_rl.trainer.callbacks.base import Row, RunCallback


class Plan(RunCallback):
    """Says where a fit's settings, its end and its checkpoint come from. It follows the session."""

    has_run_folder = False
    stopped_early = False
    session: Any
    # `begin` sets these.
    config: dict[str, Any]
    seed: int
    cores: int
    epoch_steps: int  # env steps in an epoch; 0 to end an epoch at each logged row

    def begin(self) -> None:
        """Set the attributes above, and the clock's budget and evaluation interval."""
        raise NotImplementedError

    def is_finished(self) -> bool:
        raise NotImplementedError

    def checkpoint_to_resume(self, path: Any) -> dict[str, Any] | None:
        raise NotImplementedError

    def after_restoring(self) -> None:
        """Called once the clock has the checkpoint's counts."""

    def after_update(self) -> None:
        """Called once a batch has been learnt from, before `is_finished`."""

    def before_batch_ends(self, row: Row) -> None:
        """Called after every `on_train_batch_end`, when the epoch can still be ended."""

    def replay_folder(self) -> PathLike | None:
        return None
