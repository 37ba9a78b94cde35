"""Keeping half-built files out of Inductor's cache, where any file that exists counts as built.

A kill while the linker writes would leave an empty library, which makes every later run eager, or a
truncated one, which crashes it with SIGBUS.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch


@contextmanager
def only_whole_builds() -> Iterator[None]:
    """Build each file under a temporary name, and trust a cached one only at its recorded size."""
    from torch._inductor.cpp_builder import CppBuilder

    build, path_of = CppBuilder.build, CppBuilder.get_target_file_path

    def checked_path(builder: Any) -> str:
        with suppress(FileNotFoundError):
            target = Path(path_of(builder))
            if not _size_file(target, target.stat().st_size).exists():
                target.unlink()
        return path_of(builder)

    def build_then_rename(builder: Any) -> None:
        target, output = Path(path_of(builder)), builder._output
        partial = target.with_name(f"partial-{os.getpid()}-{target.name}")
        if os.name == "posix":  # on Windows the name is written into the library
            builder._output = str(partial.name).join(output.rsplit(target.name, 1))
        try:
            build(builder)
        finally:
            builder._output = output
        built = partial if os.name == "posix" else target
        _size_file(target, built.stat().st_size).touch()
        built.replace(target)

    with patch.multiple(CppBuilder, build=build_then_rename, get_target_file_path=checked_path):
        yield


def _size_file(target: Path, size: int) -> Path:
    """Return the path of the empty marker file that records a complete build of this size."""
    return target.with_name(f"{target.name}.whole-{size}")
