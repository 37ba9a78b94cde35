"""This process's place in a job of several ranks, as its launcher set it up."""

import atexit
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import cache
from typing import Any

import psutil

# Read on import: Lightning sets these variables in the first rank too, when it starts the others.
UNDER_TORCHRUN = "TORCHELASTIC_RUN_ID" in os.environ
_STARTED_BY_LIGHTNING = os.environ.get("LOCAL_RANK", "0") != "0" and "RANK" not in os.environ
_PARENT = os.getppid()
SWEEP_PID, STOP_FILE = "LIT_RL_SWEEP_PID", "LIT_RL_STOP_FILE"
# Taken out, because they are not meant for our children.
_SWEEP, _STOP_FILE = int(os.environ.pop(SWEEP_PID, 0)), os.environ.pop(STOP_FILE, "")


def child_environment() -> dict[str, str]:
    """For a new interpreter, which must be able to import whatever this one can."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


@cache
def end_with_launcher() -> None:
    """End if the process that started this one dies: a rank at once, a sweep's run after saving."""
    if _SWEEP or UNDER_TORCHRUN or _STARTED_BY_LIGHTNING:
        threading.Thread(target=_watch_sweep if _SWEEP else _watch_parent, daemon=True).start()


def _watch_parent() -> None:
    while os.getppid() == _PARENT:
        time.sleep(0.5)
    os._exit(1)


def _watch_sweep() -> None:
    """On Windows a venv's launcher stands between it and us, and it can't send a signal."""
    with suppress(psutil.NoSuchProcess):
        sweep = psutil.Process(_SWEEP)
        while sweep.is_running() and sweep.status() != psutil.STATUS_ZOMBIE:
            with suppress(FileNotFoundError):  # a worker may be asked again, for a later run
                os.remove(_STOP_FILE)
                signal.raise_signal(signal.SIGTERM)
            time.sleep(0.25)
    signal.raise_signal(signal.SIGTERM)


def reap_ranks(launcher: Any, *, now: bool) -> list[int | None]:
    """End the ranks that Lightning started from this one, now or at exit; give their statuses."""
    children: list[subprocess.Popen] = getattr(launcher, "procs", [])
    children = [child for child in children if isinstance(child, subprocess.Popen)]
    if children and now:
        # Lightning's observer would answer a child's exit status by killing us with SIGKILL.
        launcher.procs.clear()
        _wait_or_kill(children)
    elif children:  # they are running the same script, and may go on to another fit
        atexit.register(_wait_or_kill, children)
    return [child.returncode for child in children]


def _wait_or_kill(children: list[subprocess.Popen], seconds: float = 10) -> None:
    deadline = time.monotonic() + seconds
    for child in children:
        try:
            child.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()
