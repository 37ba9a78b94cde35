"""Writing each row to `metrics.csv`, to TensorBoard and to the trainer's own loggers."""

import math
import time
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter
from tensordict import TensorDictBase

from lit_rl.callbacks.base import Row, RunCallback
from lit_rl.runs.metrics_file import MetricsFile


class Logs(RunCallback):
    def __init__(self, tensorboard: bool) -> None:
        self.tensorboard = tensorboard
        self._file: MetricsFile | None = None
        self._events: EventFileWriter | None = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.is_global_zero:
            return
        self._file = MetricsFile(trainer.run.metrics_file, pl_module.env_steps)
        if self.tensorboard:
            # TensorBoard reads files in the order of their names, which start with the second.
            while any(trainer.run.dir.glob(f"events.out.tfevents.{int(time.time())}.*")):
                time.sleep(0.05)
            self._events = EventFileWriter(str(trainer.run.dir), flush_secs=5)
            # Tells TensorBoard to drop what a killed job logged after its last checkpoint.
            restart = SessionLog(status=SessionLog.START)
            self._events.add_event(Event(step=pl_module.env_steps + 1, session_log=restart))
        for logger in trainer.loggers:
            logger.log_hyperparams(trainer.config)

    def after_batch(self, row: Row, batch: TensorDictBase) -> None:
        if self._file is None:
            return
        for env_steps, columns, _ in self.trainer.late_scores:
            self._file.amend(env_steps, columns)
            self._publish(columns, env_steps)
        if not row:
            return
        # What a subclass or a callback passed to `self.log` joins the row.
        row.update({name: value.item() for name, value in self.trainer.callback_metrics.items()})
        self._file.append({name: "" if math.isnan(x) else x for name, x in row.items()})
        known = {name: value for name, value in row.items() if not math.isnan(value)}
        self._publish(known, int(row["env_steps"]))

    def _publish(self, known: Row, step: int) -> None:
        if self._events is not None:
            # One event for the row: TensorBoardLogger writes one for each number.
            values = [Summary.Value(tag=name, simple_value=x) for name, x in known.items()]
            summary = Summary(value=values)
            self._events.add_event(Event(wall_time=time.time(), step=step, summary=summary))
        for logger in self.trainer.loggers:
            logger.log_metrics(known, step)
            logger.save()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """A resume does not repeat the rows before its checkpoint, so they must be on disk."""
        if self._file is not None:
            self._file.sync()
        if self._events is not None:
            self._events.flush()

    def close(self) -> None:
        self._file = None
        if self._events is not None:
            self._events.close()
            self._events = None
