"""Writing a file so that it is either whole or as it was."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lit_rl.errors import RunError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a full disk and its like by the file's name."""
    try:
        yield
    except OSError as error:
        raise RunError(f"Can't write {path}: {error.strerror}. Earlier saves stand.") from None


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")  # beside it: a rename can't cross disks
    with writing(path):
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
