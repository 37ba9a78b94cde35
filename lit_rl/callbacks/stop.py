"""Ending the fit."""

from tensordict import TensorDictBase

from lit_rl.callbacks.base import Row, RunCallback


class Stop(RunCallback):
    def after_batch(self, row: Row, batch: TensorDictBase) -> None:
        self.trainer.should_stop |= self.trainer.finished
