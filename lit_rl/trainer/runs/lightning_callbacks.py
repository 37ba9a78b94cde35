"""Making Lightning's ModelCheckpoint, EarlyStopping, Timer and profiler fit a run folder."""

import os
from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint, Timer

from lit_rl.policy.run_folder import Run
from lit_rl.utils.errors import InputError
from lit_rl.utils.processes import ranks


class LightningCallbacks:
    def __init__(self) -> None:
        self._in_run_folder: list[ModelCheckpoint] = []  # those that were given no folder

    def connect(self, trainer: Any, run: Run | None) -> None:
        self._trainer = trainer
        keepers = [x for x in trainer.callbacks if isinstance(x, ModelCheckpoint)]
        self._in_run_folder += [x for x in keepers if x.dirpath is None]
        ours = run and run.last_checkpoint.parent.resolve()
        if any(x.dirpath and Path(x.dirpath) == ours for x in keepers):
            raise InputError(f"ModelCheckpoint can't share {ours}. Give it another dirpath.")

    def point_at(self, run: Run) -> None:
        for keeper in self._in_run_folder:
            keeper.dirpath = os.path.realpath(run.lightning_checkpoints)
        if self._trainer.profiler.dirpath is None:
            self._trainer.profiler.dirpath = str(run.dir)

    def follow(self, run: Run) -> None:
        """The folder has moved while the run goes on."""
        for keeper in self._in_run_folder:
            old, keeper.dirpath = str(keeper.dirpath), os.path.realpath(run.lightning_checkpoints)
            keeper.load_state_dict(_moved(keeper.state_dict(), old, keeper.dirpath))

    def stays_stopped(self, saved: dict[str, Any]) -> bool:
        """Whether an early stop holds. Removing EarlyStopping lifts it."""
        stoppers = self._trainer.early_stopping_callbacks
        reasons = (saved["callbacks"].get(x.state_key, {}).get("stopping_reason") for x in stoppers)
        return saved["training"]["stopped_early"] and any(reasons)

    def adapt_states(self, states: dict[str, Any], run: Run, stays_stopped: bool) -> None:
        """Change the callbacks' saved states, before they are loaded."""
        for key in [key for key in states if key.startswith(Timer.__name__)]:
            del states[key]  # each launch gets the full `max_time`
        for stopper in self._trainer.early_stopping_callbacks:
            if state := states.get(stopper.state_key):
                state["patience"] = stopper.patience
                if state["stopping_reason"] and not stays_stopped:
                    state |= {"wait_count": 0, "stopping_reason": 0, "stopped_epoch": 0}
        self.point_at(run)
        for keeper in self._in_run_folder:  # it would forget its best model if the folder has moved
            if state := states.get(keeper.state_key):
                states[keeper.state_key] = _moved(state, state["dirpath"], str(keeper.dirpath))

    def reason_to_stop(self) -> str | None:
        """Why an EarlyStopping has ended the run. All ranks call this together."""
        if not (stoppers := self._trainer.early_stopping_callbacks):
            return None
        reasons = (x.stopping_reason_message for x in stoppers if x.stopping_reason.value)
        reason = ranks.first_of(next(reasons, None))
        return reason and reason.split(" Signaling")[0]


def _moved(value: Any, old: str, new: str) -> Any:
    """A ModelCheckpoint's state, with its paths in another folder."""
    if isinstance(value, dict):
        return {_moved(key, old, new): _moved(item, old, new) for key, item in value.items()}
    is_inside = isinstance(value, str) and value.startswith(old)
    return new + value.removeprefix(old) if is_inside else value
