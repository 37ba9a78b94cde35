"""Changing Linux and glibc defaults that slow training. On other systems this does nothing."""

import ctypes
import os
import platform
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch

from lit_rl.optim.compilation import kernels
from lit_rl.trainer.callbacks.base import Row, RunCallback
from lit_rl.utils.processes import ranks
from lit_rl.utils.processes.crowding import ENV_WORKERS, FreeCores

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MAX_SPARE_THREADS = 32  # libgomp exits the process if a limit stops it creating a thread
# The core count that libgomp sees, which is from before a rank is pinned to its own cores.
_CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 0


class CpuSetup(RunCallback):
    def __init__(self) -> None:
        self._undo = ExitStack()
        self._free_cores = FreeCores()
        self._is_crowded = False
        self._spare_threads: ThreadPoolExecutor | None = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        reuse_freed_memory()
        if sys.platform == "linux" and trainer.world_size > 1 and pl_module.device.type == "cpu":
            self._undo.callback(_place_threads, os.sched_getaffinity(0), os.SCHED_OTHER)
            # A thread with this policy does not preempt others when it wakes.
            _place_threads(_cores_of_this_rank(), os.SCHED_BATCH)
        self._undo.callback(self._spin)
        self._undo.callback(kernels.limit_threads, None)
        self._free_cores, self._is_crowded = FreeCores(), False

    def on_train_batch_start(self, *_: Any) -> None:
        if not self._is_crowded:
            self._spin()

    def after_hooks(self, row: Row) -> None:
        threads = torch.get_num_threads()
        if (free := self._free_cores.look()) is not None:
            kernels.limit_threads(free)
            self.trainer.datamodule.use_cores(free)
            self._is_crowded = free < threads
        # A batch is collected next, and between two actions the envs' workers need the cores.
        if threads > 1 and (self._is_crowded or ENV_WORKERS) and self._spare_threads is None:
            self._sleep(threads)

    def close(self) -> None:
        self._undo.close()

    def _sleep(self, threads: int) -> None:
        """Make the threads of torch's own operators sleep while they wait for each other.

        If one is descheduled, the rest would spin for a whole time slice, at every operation.
        Fewer threads would change rounding, and GOMP_SPINCOUNT is read only at import. But libgomp
        barely spins if it has more threads than cores, so another thread holds idle ones.
        """
        library, spare = ctypes.CDLL(None), _CORES + 1 - threads
        if hasattr(library, "GOMP_parallel") and 0 < spare <= _MAX_SPARE_THREADS:
            self._spare_threads = ThreadPoolExecutor(1)
            self._spare_threads.submit(library.GOMP_parallel, library.getpid, None, spare + 1, 0)

    def _spin(self) -> None:
        if self._spare_threads is not None:
            self._spare_threads.shutdown()
            self._spare_threads = None


def reuse_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, so each update would fault them in again."""
    users_own = any(name.startswith("MALLOC_") and "THRESHOLD" in name for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not users_own:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # the most that it accepts
        libc.mallopt(_M_TRIM_THRESHOLD, 512 * 2**20)


def _cores_of_this_rank() -> set[int]:
    """Share the machine's cores out. All ranks call this together.

    Gloo's threads wake many times in an all-reduce. Without pinning, one preempts the thread whose
    lock it needs, or the other rank, and a transfer of 0.3 ms takes 3 ms.
    """
    allowed = sorted(os.sched_getaffinity(0))
    me = socket.gethostname(), allowed, os.getpid()
    peers = [rank for rank in ranks.gather(me) if rank[:2] == me[:2]]
    place, share = peers.index(me), len(allowed) // len(peers)
    return set(allowed[place * share : (place + 1) * share] or allowed)


def _place_threads(cores: set[int], gloo_policy: int) -> None:
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # it has ended, or a sandbox forbids this
            os.sched_setaffinity(int(thread.name), cores)
            if "gloo" in (thread / "comm").read_text():
                os.sched_setscheduler(int(thread.name), gloo_policy, os.sched_param(0))
