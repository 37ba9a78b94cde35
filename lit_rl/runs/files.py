"""Writing a file so that it is either whole or as it was."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lit_rl.errors import InputError, RunError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a full disk and its like by the file's name."""
    try:
        yield
    except OSError as error:
        raise RunError(f"Can't write {path}: {error.strerror}. Earlier saves stand.") from None


def output_path(path: str | os.PathLike[str], *suffixes: str) -> Path:
    """Where a command writes its result. The suffix keeps it from replacing a file of a run."""
    found = Path(path).expanduser()
    if found.suffix.lower() not in suffixes or found.is_dir():
        raise InputError(f"{path} must be a file name that ends in {' or '.join(suffixes)}")
    try:
        found.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Can't create the folder of {path}: {error.strerror}") from None
    if not os.access(found.parent, os.W_OK):
        raise InputError(f"Can't write to the folder of {path}")
    return found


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
