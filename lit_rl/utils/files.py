"""Writing files atomically."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from lit_rl.utils.errors import InputError, RunError

SECONDS_TO_WAIT = 5.0


class FileInUse(RunError):
    """Another program holds the file, so a later try may work."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an `OSError`, such as a full disk, into a `RunError` that names the file."""
    try:
        yield
    except OSError as error:
        raise RunError(f"Can't write {path}: {error.strerror}. Earlier files are intact.") from None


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
    with replacing(path) as file:
        file.write(content)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` once it is completely written."""
    partial = path.with_name(f".{path.name}.partial")  # in the same folder, so the rename is atomic
    with writing(path):
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            _rename(partial, path)
        finally:
            partial.unlink(missing_ok=True)


def _rename(source: Path, target: Path) -> None:
    """Retry, because Windows refuses the rename while another program has the target open."""
    deadline = time.monotonic() + SECONDS_TO_WAIT
    while True:
        try:
            source.replace(target)
        except PermissionError:
            if time.monotonic() > deadline:
                raise FileInUse(f"Can't replace {target}: another program holds it.") from None
            time.sleep(0.05)
        else:
            return
