"""The limits that a container, Slurm or systemd sets on this process, in cgroup v1 or v2."""

import math
import os
from collections.abc import Iterator
from pathlib import Path


def memory_limit(root: Path = Path("/")) -> float:
    """In bytes; infinity where there is none."""
    names = "memory.max", "memory.limit_in_bytes"
    limits = (x for folder in _groups("memory", root) for x in _numbers(folder, *names))
    return min(limits, default=math.inf)


def cpu_quota(root: Path = Path("/")) -> float:
    """In cores; infinity where there is none."""
    names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
    pairs = (_numbers(folder, *names) for folder in _groups("cpu", root))
    return min((x[0] / x[1] for x in pairs if len(x) == 2), default=math.inf)


def _groups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's group and of those above it, whose limits bind it too."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers == "" or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / x for x in (group, *group.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """The integers in the readable files. "max" and -1 mean no limit, and are left out."""
    texts = (file.read_text() for name in names if os.access(file := folder / name, os.R_OK))
    return [int(word) for text in texts for word in text.split() if word.isdigit()]
