"""Telling a fault of the machine, which says nothing about a trial's settings, from others."""

import errno
import os
import re
import tempfile
from pathlib import Path

_OF_DISKS = [os.strerror(getattr(errno, x)) for x in ("ENOSPC", "EDQUOT", "EFBIG", "EIO", "ESTALE")]
# An error may come from a worker's env or rank as text, so text is all that we can go by.
_OUT_OF_MEMORY_OR_KILLED = re.compile(
    r"MemoryError|out of memory|allocate memory|bad_alloc|Too many open files"
    r"|A signal stopped it|status -(1|2|9|15)\b|SIGKILL|rank has died"
)
_PROBE_BYTES = 1_000_000


def is_disk_fault(error: str) -> bool:
    return any(text in error for text in _OF_DISKS)


def is_memory_fault_or_kill(error: str) -> bool:
    return bool(_OUT_OF_MEMORY_OR_KILLED.search(error))


def check_room(folder: Path) -> None:
    """Raise OSError if the disk is full, which may have kept a run from telling why it failed."""
    for place in (folder, None):
        with tempfile.TemporaryFile(dir=place) as file:
            file.write(bytes(_PROBE_BYTES))
            file.flush()
