"""Following a run's folder, which may be moved or renamed while the run goes on."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from lit_rl.utils.errors import RunError
from lit_rl.utils.files import writing


class Whereabouts:
    """Holds a file of the folder open, because the system knows where an open file is."""

    def __init__(self, folder: Path) -> None:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)  # a rank on another machine has none yet
            self._file = (folder / ".lock").open("ab")
        self._folder, self._identity = folder, folder.stat()

    def now(self) -> Path:
        with suppress(OSError):
            if os.path.samestat(self._folder.stat(), self._identity):
                return self._folder
        for file in psutil.Process().open_files():
            if file.fd == self._file.fileno():
                self._folder = Path(file.path).parent
                return self._folder
        raise RunError(
            f"{self._folder} was deleted, or moved to another file system. "
            "If it was moved, resume the run from there."
        )

    def close(self) -> None:
        self._file.close()


@dataclass(frozen=True)
class Inside:
    """A path in the folder, wherever that is at the time of use."""

    folder: Whereabouts
    name: Path

    def __fspath__(self) -> str:
        return str(self.folder.now() / self.name)
