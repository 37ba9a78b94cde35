"""Waiting for a message from another process."""

import os
import select
import time
from multiprocessing.connection import Connection

_SECONDS_AWAKE = 1e-3  # enough for a small policy to act between two steps


class Inbox:
    """Waking a process takes as long as several steps of a quick env, so one that `spins` first
    stays awake for a moment. It leaves the core to whatever else wants it."""

    def __init__(self, connection: Connection, spins: bool) -> None:
        self._poller, self._spins = select.poll(), spins
        self._poller.register(connection, select.POLLIN)

    def wait(self, seconds: float | None) -> bool:
        """Whether a message, or the end of the connection, has come within this long."""
        if self._spins and seconds != 0:
            deadline = time.perf_counter() + _SECONDS_AWAKE
            while not self._poller.poll(0) and time.perf_counter() < deadline:
                os.sched_yield()
        return bool(self._poller.poll(None if seconds is None else 1000 * seconds))
