"""A buffer's records on disk, in files that are each written once."""

import io
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from os import PathLike
from pathlib import Path

import torch

from lit_rl.data.replay.ragged import Records, as_arrays, from_arrays
from lit_rl.data.replay.storage import RecordStorage
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.utils.errors import InputError
from lit_rl.utils.files import write_atomically, writing

_FILE_BYTES = 32_000_000  # also the most that a checkpoint has left to write


class MissingReplay(Exception):
    """Says why the saved records can't be read."""


class ReplayFiles:
    """Writes new records in the background. Each file's name has its id range and checksum."""

    def __init__(self, folder: PathLike, storage: RecordStorage, names: list[str]) -> None:
        """`names` are the files that already hold the storage's records, if any do."""
        self._folder, self._storage, self._names = folder, storage, list(names)
        self._saved = storage.written if names else storage.oldest
        self._writer = ThreadPoolExecutor(1)
        self._pending: Future[str] | None = None

    def keep_up(self, incoming: int) -> None:
        """Write unsaved records if they fill a file, or if incoming ones would overwrite them."""
        storage = self._storage
        unsaved = storage.written - self._saved
        if unsaved >= self._records_per_file() or unsaved + incoming > storage.max_size:
            self._write_new()

    def flush(self) -> list[str]:
        """The files that hold the buffer as it is now, once all are on disk."""
        self._write_new()
        self._wait()
        self._names = [name for name in self._names if ids_of(name).stop > self._storage.oldest]
        return list(self._names)

    def close(self) -> None:
        self._writer.shutdown()

    def _records_per_file(self) -> int:
        size = self._storage.columns.record_bytes(len(self._storage))
        return max(1, int(_FILE_BYTES // max(1, size)))

    def _write_new(self) -> None:
        storage = self._storage
        while (first := self._saved) < storage.written:
            self._saved = min(storage.written, first + self._records_per_file() * 2)
            records = storage.columns.read(storage.slots(first, self._saved))
            self._wait()
            self._pending = self._writer.submit(self._write, first, self._saved, as_arrays(records))

    def _wait(self) -> None:
        if self._pending is not None:
            self._names.append(self._pending.result())
            self._pending = None

    def _write(self, first: int, end: int, records: Arrays) -> str:
        content = io.BytesIO()
        torch.save({key: torch.from_numpy(item) for key, item in records.items()}, content)
        name = f"{first:012}-{end:012}-{zlib.crc32(content.getbuffer()):08x}.records"
        with writing(folder := Path(self._folder)):
            folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / name, content.getvalue())
        return name


def remove_all_but(folder: Path, names: list[str]) -> None:
    for path in folder.glob("*-*-*.records*"):
        if path.name not in names:
            with suppress(PermissionError):  # Windows keeps an open file; the next save tries again
                path.unlink(missing_ok=True)


def ids_of(name: str) -> range:
    return range(*map(int, name.split("-")[:2]))


def read_records(folder: Path, name: str) -> Records:
    path = folder / Path(name).name
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        raise MissingReplay(f"{path} is missing") from None
    except OSError as error:  # this may be temporary, so don't discard the buffer for it
        raise InputError(f"Can't read {path}: {error.strerror}") from None
    if not name.endswith(f"-{zlib.crc32(content):08x}.records"):
        raise MissingReplay(f"{path} is corrupt")
    tensors = torch.load(io.BytesIO(content), weights_only=True)
    return from_arrays({key: tensor.numpy() for key, tensor in tensors.items()})
