"""Compiling graphs, and deciding whether to.

`torch.compile` on a module gains nothing with small networks, where the time goes on dispatch
around it. Here `make_fx` traces a whole step, and Inductor compiles that graph directly, which
also spares the guards of `torch.compile`.
"""

import os
import shutil
import sys
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from lit_rl import ranks
from lit_rl.errors import first_line
from lit_rl.networks.wide_linear import onednn_products
from lit_rl.notices import log
from lit_rl.random_state import globals_kept
from lit_rl.signals import Stopped

if TYPE_CHECKING:
    from lit_rl.algorithms.base import Algorithm

T = TypeVar("T")
Compile = bool | Literal["auto"]


class Compiler:
    """Compiling is never required. Graphs round differently, so all ranks take the same path."""

    def __init__(self, algorithm: "Algorithm") -> None:
        self._algorithm = algorithm
        self.obstacle = self._find_obstacle()
        self._said = ""

    def attempt(self, build: Callable[[], T]) -> T | None:
        """What `build` compiles, or None for the eager path. All ranks call this together."""
        built = None
        if self.obstacle is None:
            built, failure = self._build(build)
            # A signal to the process group kills the compiler too: no reason to go eager for good.
            if signal := ranks.first_of(failure and self._algorithm.trainer.signals.received):
                raise Stopped(signal)
            self.obstacle = ranks.first_of(failure)
            if self._algorithm.updates == 0:
                self._algorithm.compile_failure = self.obstacle
            elif self.obstacle:
                log.warning("The run goes on without compiling, so it will round differently.")
        if self.obstacle is None:
            return built
        self.give_up(self.obstacle)
        return None

    def give_up(self, reason: str) -> None:
        self.obstacle = reason
        self._say(f"eager, because {reason}")

    def _say(self, path: str) -> None:
        if path != self._said:
            self._said = path
            log.info(f"Update: {path}.")

    def _build(self, build: Callable[[], T]) -> tuple[T | None, str | None]:
        if missing := _missing_toolchain(self._algorithm.device):
            return None, missing
        self._say("compiling, which takes about half a minute unless it is cached")
        try:
            return build(), None
        except Exception as error:
            return None, f"compiling failed: {first_line(error)}"

    def _find_obstacle(self) -> str | None:
        algorithm = self._algorithm
        if algorithm.compile_mode is False:
            return "model.compile is false"
        if algorithm.trainer.precision != "32-true":
            return f"the precision is {algorithm.trainer.precision}"
        if not (algorithm.policy.observations.fixed_size and algorithm.trainer.data.has_envs):
            return "its batches vary in shape"
        if algorithm.compile_mode is True:
            return None
        for module in algorithm.policy.modules():
            if isinstance(module, nn.Conv2d | nn.RNNCellBase) or not module.__module__.startswith(
                ("lit_rl.", "torch.")
            ):
                return f"the network has a {type(module).__name__} (see model.compile)"
        for name in algorithm.loss_methods:
            if not getattr(algorithm, name).__module__.startswith("lit_rl."):
                return f"a graph would freeze the Python values in your {name} (see model.compile)"
        return (
            algorithm.compile_failure and f"this run has been so far ({algorithm.compile_failure})"
        )


class Method(nn.Module):
    """One method of a module as a forward pass, for `torch.func.functional_call`."""

    def __init__(self, owner: nn.Module, name: str) -> None:
        super().__init__()
        self.owner, self.name = owner, name

    def forward(self, *arguments: Any) -> Any:
        return getattr(self.owner, self.name)(*arguments)


def compile_graph(
    function: Callable[..., list[Tensor]], inputs: list[Any]
) -> Callable[..., list[Tensor]]:
    """Compile `function(*inputs)`, for these shapes, into a function of the flattened inputs."""
    from torch._inductor import compile as inductor_compile
    from torch.fx.experimental.proxy_tensor import make_fx

    leaves, layout = tree_flatten(inputs)
    options = {
        "cpp_wrapper": leaves[0].device.type == "cpu",
        "cpp.threads": torch.get_num_threads(),
        "cpp.use_decompose_tanh": True,  # through exp, which is several times faster
        "compile_threads": 1,  # a pool of workers would each import torch
        "fallback_random": True,  # draw what the eager path draws
    }
    with globals_kept(leaves[0].device), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        graph = make_fx(
            lambda *flat: function(*tree_unflatten(flat, layout)),
            decomposition_table=onednn_products() if leaves[0].is_cpu else None,
            tracing_mode="fake",
            _allow_non_fake_inputs=True,  # buffers become constants
        )(*leaves)
        with torch.no_grad():
            return inductor_compile(graph, leaves, options)


def _missing_toolchain(device: torch.device) -> str | None:
    if device.type not in ("cpu", "cuda"):
        return f"the device is {device.type}"
    usual = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
    compiler = os.environ.get("CXX", usual)
    return None if shutil.which(compiler) else f"there is no C++ compiler ({compiler})"
