"""Sharing the cores with other programs.

OpenMP's threads spin while they wait for each other. If one of them is descheduled, the rest spin
for a whole time slice, at every operation. Using fewer threads would change rounding, so we keep
their number and make them sleep instead.
"""

import ctypes
import os
import time
from contextlib import suppress
from threading import Event, Thread
from weakref import WeakKeyDictionary

import psutil

_SECONDS_BETWEEN_LOOKS = 0.5
_TOLERATED_SHORTAGE = 0.4  # of a core
_MAX_SPARE_THREADS = 32  # libgomp exits the process if a limit stops it creating a thread
# The core count that libgomp sees, which is from before a rank is pinned to its own cores.
_CORES = len(os.sched_getaffinity(0)) if os.path.exists("/proc/stat") else 0
# Env workers, keyed by owner. They are idle while the learner works, so don't compete with it.
ENV_WORKERS = WeakKeyDictionary[object, psutil.Process]()


class FreeCores:
    """Watches how many of this process's cores other programs leave to it."""

    def __init__(self) -> None:
        self._time = time.monotonic()
        self._others = _seconds_of_others() if _CORES else 0

    def look(self) -> int | None:
        """Return how many cores were free lately, or None if it is too soon to measure again."""
        if not _CORES or (seconds := time.monotonic() - self._time) < _SECONDS_BETWEEN_LOOKS:
            return None
        before, self._others, self._time = self._others, _seconds_of_others(), self._time + seconds
        free = len(os.sched_getaffinity(0)) - (self._others - before) / seconds
        return max(1, int(free + _TOLERATED_SHORTAGE))


class Crowding:
    """Makes OpenMP's threads sleep while other programs leave too few cores for them."""

    def __init__(self) -> None:
        self._sleeping: tuple[Thread, Event] | None = None
        self._is_possible = _CORES > 0 and hasattr(ctypes.CDLL(None), "GOMP_parallel")
        self._free = FreeCores()

    @property
    def is_crowded(self) -> bool:
        return self._sleeping is not None

    def look(self, threads: int) -> None:
        """Call this often, with the number of threads that the process is using."""
        if threads == 1 or not self._is_possible or (room := self._free.look()) is None:
            return
        if room >= threads:
            self.close()
        elif self._sleeping is None and 0 < (spare := _CORES + 1 - threads) <= _MAX_SPARE_THREADS:
            done = Event()
            self._sleeping = Thread(target=_hold_threads, args=[spare, done], daemon=True), done
            self._sleeping[0].start()

    def close(self) -> None:
        if self._sleeping is not None:
            (thread, done), self._sleeping = self._sleeping, None
            done.set()
            thread.join()


def _seconds_of_others() -> float:
    """Return the CPU time that other programs have used so far on this process's cores."""
    allowed = os.sched_getaffinity(0)
    cores = [x for index, x in enumerate(psutil.cpu_times(percpu=True)) if index in allowed]
    ours = time.process_time()
    for worker in list(ENV_WORKERS.values()):
        with suppress(psutil.Error):
            ours += sum(worker.cpu_times()[:2])
    return sum(x.user + x.nice + x.system + x.steal for x in cores) - ours


def _hold_threads(count: int, done: Event) -> None:
    """Hold spare threads, because libgomp barely spins when it has more threads than cores.

    GOMP_SPINCOUNT would do the same, but is read only at import. The spare threads sleep, and end
    with the thread that started them.
    """
    library = ctypes.CDLL(None)
    library.GOMP_parallel(library.getpid, None, count + 1, 0)
    done.wait()
