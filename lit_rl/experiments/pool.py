"""Training runs side by side, for `sweep` and `tune`. Each worker is a helper process."""

import json
import math
import os
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from tqdm import tqdm

from lit_rl.policy.metrics_file import latest_env_steps
from lit_rl.policy.run_folder import Run
from lit_rl.utils.config_values import as_data, path_of, whole
from lit_rl.utils.errors import InputError, RunError
from lit_rl.utils.files import writing
from lit_rl.utils.notices import can_draw_bars
from lit_rl.utils.processes.helper import Helper, close_all
from lit_rl.utils.processes.signals import Stopped, StopSignals

_IN_A_MODULE = (
    "Runs train in other processes, which can't see what a script or a notebook defines or "
    "registers. Put that at the top level of a module, and name an env as module:Name."
)
_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
_SECONDS_BETWEEN_LINES = 30

T = TypeVar("T")
# The configs and flags of a `fit`. They go through a pipe, since they may hold secrets.
Command = Sequence[dict[str, Any] | str]


class Reply(NamedTuple):
    status: int  # the exit status that the command would have
    error: str = ""
    result: Any = None
    has_died: bool = False  # or may have been spoilt by an unknown error


class Worker:
    """A `Runner` in a helper process, which starts on the first task, also after `close`."""

    def __init__(self) -> None:
        self.gpus: list[str] = []
        self.helper: Helper | None = None

    def submit(self, task: str, argument: Any, log: Path | None = None) -> None:
        if self.helper is None:
            # We remove the runner's folder, in case it is killed.
            self._folder = tempfile.TemporaryDirectory(prefix="lit-rl-", ignore_cleanup_errors=True)
            variables = {_VISIBLE_GPUS: ",".join(self.gpus)} if self.gpus else {}
            self.helper = Helper("The process", trains=True, variables=variables)
            self.helper.send("lit_rl.experiments.runner:Runner", self._folder.name)
        self._log = log or Path(self._folder.name, "log")
        with writing(self._log):
            self._log.parent.mkdir(parents=True, exist_ok=True)
            self._log.touch()
        self.helper.send("perform", task, argument, self._log)

    def reply(self) -> Reply | None:
        """None while the task goes on."""
        while self.helper is not None and self.helper.is_ready():
            reply, error = self.helper.receive(math.inf)
            if error is not None:
                *_, line = ["", *self._log.read_text(errors="replace").splitlines()]
                reply = Reply(1, f"{error} {line.removeprefix('error: ')[:300]}", has_died=True)
            if reply is not None:  # the first answer only says that the runner has started
                if reply.has_died:
                    self.close()
                return reply
        return None

    def call(self, task: str, argument: Any) -> Any:
        """Wait for the task's result, or raise its error."""
        self.submit(task, argument)
        while (reply := self.reply()) is None:
            time.sleep(0.02)
        if reply.status:
            is_unseen = "__main__" in reply.error or reply.error.startswith("Unknown env")
            kind = InputError if reply.status == 2 else RunError
            raise kind(f"{reply.error} {_IN_A_MODULE}" if is_unseen else reply.error)
        return reply.result

    def interrupt(self) -> None:
        """Make the current run save and stop. Its reply then has status 143."""
        if self.helper is not None:
            self.helper.interrupt()

    def close(self, seconds: float = 10) -> None:
        """A run that it is training has this long to save."""
        if (helper := self.helper) is not None:
            self.helper = None
            with self._folder:
                close_all([helper], seconds)


