"""The logger of a run folder: `metrics.csv`, and TensorBoard's events."""

import math
import threading
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.loggers.logger import DummyLogger
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter

from lit_rl.policy.metrics_file import MetricsFile
from lit_rl.policy.run_folder import Run
from lit_rl.utils.files import writing


class RunLogger(Logger):
    """It writes between `open` and `close`, which only the first rank calls."""

    name, version = "lit_rl", ""

    def __init__(self, tensorboard: bool) -> None:
        self._tensorboard = tensorboard
        self._run: Run | None = None
        self._file: MetricsFile | None = None
        self._writer: SummaryWriter | None = None
        self._pending: dict[str, float] = {}

    @property
    def save_dir(self) -> str | None:
        return None if self._run is None else str(self._run.dir)

    @property
    def log_dir(self) -> str | None:
        return self.save_dir

    @property
    def experiment(self) -> Any:
        """TensorBoard's writer. On other ranks, and outside training, its methods do nothing."""
        return self._writer or DummyLogger().experiment

    def open(self, run: Run, env_steps: int) -> None:
        self._run, self._file = run, MetricsFile(run.metrics_file, env_steps)
        self._open_events(run, env_steps)

    def follow(self, run: Run, env_steps: int) -> None:
        """Go on in the run's folder, which has moved."""
        if self._file is not None:
            self._run, self._file.path = run, run.metrics_file
            self._close_events()
            self._open_events(run, env_steps)

    def _open_events(self, run: Run, env_steps: int) -> None:
        if self._tensorboard:
            # The purge drops what a killed job logged after its last checkpoint.
            with writing(run.dir):
                self._writer = _open_last_in_order(run.dir, purge_step=env_steps + 1)
            self._thread_hook, threading.excepthook = threading.excepthook, self._on_thread_error

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Hold the metrics until the next row is written."""
        self._pending |= {name: float(value) for name, value in metrics.items()}

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """Do nothing: the hyperparameters are in `config.yaml`."""

    def write(self, row: Mapping[str, float]) -> None:
        row, self._pending = {**row, **self._pending, **row}, {}
        if self._file is not None:
            self._file.append({name: "" if math.isnan(x) else x for name, x in row.items()})
            self._add_event(row, int(row["env_steps"]))

    def amend(self, env_steps: int, columns: Mapping[str, float]) -> None:
        if self._file is not None:
            self._file.amend(env_steps, columns)
            self._add_event(columns, env_steps)

    def sync(self) -> None:
        """A resume does not repeat the rows before its checkpoint, so they must be on disk."""
        if self._file is not None:
            self._file.sync()
        if self._writer is not None:
            with self._writing_events():
                self._writer.flush()

    def close(self) -> None:
        if (file := self._file) is not None:
            self._file = None
            file.close()
        self._close_events()

    def _close_events(self) -> None:
        if self._writer is not None:
            with suppress(OSError):  # `sync` has already reported any error that matters
                self._writer.close()
            self._writer, threading.excepthook = None, self._thread_hook

    def _writing_events(self) -> AbstractContextManager[None]:
        return writing(Path(str(self.save_dir), "events.out.*"))

    def _on_thread_error(self, failure: Any) -> None:
        """Silence an OSError in TensorBoard's thread, since our next write raises it again."""
        is_tensorboards = type(failure.thread).__module__.startswith("tensorboard.")
        if not (is_tensorboards and isinstance(failure.exc_value, OSError)):
            self._thread_hook(failure)

    def _add_event(self, columns: Mapping[str, float], step: int) -> None:
        if self._writer is not None and (events := self._writer.file_writer):
            # One event for the row: `add_scalar` would write one for each number.
            values = [
                Summary.Value(tag=k, simple_value=x)
                for k, x in columns.items()
                if not math.isnan(x)
            ]
            with self._writing_events():
                events.add_summary(Summary(value=values), step)


def _open_last_in_order(folder: Path, purge_step: int) -> SummaryWriter:
    """TensorBoard reads files in name order, and names have one-second timestamps."""
    before = set(folder.glob("events.out.*"))
    writer = SummaryWriter(folder, purge_step=purge_step, flush_secs=5)
    if max(folder.glob("events.out.*")) not in before:
        return writer
    writer.close()
    for own in set(folder.glob("events.out.*")) - before:
        own.unlink()
    time.sleep(1)
    return SummaryWriter(folder, purge_step=purge_step, flush_secs=5)
