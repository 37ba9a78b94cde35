"""Sharing the cores with other programs.

OpenMP's threads spin while they wait for each other. If one of them has lost its core, the rest
spin for a whole time slice, at every operation. Fewer threads would round differently, so their
number stays, and they sleep instead.
"""

import ctypes
import os
import sys
import time
from threading import Event, Thread

import psutil

_SECONDS_BETWEEN_LOOKS = 0.5
_TOLERATED_SHORTAGE = 0.4  # of a core


class Crowding:
    """Makes OpenMP's threads sleep while other programs leave too few cores for them."""

    def __init__(self) -> None:
        self._sleeping: tuple[Thread, Event] | None = None
        self._is_possible = sys.platform == "linux" and hasattr(ctypes.CDLL(None), "GOMP_parallel")
        self._seen = time.monotonic(), self._available_seconds() if self._is_possible else 0

    @property
    def is_crowded(self) -> bool:
        return self._sleeping is not None

    def look(self, threads: int) -> None:
        """Call this often, with the number of threads that the process is using."""
        (then, before), now = self._seen, time.monotonic()
        if threads == 1 or not self._is_possible or now - then < _SECONDS_BETWEEN_LOOKS:
            return
        self._seen = now, (available := self._available_seconds())
        if (available - before) / (now - then) >= threads - _TOLERATED_SHORTAGE:
            self.close()
        elif self._sleeping is None:
            done = Event()
            self._sleeping = Thread(target=_hold_spare_threads, args=[done], daemon=True), done
            self._sleeping[0].start()

    def close(self) -> None:
        if self._sleeping is not None:
            (thread, done), self._sleeping = self._sleeping, None
            done.set()
            thread.join()

    @staticmethod
    def _available_seconds() -> float:
        """The time so far that this process's cores were idle, or its own."""
        allowed = os.sched_getaffinity(0)
        cores = [x for index, x in enumerate(psutil.cpu_times(percpu=True)) if index in allowed]
        return time.process_time() + sum(x.idle + x.iowait for x in cores)


def _hold_spare_threads(done: Event) -> None:
    """GOMP_SPINCOUNT is read only at import. But libgomp barely spins with more threads than cores.

    The spare ones sleep, and end with the thread that started them.
    """
    library = ctypes.CDLL(None)
    library.GOMP_parallel(library.getpid, None, (os.cpu_count() or 1) + 1, 0)
    done.wait()
