"""Keeping the garbage collector out of large imports."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused_gc(freeze: bool = False) -> Iterator[None]:
    """Importing torch and Lightning makes many lasting objects, which the collector would rescan.

    With `freeze`, for our own programs, later collections skip them too.
    """
    was_enabled, had_torch = gc.isenabled(), "torch" in sys.modules
    gc.disable()
    try:
        yield
    finally:
        if freeze and not had_torch:
            gc.freeze()
        if was_enabled:
            gc.enable()
