"""Rendering without a display. MuJoCo and dm_control choose an OpenGL back end on import."""

import ctypes.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

GL_REMEDY = (
    "Without a display, MuJoCo needs EGL or OSMesa (on Debian or Ubuntu: apt install libegl1 "
    "libgl1-mesa-dri), and MUJOCO_GL=egl set before it is imported."
)


def has_no_display() -> bool:
    return sys.platform == "linux" and not any(map(os.environ.get, ["DISPLAY", "WAYLAND_DISPLAY"]))


@contextmanager
def offscreen_drawing() -> Iterator[None]:
    """Set the environment variables for offscreen rendering, unless the user has set them."""
    variables = {}
    if has_no_display():
        # Not "dummy", which some envs take for a request to draw nothing.
        variables["SDL_VIDEODRIVER"] = "offscreen"
    if sys.platform == "linux":
        # Only until one is found: the search for a missing library starts the C compiler.
        found = next(filter(ctypes.util.find_library, ("EGL", "OSMesa")), None)
        variables |= {"MUJOCO_GL": found.lower()} if found else {}
    with patch.dict(os.environ, variables | dict(os.environ)):
        yield
