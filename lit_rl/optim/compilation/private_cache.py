"""Keeping the compiler's cache where no other user can write, since a run loads code from it.

torch's default has a predictable name in the shared temporary folder, and anyone may make it first.
"""

import os
import stat
from contextlib import suppress
from pathlib import Path

from lit_rl.utils.notices import warn_once


def use_private_cache() -> None:
    """Point Inductor, its precompiled headers and Triton at private folders, for this process."""
    from torch._inductor import codecache
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    given = os.environ.get("TORCHINDUCTOR_CACHE_DIR") or default_cache_dir()
    cache = _first_private(given, "~/.cache/lit_rl")
    if given == default_cache_dir():  # torch may have made it already, for all to read
        cache.chmod(0o700)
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