class Pool(ABC, Generic[T]):
    """Keeps workers busy with the jobs that a subclass chooses, and shows the progress."""

    seconds_to_close: float

    def __init__(self, size: int, deadline: float = math.inf) -> None:
        self.workers = [Worker() for _ in range(size)]
        self.running: dict[Worker, T] = {}
        self.deadline = deadline

    @abstractmethod
    def is_finished(self) -> bool:
        """Whether no job is left to start."""

    @abstractmethod
    def start_on(self, worker: Worker) -> T | None:
        """Give the worker a job, if one can start now."""

    @abstractmethod
    def poll(self, job: T, worker: Worker) -> bool:
        """Look after a running job, and return whether it has ended."""

    @abstractmethod
    def status(self) -> tuple[float, str]:
        """The share that is done, and a line about it."""

    def run(self) -> None:
        """A signal makes the runs save and stop, and then raises as `Trainer.fit` does."""
        with StopSignals() as signals, _Progress() as progress:
            signals.defer()
            try:
                while self.running or not self.is_finished():
                    if signals.received:
                        say("Saving and stopping. Run it again to go on.")
                        raise Stopped(signals.received)
                    if time.monotonic() > self.deadline:
                        say("The time is up. Run it again to go on.")
                        break
                    self._turn()
                    if progress.is_due():
                        progress.show(*self.status())
            finally:
                self._close()
            progress.show(*self.status())

    def give_gpus(self, worker: Worker, count: int) -> None:
        """Let a worker that has yet to start see the least used GPUs; with 0, all of them."""
        if worker.helper is None:
            taken = [gpu for x in self.workers if x.helper is not None for gpu in x.gpus]
            worker.gpus = sorted(_visible_gpus(), key=taken.count)[:count] if count else []

    def _turn(self) -> None:
        idle = next((worker for worker in self.workers if worker not in self.running), None)
        if idle and (job := self.start_on(idle)):
            self.running[idle] = job
            return
        time.sleep(0.5 if idle else 0.1)
        for worker, running in list(self.running.items()):
            if self.poll(running, worker):
                del self.running[worker]

    def _close(self) -> None:
        try:
            close_all([x.helper for x in self.workers if x.helper], self.seconds_to_close)
        finally:
            for worker in self.workers:
                worker.close()


def say(line: str) -> None:
    tqdm.write(line, file=sys.stderr)


def log_of(run: Run) -> Path:
    return run.dir.with_suffix(".log")


def steps_so_far(run: Run) -> float:
    with suppress(ValueError, OSError, LookupError):  # it has no rows yet
        return latest_env_steps(run.metrics_file)
    return 0.0


def as_flags(keys: Mapping[str, Any]) -> list[str]:
    named = {key: _env_name(x) if key in ("env", "data.env") else x for key, x in keys.items()}
    return [f"--{key}={flag_value(value)}" for key, value in named.items()]


def _env_name(env: Any) -> Any:
    """The `module:Name` by which another process finds an env's class or function."""
    if not callable(env):
        return env
    module, name = env.__module__, getattr(env, "__qualname__", "")
    if module == "__main__" or getattr(sys.modules.get(module), name, None) is not env:
        raise InputError(f"data.env is {path_of(env)}. {_IN_A_MODULE}")
    return f"{module}:{name}"


def flag_value(value: Any) -> str:
    data = as_data(value)
    if data == f"<{path_of(value)}>" and not isinstance(value, type):
        raise InputError(
            f"Runs in other processes take no {path_of(value)} object. Give its import path."
        )
    data = whole(data) if isinstance(data, float) else data  # 1e5 and 100000 are one setting
    return data if isinstance(data, str) else json.dumps(data, separators=(",", ":"))


def gpus_for_a_run(config: Mapping[str, Any], keys: Mapping[str, Any]) -> int:
    """0 for a run on the CPU, or one that names its GPUs itself."""
    given = (config.get("trainer") or {}) | {k.removeprefix("trainer."): x for k, x in keys.items()}
    devices = whole(given.get("devices", "auto"))
    if given.get("accelerator") == "cpu":
        return 0
    return 1 if devices == "auto" else max(devices, 0) if isinstance(devices, int) else 0


def _visible_gpus() -> list[str]:
    """The GPUs' ids, as CUDA_VISIBLE_DEVICES writes them."""
    if _VISIBLE_GPUS in os.environ:
        return [name for name in os.environ[_VISIBLE_GPUS].split(",") if name.strip()]
    return list(map(str, range(torch.cuda.device_count())))


class _Progress(tqdm):
    """A bar on a terminal or in a notebook, and plain lines in a log."""

    def __init__(self) -> None:
        layout = "{percentage:3.0f}%|{bar}| {desc}"
        super().__init__(
            total=1, bar_format=layout, disable=not can_draw_bars(), dynamic_ncols=True
        )
        self._shown_at = time.monotonic()

    def is_due(self) -> bool:
        return time.monotonic() - self._shown_at >= (_SECONDS_BETWEEN_LINES if self.disable else 2)

    def show(self, share: float, text: str) -> None:
        self._shown_at = time.monotonic()
        if self.disable:
            say(text)
        else:
            self.n = share
            self.set_description_str(text)
