"""The checkpoint file: tensors and primitives, with a format version."""

import errno
import io
import zipfile
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lit_rl.policy.migration import migrated
from lit_rl.utils.errors import InputError, RunError
from lit_rl.utils.files import write_atomically
from lit_rl.utils.notices import warn_once

FORMAT_VERSION = 3
_ARRAY, _SCALAR = "__ndarray__", "__numpy_scalar__"
_PLAIN = (bool, int, float, str, torch.device, torch.dtype)
_ITEMS = (bool, int, float, complex, str, bytes)
# The entries that we or Lightning fill. The others hold the state of a user's callback or module.
_OWN_ENTRIES = {
    "config", "env_steps", "envs", "epoch", "files", "fingerprints", "global_step",
    "hyper_parameters", "loops", "lr_schedulers", "optimizer_states", "policy", "score",
    "selection", "training",
}  # fmt: skip


class CorruptCheckpoint(InputError):
    pass


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Read a checkpoint, and migrate it to the current format."""
    return opened(read_packed(path), path)


def packed(contents: dict[str, Any]) -> dict[str, Any]:
    """The contents in the form that is saved, with the format version."""
    return pack(contents, "") | {"format_version": FORMAT_VERSION}


def write_packed(path: Path, contents: dict[str, Any]) -> None:
    """The one writer of checkpoint files. It is atomic."""
    buffer = io.BytesIO()
    torch.save(contents, buffer)
    write_atomically(path, buffer.getvalue())


def read_packed(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            # torch.load ignores the archive's checksums, and would accept a flipped bit.
            if zipfile.ZipFile(file).testzip() is not None:
                raise zipfile.BadZipFile
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # damage surfaces as almost any error, such as a negative seek
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise InputError(f"Can't read {path}: {error.strerror}") from None
        raise CorruptCheckpoint(f"{path} is corrupt, or is not a lit_rl checkpoint") from None


def opened(contents: Any, path: object) -> dict[str, Any]:
    """Check and unpack the contents loaded from `path`, and migrate them to the current format."""
    version = contents.get("format_version") if isinstance(contents, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{path} has checkpoint format {version}, and this lit_rl reads up to "
            f"{FORMAT_VERSION}. Upgrade lit_rl to open it."
        )
    if (
        version not in range(1, FORMAT_VERSION + 1)
        or not {"policy", "config", "env_steps"} <= contents.keys()
    ):
        raise InputError(f"{path} is not a lit_rl checkpoint")
    return migrated(unpack(contents))


def pack(value: Any, where: str) -> Any:
    """Convert to types that `weights_only=True` loads. Refuse others now, not on resume."""
    if value is None or type(value) in _PLAIN or torch.is_tensor(value):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {_ARRAY: torch.from_numpy(value.copy())}
    if isinstance(value, np.generic) and type(item := value.item()) in _ITEMS:
        # A float32 that came back as a Python float would round differently after a resume.
        keeps_dtype = value.dtype.kind in "biuf" and _is_user_state(where)
        return {_SCALAR: item, "dtype": value.dtype.name} if keeps_dtype else item
    loses_its_type = isinstance(value, Counter | defaultdict) or hasattr(value, "_fields")
    if loses_its_type and _is_user_state(where):
        warn_once(
            f"The {type(value).__name__} at {where} is saved as a plain dict or tuple. "
            "Convert it back when you load it."
        )
    if isinstance(value, Mapping):
        return {_key(key, where): pack(item, f"{where}/{key}") for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [pack(item, where) for item in value]
        return items if isinstance(value, list) else tuple(items)
    raise RunError(
        f"Can't save the {type(value).__name__} at {where}: "
        "a checkpoint holds only tensors, arrays, numbers, text, lists and dicts"
    )


def _key(key: Any, where: str) -> Any:
    """A key must stay hashable, so a NumPy scalar in it becomes the equal Python number."""
    return pack(key, f"a key of {where}")


def _is_user_state(where: str) -> bool:
    return where.startswith("/") and where.split("/")[1] not in _OWN_ENTRIES


def unpack(value: Any) -> Any:
    if isinstance(value, dict):
        if _ARRAY in value:
            return value[_ARRAY].numpy()
        if _SCALAR in value:
            return np.dtype(value["dtype"]).type(value[_SCALAR])
        return {key: unpack(item) for key, item in value.items()}
    return type(value)(map(unpack, value)) if isinstance(value, list | tuple) else value
