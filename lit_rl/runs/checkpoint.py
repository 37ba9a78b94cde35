"""The checkpoint file: tensors and primitives, with a format version."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch

from lit_rl.errors import InputError
from lit_rl.runs.files import write_atomically

FORMAT_VERSION = 1


def write_checkpoint(path: Path, contents: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    torch.save({"format_version": FORMAT_VERSION, **contents}, buffer)
    write_atomically(path, buffer.getvalue())


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            # torch.load ignores the archive's checksums, and would accept a flipped bit.
            if zipfile.ZipFile(file).testzip() is not None:
                raise zipfile.BadZipFile
            file.seek(0)
            contents = torch.load(file, map_location="cpu", weights_only=True)
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise InputError(f"Can't read {path}: {error.strerror}") from None
    except Exception:  # damage surfaces as almost any kind of error
        raise InputError(f"{path} is corrupt, or is not a lit_rl checkpoint") from None
    version = contents.get("format_version") if isinstance(contents, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{path} has checkpoint format {version}, and this lit_rl reads up to "
            f"{FORMAT_VERSION}. Upgrade lit_rl to open it."
        )
    if version != FORMAT_VERSION or not {"policy", "config", "env_steps"} <= contents.keys():
        raise InputError(f"{path} is not a lit_rl checkpoint")
    return contents
