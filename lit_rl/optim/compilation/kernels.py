"""Building `kernels.cpp`, and letting a compiled graph call it."""

import ctypes
import platform
import sys
from functools import cache
from importlib.resources import files
from typing import Any

import torch

_PARAMETERS = {
    "product": "AtenTensorHandle a, AtenTensorHandle b, AtenTensorHandle extra, int64_t finish",
    "reduce_rows": "AtenTensorHandle terms, AtenTensorHandle places, int64_t rows, int64_t maximum",
}


class _ByName(dict):
    """Looks up Inductor's operators by name, because an operator as a key prevents caching."""

    def __contains__(self, operator: object) -> bool:
        return super().__contains__(str(operator))


def suit(device: torch.device) -> bool:
    if not (device.type == "cpu" and sys.platform == "linux" and platform.machine() == "x86_64"):
        return False
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@cache
def load() -> dict[str, Any]:
    """Build the kernels, or load them from Inductor's cache. Return Inductor's options for them."""
    from torch._inductor.codecache import CppCodeCache

    source = files(__package__).joinpath("kernels.cpp").read_text()
    library = CppCodeCache.load(source, extra_flags=["-ffp-contract=fast"])
    ctypes.CDLL(library._name, ctypes.RTLD_GLOBAL)
    last = "int64_t threads, AtenTensorHandle* result"
    shims = {
        f"lit_rl.{name}.default": [f"AOTITorchError aoti_torch_cpu_{name}({first}, {last})"]
        for name, first in _PARAMETERS.items()
    }
    return {"aot_inductor.custom_ops_to_c_shims": _ByName(shims)}
