"""This process's place in a job of several ranks, as its launcher set it up."""

import atexit
import os
import subprocess
import sys
import threading
import time
from functools import cache
from typing import Any

# Read on import: Lightning sets these variables in the first rank too, when it starts the others.
UNDER_TORCHRUN = "TORCHELASTIC_RUN_ID" in os.environ
_STARTED_BY_LIGHTNING = os.environ.get("LOCAL_RANK", "0") != "0" and "RANK" not in os.environ
_PARENT = os.getppid()


def torchrun_hosts_the_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def child_environment() -> dict[str, str]:
    """For a new interpreter, which must be able to import whatever this one can."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


@cache
def end_with_launcher() -> None:
    """Make a rank exit at once if the process that launched it dies."""
    if UNDER_TORCHRUN or _STARTED_BY_LIGHTNING:
        threading.Thread(target=_watch_parent, daemon=True).start()


def _watch_parent() -> None:
    while os.getppid() == _PARENT:
        time.sleep(0.5)
    os._exit(1)


def reap_ranks(launcher: Any, *, now: bool) -> list[int | None]:
    """End the ranks that Lightning started from this one, now or at exit. Return exit codes."""
    children: list[subprocess.Popen] = getattr(launcher, "procs", [])
    children = [child for child in children if isinstance(child, subprocess.Popen)]
    if children and now:
        # Lightning's process observer would react to a child's exit status by sending us SIGKILL.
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
