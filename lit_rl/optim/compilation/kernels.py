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

_TORCH = Path(torch.__file__).parent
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
    tools = torch.__version__, str(_TORCH), compiler(), instructions(), _FLAGS, _LOOP_FLAGS, _HEADER
    return (
        private_folder() / "lit_rl" / sha256(repr([content, features, tools]).encode()).hexdigest()
    )


@cache
def library() -> ctypes.CDLL:
    """`kernels.cpp`, built if the cache does not have it."""
    source = files(__package__).joinpath("kernels.cpp").read_text()
    path = path_for(source).with_suffix(".so")
    _build(path, source, ["-ffp-contract=fast", "-shared"])
    loaded = load(path)
    loaded.run.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_int64] * 2
    loaded.run_one.argtypes = [ctypes.c_void_p] * 2
    loaded.run.restype = loaded.run_one.restype = ctypes.c_char_p
    return loaded


def load(path: Path) -> ctypes.CDLL:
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
        pool = ThreadPoolExecutor(1)
        pool.submit(_header)  # `build_loops` waits for its lock, and meets any error itself
        pool.shutdown(wait=False)


def build_loops(path: Path, source: str) -> None:
    library()
    links = [f"-L{_TORCH / 'lib'}", "-ltorch_cpu", "-lc10"]
    _build(path, source, [*_loop_flags(), "-include", str(_header()), "-shared", *links])


def _header() -> Path:
    """Each graph would take seconds to read it, if it were not precompiled."""
    path = path_for(_HEADER).with_suffix(".h")
    _build(path.with_suffix(".h.gch"), _HEADER, _loop_flags(), path)
    return path


def _loop_flags() -> list[str]:
    return [*_LOOP_FLAGS, f"-DCPU_CAPABILITY_{instructions()}", f"-I{_TORCH / 'include'}"]


def _build(path: Path, source: str, arguments: list[str], source_path: Path | None = None) -> None:
    def write(partial: Path) -> None:
        (given := source_path or path.with_suffix(".cpp")).write_text(source)
        command = [compiler(), str(given), *_FLAGS, *arguments, "-o", str(partial)]
        done = subprocess.run(command, text=True, capture_output=True)
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if "error" in line]
            raise RuntimeError(
                errors[0] if errors else f"{compiler()} ended with {done.returncode}"
            )

    path.parent.mkdir(exist_ok=True)
    with FileLock(f"{path}.lock"):  # so that ranks wait for one build
        if not is_whole(path):
            publish(path, write)
