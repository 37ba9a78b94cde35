"""Optuna's journal file, mended where a kill or a full disk has torn a line."""

import json
from pathlib import Path
from typing import Any

from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock

from lit_rl.utils.files import write_atomically


class Journal(JournalFileBackend):
    """Optuna skips a torn last line, but would append to it, and then fail on it for good."""

    def __init__(self, path: Path) -> None:
        super().__init__(str(path), lock := _MendingLock(path))
        lock.acquire()
        lock.release()


class _MendingLock(JournalFileOpenLock):  # the other kind needs rights on Windows
    """Every writer holds this lock, so a torn line that its holder finds will never be finished."""

    def __init__(self, path: Path) -> None:
        super().__init__(str(path), grace_period=10)
        self._path, self._checked = path, 0  # the bytes that are known to be whole lines

    def acquire(self) -> Any:
        super().acquire()
        try:
            self._mend()
        except BaseException:
            self.release()
            raise
        return True

    def _mend(self) -> None:
        with self._path.open("rb") as file:
            file.seek(self._checked)
            lines = list(file)
        whole = b"".join(map(_whole_part, lines))
        if whole != b"".join(lines):
            write_atomically(self._path, self._path.read_bytes()[: self._checked] + whole)
        self._checked += len(whole)


def _whole_part(line: bytes) -> bytes:
    """The line's entry, without a torn one that it may have been appended to."""
    entry = line[max(0, line.rfind(b'{"op_code":')) :]
    try:
        json.loads(entry)
    except ValueError:
        return b""
    return entry if entry.endswith(b"\n") else b""
