"""A process that imports torch once, and then checks or trains one config after another."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import yaml

from lit_rl.utils.config_files import as_yaml
from lit_rl.utils.errors import InputError, RunError
from lit_rl.utils.files import writing
from lit_rl.utils.processes.launcher import STOP_FILE, SWEEP_PID, child_environment

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
IN_A_MODULE = (
    "Runs train in other processes, which can't see what a script or a notebook defines or "
    "registers. Put that at the top level of a module, and name an env as module:Name."
)


class Command(TypedDict):
    """The arguments of a `fit`. They go through a pipe, since they may hold secrets."""

    configs: list[str]  # the texts of config files
    flags: list[str]


def command(*configs: dict[str, Any], flags: Sequence[str] = ()) -> Command:
    return {"configs": list(map(as_yaml, configs)), "flags": list(flags)}


class Reply(NamedTuple):
    status: int  # the exit status that the command would have
    error: str = ""
    result: Any = None
    has_died: bool = False


class Worker:
    """A subprocess running `cli/worker.py`. It starts on the first task, also after `close`.

    If this process dies, the worker saves its run and ends.
    """

    def __init__(self, gpus: Sequence[str] = ()) -> None:
        self.gpus = list(gpus)
        self._process: subprocess.Popen[str] | None = None

    def submit(self, task: str, argument: Any, log: Path | None = None) -> None:
        process = self._process = self._process or self._start()
        self._log = log or self._folder / "log"
        self._stop_file.unlink(missing_ok=True)
        with writing(self._log):
            self._log.parent.mkdir(parents=True, exist_ok=True)
            self._log.touch()
        request = {"task": task, "argument": argument, "log": str(self._log)}
        with suppress(OSError):  # if it has died, `reply` says so
            print(json.dumps(request), file=process.stdin, flush=True)

    def reply(self) -> Reply | None:
        """None while the task goes on."""
        assert self._process is not None
        status, answer = self._process.poll(), self._folder / "reply"
        if answer.exists():
            reply = Reply(**yaml.safe_load(answer.read_bytes()))
            answer.unlink()
            if reply.has_died:  # an unknown error may have spoilt the process
                self.close()
            return reply
        if status is None:
            return None
        cause = f"The process ended with status {status}: {_last_line(self._log)}"
        self.close()
        return Reply(status or 1, cause, has_died=True)

    def call(self, task: str, argument: Any) -> Any:
        """Wait for the task's result, or raise its error."""
        self.submit(task, argument)
        while (reply := self.reply()) is None:
            time.sleep(0.05)
        if reply.status:
            error = reply.error
            if "__main__" in error or (error.startswith("Unknown env")):
                error += f" {IN_A_MODULE}"
            raise (InputError if reply.status == 2 else RunError)(error)
        return reply.result

    def ask_to_stop(self) -> None:
        """Make the current run save and stop. Its reply then has status 143."""
        if self._process is not None:
            self._stop_file.touch()

    def close(self, seconds: float | None = 10) -> None:
        if (process := self._process) is None:
            return
        self._process = None
        try:
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=seconds)  # closing its stdin tells it to exit
        finally:
            if os.name == "posix":  # also kill its other ranks, which may still be running
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.wait()
            self._temporary.cleanup()

    def _start(self) -> subprocess.Popen[str]:
        self._temporary = tempfile.TemporaryDirectory(prefix="lit-rl-", ignore_cleanup_errors=True)
        self._folder = Path(self._temporary.name)
        self._stop_file = self._folder / "stop"
        return subprocess.Popen(
            [sys.executable, "-m", "lit_rl", "_worker", str(self._folder / "reply")],
            env=_watching_environment(self._stop_file, self.gpus),
            stdin=subprocess.PIPE,
            text=True,
            start_new_session=True,  # so that Ctrl-C reaches it once, through us
        )


def _watching_environment(stop_file: Path, gpus: Sequence[str]) -> Mapping[str, str]:
    """Variables that make a child stop with this process or on `stop_file`, and set its GPUs."""
    variables = {SWEEP_PID: str(os.getpid()), STOP_FILE: str(stop_file)}
    return child_environment() | variables | ({VISIBLE_GPUS: ",".join(gpus)} if gpus else {})


def _last_line(log: Path) -> str:
    *_, line = ["", *log.read_text(errors="replace").splitlines()]
    return line.removeprefix("error: ")[:300]
