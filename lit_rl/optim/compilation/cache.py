"""Keeping the compiler's cache safe to load code from.

torch's default folder has a predictable name in the shared temporary folder, and anyone may make it
first. And any file there counts as built: a kill while the linker writes would leave an empty
library, which makes every later run eager, or a truncated one, which crashes it with SIGBUS.
"""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

from lit_rl.utils.notices import warn_once


def private_folder() -> Path:
    """Inductor's folder, unless another user could write to it."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    usual = default_cache_dir()
    given = os.environ.get("TORCHINDUCTOR_CACHE_DIR") or usual
    cache = _first_private(given, "~/.cache/lit_rl")
    if given == usual:  # torch may have made it already, for all to read
        cache.chmod(0o700)
    return cache


def use_private_cache() -> None:
    """Point Inductor, its precompiled headers and Triton at private folders, for this process."""
    from torch._inductor import codecache

    cache = private_folder()
    triton = _first_private(
        os.environ.get("TRITON_CACHE_DIR") or cache / "triton", cache / "triton"
    )
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=str(cache), TRITON_CACHE_DIR=str(triton))
    # torch keeps the headers in its default folder, whatever the variable says.
    codecache._HEADER_DIR = str(cache / "precompiled_headers")
    codecache._HEADER_LOCK_DIR = str(cache / "precompiled_headers" / "locks")


def _first_private(wanted: str | Path, other: str | Path) -> Path:
    for folder in (wanted, other):
        with suppress(OSError):
            (path := Path(os.path.expanduser(folder))).mkdir(0o700, parents=True, exist_ok=True)
            if _is_private(path):
                if folder != wanted:
                    warn_once(f"{wanted} is not yours alone, so compiled code is kept in {path}.")
                return path.resolve()
    raise RuntimeError(f"{wanted} is not yours alone. Set TORCHINDUCTOR_CACHE_DIR to your own")


def _is_private(folder: Path) -> bool:
    if os.name != "posix":  # on Windows, each user has a temporary folder of their own
        return True
    link, found = folder.lstat(), folder.stat()
    modes = [parent.stat().st_mode for parent in folder.resolve().parents]
    can_be_replaced = any(x & stat.S_IWOTH and not x & stat.S_ISVTX for x in modes)
    is_shared = found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return link.st_uid == found.st_uid == os.geteuid() and not (is_shared or can_be_replaced)


def publish(target: Path, write: Callable[[Path], object]) -> None:
    """Write a file under a temporary name, record its size, and then give it its own name."""
    write(partial := target.with_name(f"partial-{os.getpid()}-{target.name}"))
    _size_file(target, partial.stat().st_size).touch()
    partial.replace(target)


def is_whole(target: Path) -> bool:
    return target.exists() and _size_file(target, target.stat().st_size).exists()


@contextmanager
def only_whole_builds() -> Iterator[None]:
    """Make Inductor's own builds use `publish` and `is_whole`."""
    from torch._inductor.cpp_builder import CppBuilder

    build, path_of = CppBuilder.build, CppBuilder.get_target_file_path

    def checked_path(builder: Any) -> str:
        if (target := Path(path_of(builder))).exists() and not is_whole(target):
            target.unlink(missing_ok=True)
        return path_of(builder)

    def build_then_rename(builder: Any) -> None:
        target, output = Path(path_of(builder)), builder._output

        def write(partial: Path) -> None:
            if os.name == "posix":  # on Windows the name is written into the library
                builder._output = partial.name.join(output.rsplit(target.name, 1))
            try:
                build(builder)
            finally:
                builder._output = output
            if os.name != "posix":
                target.replace(partial)

        publish(target, write)

    with patch.multiple(CppBuilder, build=build_then_rename, get_target_file_path=checked_path):
        yield


def _size_file(target: Path, size: int) -> Path:
    """Return the path of the empty marker file that records a complete build of this size."""
    return target.with_name(f"{target.name}.whole-{size}")
