"""Ending the fit, on every rank after the same batch."""

from typing import Any

from tensordict import TensorDictBase

from lit_rl.callbacks.base import Row, RunCallback
from lit_rl.notices import log
from lit_rl.processes import ranks


class Stop(RunCallback):
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        trainer.signals.defer()  # not sooner: a rank that waits for the others must stay killable

    def after_batch(self, row: Row, batch: TensorDictBase) -> None:
        trainer = self.trainer
        asked, signals = zip(
            *ranks.gather((trainer.should_stop, trainer.signals.received)), strict=True
        )
        trainer.stop_signal = next(filter(None, signals), None)
        trainer.should_stop = trainer.finished or any(asked) or any(signals)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.stop_signal and not trainer.finished:
            log.info(
                f"Stopped and saved at {pl_module.env_steps:,} steps. "
                f"To go on, run it again with run_dir {trainer.run.dir}"
            )
