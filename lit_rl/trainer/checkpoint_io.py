"""Checkpoint files through Lightning's plugin interface."""

import inspect
import os
from pathlib import Path
from typing import Any

from fsspec.utils import get_protocol
from lightning.pytorch.plugins import TorchCheckpointIO

from lit_rl.policy.checkpoint import read_packed, write_packed
from lit_rl.utils.files import writing


class SafeCheckpointIO(TorchCheckpointIO):
    """Writes atomically. Lightning's goes through a temporary folder, so a kill can truncate it."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        if storage_options is not None or not _is_local(path):
            return super().save_checkpoint(checkpoint, path, storage_options)
        with writing(path := Path(path)):
            path.parent.mkdir(parents=True, exist_ok=True)
        return write_packed(path, checkpoint)


def reads_plain_files(plugin: Any) -> bool:
    """Whether the plugin is ours or Lightning's, and so reads ordinary files."""
    inner = getattr(plugin, "checkpoint_io", None)
    is_lightnings = inner is not None and type(plugin).__module__.startswith("lightning.")
    return type(inner if is_lightnings else plugin) in (SafeCheckpointIO, TorchCheckpointIO)


def load_with(plugin: Any, path: str | os.PathLike[str]) -> Any:
    """The packed contents of a checkpoint."""
    if reads_plain_files(plugin) and _is_local(path):
        return read_packed(Path(path))
    takes_it = "weights_only" in inspect.signature(plugin.load_checkpoint).parameters
    return plugin.load_checkpoint(os.fspath(path), **{"weights_only": True} if takes_it else {})


def _is_local(path: Any) -> bool:
    return get_protocol(str(path)) == "file"
