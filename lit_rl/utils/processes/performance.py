"""Changing Linux and glibc defaults that slow training. On other systems this does nothing."""

import ctypes
import os
import platform
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from lit_rl.utils.processes import ranks

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def reuse_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, so each update would fault them in again."""
    users_own = any(name.startswith("MALLOC_") and "THRESHOLD" in name for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not users_own:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # the most that it accepts
        libc.mallopt(_M_TRIM_THRESHOLD, 512 * 2**20)


def settle_on_own_cores() -> Callable[[], None]:
    """Give each CPU rank of a machine its own cores, and return a function that undoes it.

    Gloo's threads wake many times in an all-reduce. Without pinning, one preempts the thread whose
    lock it needs, or the other rank, and a transfer of 0.3 ms takes 3 ms.

    All ranks call this together.
    """
    if sys.platform != "linux":
        return lambda: None
    allowed = sorted(os.sched_getaffinity(0))
    me = socket.gethostname(), allowed, os.getpid()
    peers = [rank for rank in ranks.gather(me) if rank[:2] == me[:2]]
    place, share = peers.index(me), len(allowed) // len(peers)
    mine = allowed[place * share : (place + 1) * share] or allowed
    _set_threads(mine, os.SCHED_BATCH)  # such a thread does not preempt others when it wakes
    return lambda: _set_threads(allowed, os.SCHED_OTHER)


def _set_threads(cores: list[int], gloo_policy: int) -> None:
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # it has ended, or a sandbox forbids this
            os.sched_setaffinity(int(thread.name), cores)
            if "gloo" in (thread / "comm").read_text():
                os.sched_setscheduler(int(thread.name), gloo_policy, os.sched_param(0))
