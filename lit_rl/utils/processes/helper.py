"""The trainer's end of a helper process.

Helpers are fresh interpreters, not `multiprocessing` children. So they import torch only if they
need it, they don't rerun the user's script, and their envs may start processes of their own.
"""

import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

import cloudpickle

from lit_rl.utils.errors import InputError, RunError, first_line
from lit_rl.utils.processes.inbox import Inbox
from lit_rl.utils.processes.launcher import child_environment

SECONDS_TO_START = 120
Reply = tuple[Any, Exception | None]


class Helper:
    """A remote object. Send a class and its arguments first, and then calls to its methods."""

    def __init__(self, name: str, spins: bool = False) -> None:
        """With `spins`, both ends busy-wait briefly before they block, so each needs a core."""
        if os.name != "posix":
            raise InputError("Workers and evaluation processes need Linux or macOS")
        self.name = name
        self.connection, theirs = Pipe()
        self._inbox = Inbox(self.connection, spins)
        with theirs:
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "lit_rl.utils.processes.serve",
                    str(theirs.fileno()),
                    str(os.getpid()),
                    str(int(spins)),
                ],
                env=child_environment() | {"OMP_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def send(self, method: Any, *arguments: Any, has_code: bool = True) -> None:
        try:
            message = (cloudpickle if has_code else pickle).dumps((method, arguments))
        except Exception as error:
            raise InputError(f"Can't send the env to a worker: {first_line(error)}") from None
        self._sent_at = time.monotonic()
        with suppress(OSError):  # if it has died, `receive` says so
            self.connection.send_bytes(message)

    def is_ready(self) -> bool:
        """Whether `receive` would return at once."""
        return self._inbox.wait(0) or self.process.poll() is not None

    def receive(self, seconds: float, task: str = "") -> Reply:
        """Return a result or an error. The timeout of `seconds` counts from the last `send`."""
        deadline = self._sent_at + seconds
        with suppress(EOFError, OSError):
            # An env's own child may hold the pipe open, so watch the process too.
            while (ready := self._inbox.wait(0.2)) or self.process.poll() is None:
                if ready:
                    return pickle.loads(self.connection.recv_bytes())
                if time.monotonic() > deadline:
                    cause = f"timed out after {seconds:g} s {task} (data.step_timeout)"
                    return None, RunError(f"{self.name} {cause}.")
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        return None, RunError(f"{self.name} died, with exit status {self.process.returncode}.")


def close_all(helpers: Sequence[Helper], seconds: float = 5) -> None:
    """Give the helpers `seconds` to shut down, and then kill their process groups."""
    for helper in helpers:
        helper.connection.close()
    deadline = time.monotonic() + seconds
    for helper in helpers:
        with suppress(subprocess.TimeoutExpired):
            helper.process.wait(max(0, deadline - time.monotonic()))
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(helper.process.pid, signal.SIGKILL)
        helper.process.wait()
