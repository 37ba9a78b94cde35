"""Building and loading C++: `kernels.cpp`, and the loops of each graph."""

import ctypes
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from hashlib import sha256
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from lit_rl.optim.compilation.cache import is_whole, private_folder, publish

_FLAGS = ["-std=c++20", "-O3", "-march=native", "-fPIC", "-fopenmp", "-DNDEBUG", "-w"]
_FLAGS += ["-fno-math-errno", "-fno-trapping-math"]
# As Inductor builds its loops, which are vectorised already.
_LOOP_FLAGS = ["-ffp-contract=off", "-fno-tree-vectorize", "-DC10_USING_CUSTOM_GENERATED_MACROS"]
_HEADER = """\
#include <torch/csrc/inductor/cpp_prefix.h>
union Word { int64_t whole; double real; };
"""
_LIMITS: dict[Path, ctypes.c_int64] = {}  # each library's `most_threads`


def suit(device: torch.device) -> bool:
    if not (device.type == "cpu" and sys.platform == "linux" and platform.machine() == "x86_64"):
        return False
    return instructions() in ("AVX2", "AVX512")


def instructions() -> str:
    return torch.backends.cpu.get_cpu_capability()


def compiler() -> str:
    return os.environ.get("CXX", {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++"))


def path_for(content: Any) -> Path:
    """Where to keep what is built from this. Machines that share a cache get different names."""
    features = Path("/proc/cpuinfo").read_text().split("\nflags")[1].splitlines()[0]
    tools = (
        torch.__version__,
        torch.__file__,
        compiler(),
        instructions(),
        _FLAGS,
        _LOOP_FLAGS,
        _HEADER,
    )
    (folder := private_folder() / "lit_rl").mkdir(exist_ok=True)
    return folder / sha256(repr([content, features, tools]).encode()).hexdigest()


@cache
def library() -> ctypes.CDLL:
    """`kernels.cpp`, built if the cache does not have it."""
    source = files(__package__).joinpath("kernels.cpp").read_text()
    path = path_for(source).with_suffix(".so")
    _build(path, source, ["-ffp-contract=fast", "-shared"])
    loaded = _load(path)
    loaded.run.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_int64] * 2
    loaded.run_one.argtypes = [ctypes.c_void_p] * 2
    loaded.run.restype = loaded.run_one.restype = ctypes.c_char_p
    return loaded


def _load(path: Path) -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(path))
    _LIMITS[path] = ctypes.c_int64.in_dll(loaded, "most_threads")
    return loaded


def limit_threads(count: int | None) -> None:
    """Let at most this many threads do the work of the libraries. It changes no result."""
    for limit in _LIMITS.values():
        limit.value = count or sys.maxsize


def address_of(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


def start_header() -> None:
    """Precompile torch's headers on another core, while a graph is traced and lowered."""
    if not is_whole(path_for(_HEADER).with_suffix(".h.gch")):
        _loop_flags()  # on this thread, since it imports
        pool = ThreadPoolExecutor(1)
        pool.submit(_header)  # `loops` waits for its lock, and meets any error itself
        pool.shutdown(wait=False)


def loops(source: str) -> ctypes.CDLL:
    """A graph's loops, built if the cache does not have them."""
    library()  # while the header is being precompiled
    if not is_whole(path := path_for(source).with_suffix(".so")):
        # In conda's build, the vector maths is in a library that only torch_cpu brings in.
        links = ["-shared", "-Wl,--no-as-needed", "-ltorch_cpu", "-lc10"]
        _build(path, source, [*_loop_flags(), "-include", str(_header()), *links])
    return _load(path)


def _header() -> Path:
    """Each graph would take seconds to read it, if it were not precompiled."""
    path = path_for(_HEADER).with_suffix(".h")
    _build(path.with_suffix(".h.gch"), _HEADER, _loop_flags(), path)
    return path


@cache
def _loop_flags() -> list[str]:
    from torch.utils.cpp_extension import include_paths, library_paths  # slow, so only to build

    places = [*(f"-I{x}" for x in include_paths()), *(f"-L{x}" for x in library_paths())]
    return [*_LOOP_FLAGS, f"-DCPU_CAPABILITY_{instructions()}", *places]


def _build(path: Path, source: str, arguments: list[str], source_path: Path | None = None) -> None:
    def write(partial: Path) -> None:
        (given := source_path or path.with_suffix(".cpp")).write_text(source)
        command = [compiler(), str(given), *_FLAGS, *arguments, "-o", str(partial)]
        done = subprocess.run(command, text=True, capture_output=True)
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if "error" in line]
            raise RuntimeError([*errors, f"{compiler()} ended with {done.returncode}"][0])

    with FileLock(f"{path}.lock"):  # so that ranks wait for one build
        if not is_whole(path):
            publish(path, write)
