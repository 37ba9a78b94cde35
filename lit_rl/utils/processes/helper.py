"""The owner's end of a helper process, which steps envs, evaluates, or trains a sweep's runs.

Helpers are fresh interpreters, not `multiprocessing` children. So they import torch only if they
need it, they don't rerun the user's script, and their envs may start processes of their own.
"""

import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

import cloudpickle

from lit_rl.utils.errors import InputError, RunError, first_line
from lit_rl.utils.processes import serve
from lit_rl.utils.processes.launcher import child_environment

SECONDS_TO_START = 120
Reply = tuple[Any, Exception | None]


class Helper:
    """A remote object. Send a class, or its `module:Name`, with its arguments, and then calls.

    Args:
        name: What errors call it.
        spins: Both ends busy-wait briefly before they block, so each needs a core.
        trains: It holds a run, which saves and stops on a signal, on `interrupt`, or when its owner
            closes it or dies. Any other helper ignores signals, and is killed if its owner dies.
        variables: Further environment variables.
    """

    def __init__(
        self,
        name: str,
        spins: bool = False,
        trains: bool = False,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        if os.name != "posix" and not trains:
            raise InputError("Workers and evaluation processes need Linux or macOS")
        self.name, self._spins = name, spins
        self.connection, theirs = Pipe()
        threads = {} if trains else {"OMP_NUM_THREADS": "1"}
        inheritance: dict[str, Any] = {"pass_fds": [theirs.fileno()]}
        if sys.platform == "win32":
            os.set_handle_inheritable(theirs.fileno(), True)
            inheritance = {"close_fds": False}
        arguments = theirs.fileno(), os.getpid(), int(spins), int(trains)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", serve.__name__, *map(str, arguments)],
                env={**child_environment(), **threads, **(variables or {})},
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # so that Ctrl-C reaches only its owner
                **inheritance,
            )

    def send(self, method: Any, *arguments: Any, has_code: bool = True) -> None:
        try:
            message = (cloudpickle if has_code else pickle).dumps((method, arguments))
        except Exception as error:
            raise InputError(f"Can't send the env to a worker: {first_line(error)}") from None
        self._sent_at = time.monotonic()
        with suppress(OSError):  # if it has died, `receive` says so
            self.connection.send_bytes(message)

    def interrupt(self) -> None:
        with suppress(OSError):
            self.connection.send_bytes(serve.INTERRUPT)

    def is_ready(self) -> bool:
        """Whether `receive` would return at once."""
        with suppress(OSError):  # on Windows, polling a closed pipe raises
            return serve.has_message(self.connection, 0) or self.process.poll() is not None
        return True

    def receive(self, seconds: float, task: str = "") -> Reply:
        """Return a result or an error. The timeout of `seconds` counts from the last `send`."""
        with suppress(EOFError, OSError):
            while not serve.has_message(self.connection, 0.2, self._spins):
                # An env's own child may hold the pipe open, so watch the process too.
                if self.process.poll() is not None and not self.connection.poll():
                    raise EOFError
                if time.monotonic() > self._sent_at + seconds:
                    cause = f"timed out after {seconds:g} s {task} (data.step_timeout)"
                    return None, RunError(f"{self.name} {cause}.")
            return pickle.loads(self.connection.recv_bytes())
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        return None, RunError(f"{self.name} died, with exit status {self.process.returncode}.")


def close_all(helpers: Sequence[Helper], seconds: float = 5) -> None:
    """Give the helpers `seconds` to shut down, and then kill them and all that they started."""
    deadline = time.monotonic() + seconds
    try:
        for helper in helpers:
            helper.connection.close()
        for helper in helpers:
            with suppress(subprocess.TimeoutExpired):
                helper.process.wait(max(0, deadline - time.monotonic()))
    finally:
        for helper in helpers:
            if os.name == "posix":
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(helper.process.pid, signal.SIGKILL)
            helper.process.kill()
            helper.process.wait()
