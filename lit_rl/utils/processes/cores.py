"""How many threads to use. More threads than cores can be many times slower than one."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lit_rl.utils.cgroup import cpu_quota
from lit_rl.utils.processes import ranks

# The forward-pass multiply-adds that keep one more thread busy for longer than it takes to wake.
_WORK_PER_THREAD = 4_000_000


def own_cores() -> int:
    """This rank's share of the cores that it may run on. All ranks call this together."""
    host, mine = socket.gethostname(), _allowed_cores()
    neighbours = [cores for name, cores in ranks.gather((host, mine)) if name == host]
    share = len(mine) / sum(bool(mine & cores) for cores in neighbours)
    return max(1, int(min(share, cpu_quota() / len(neighbours))))


def useful_threads(work: int, cores: int) -> int:
    """Torch threads for a forward pass of `work` multiply-adds."""
    return max(1, min(cores, work // _WORK_PER_THREAD))


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    set_threads(count)
    try:
        yield
    finally:
        set_threads(before)


def set_threads(count: int) -> None:
    if count != torch.get_num_threads():  # each call starts a new pool of threads
        torch.set_num_threads(count)


def _allowed_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))
