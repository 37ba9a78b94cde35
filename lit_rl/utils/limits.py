"""Limits on sizes, checked before anything of that size is allocated."""

import shutil
from pathlib import Path

import psutil

from lit_rl.utils import cgroup
from lit_rl.utils.errors import InputError

MAX_SIZE = 2**24  # values in one observation array, or discrete actions; exact in float32
MAX_DEPTH = 32  # of nested spaces
CHUNK = 2048  # the most samples in one forward pass, which bounds the memory for activations
CRITIC_WARMUP_BATCHES = 20  # for which PPO keeps the actor of a clone frozen, by default
RECENT_EPISODES = 100  # the training episodes over which logged means are taken


def check_size(what: str, size: int) -> None:
    if size > MAX_SIZE:
        raise InputError(f"{what} has size {size:,}, and the limit is {MAX_SIZE:,}")


def check_memory(what: str, needed_bytes: float, remedy: str) -> None:
    if needed_bytes > (memory := _machine_bytes()):
        raise InputError(
            f"{what} would take about {_size(needed_bytes)}, "
            f"and this machine has {_size(memory)}. {remedy}"
        )


def check_disk(what: str, needed_bytes: float, folder: Path, remedy: str) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if needed_bytes > (free := shutil.disk_usage(existing).free):
        raise InputError(
            f"{what} would take about {_size(needed_bytes)}, "
            f"and {folder} has {_size(free)} free. {remedy}"
        )


def _machine_bytes() -> float:
    limits = [psutil.virtual_memory().total, cgroup.memory_limit()]
    if psutil.LINUX:  # `ulimit -v`, which is negative where there is none
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return min(limit for limit in limits if limit > 0)


def _size(count: float) -> str:
    unit, name = (1e9, "GB") if count >= 1e8 else (1e6, "MB") if count >= 1e5 else (1e3, "kB")
    return f"{count / unit:,.1f} {name}"
