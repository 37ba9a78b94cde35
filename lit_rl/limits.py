"""Limits on sizes, checked before anything of that size is allocated."""

import shutil
from pathlib import Path

import psutil

from lit_rl.errors import InputError

MAX_SIZE = 2**24  # numbers in one array of an observation, or choices; float32 holds such an index
MAX_DEPTH = 32  # of nested spaces
CHUNK = 2048  # the most samples in one forward pass, which bounds the memory for activations


def check_size(what: str, size: int) -> None:
    if size > MAX_SIZE:
        raise InputError(f"{what} has size {size:,}, and the limit is {MAX_SIZE:,}")


def check_memory(what: str, needed_bytes: float, remedy: str) -> None:
    if needed_bytes > (memory := _machine_bytes()):
        raise InputError(
            f"{what} would take about {needed_bytes / 1e9:,.1f} GB, "
            f"and this machine has {memory / 1e9:,.1f} GB. {remedy}"
        )


def check_disk(what: str, needed_bytes: float, folder: Path, remedy: str) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if needed_bytes > (free := shutil.disk_usage(existing).free):
        raise InputError(
            f"{what} would take about {needed_bytes / 1e9:,.1f} GB, "
            f"and {folder} has {free / 1e9:,.1f} GB free. {remedy}"
        )


def _machine_bytes() -> int:
    total = psutil.virtual_memory().total
    try:
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # no cgroup, or a limit of "max"
        return total
