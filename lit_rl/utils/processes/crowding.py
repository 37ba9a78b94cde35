"""How many of this process's cores other programs leave to it."""

import os
import time
from contextlib import suppress
from weakref import WeakKeyDictionary

import psutil

_SECONDS_BETWEEN_LOOKS = 0.5
_TOLERATED_SHORTAGE = 0.4  # of a core
_CAN_LOOK = os.path.exists("/proc/stat")
# Env workers, keyed by owner. They are idle while the learner works, so don't compete with it.
ENV_WORKERS = WeakKeyDictionary[object, psutil.Process]()


class FreeCores:
    def __init__(self) -> None:
        self._time = time.monotonic()
        self._others = _seconds_of_others() if _CAN_LOOK else 0

    def look(self) -> int | None:
        """Return how many cores were free lately, or None if it is too soon to measure again."""
        if not _CAN_LOOK or (seconds := time.monotonic() - self._time) < _SECONDS_BETWEEN_LOOKS:
            return None
        before, self._others, self._time = self._others, _seconds_of_others(), self._time + seconds
        free = len(os.sched_getaffinity(0)) - (self._others - before) / seconds
        return max(1, int(free + _TOLERATED_SHORTAGE))


def _seconds_of_others() -> float:
    """Return the CPU time that other programs have used so far on this process's cores."""
    allowed = os.sched_getaffinity(0)
    cores = [x for index, x in enumerate(psutil.cpu_times(percpu=True)) if index in allowed]
    ours = time.process_time()
    for worker in list(ENV_WORKERS.values()):
        with suppress(psutil.Error):
            ours += sum(worker.cpu_times()[:2])
    return sum(x.user + x.nice + x.system + x.steal for x in cores) - ours
