"""Waiting for a message from another process."""

import os
import select
import time
from multiprocessing.connection import Connection

_SPIN_SECONDS = 1e-3  # enough for a small policy to act between two steps


class Inbox:
    """Waits on a connection. With `spins`, it busy-waits briefly before it blocks.

    Waking a process takes as long as several steps of a fast env. The busy-wait yields the core to
    any other process that wants it.
    """

    def __init__(self, connection: Connection, spins: bool) -> None:
        self._poller, self._spins = select.poll(), spins
        self._poller.register(connection, select.POLLIN)

    def wait(self, seconds: float | None) -> bool:
        """Whether a message, or the end of the connection, has come within this long."""
        if self._spins and seconds != 0:
            deadline = time.perf_counter() + _SPIN_SECONDS
            while not self._poller.poll(0) and time.perf_counter() < deadline:
                os.sched_yield()
        return bool(self._poller.poll(None if seconds is None else 1000 * seconds))
