"""Deciding whether a run compiles its graphs, and telling the user."""

import os
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, TypeVar

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from lit_rl.optim.compilation import cuda_graphs
from lit_rl.optim.compilation.graph import missing_toolchain
from lit_rl.optim.compilation.side_effects import Untraceable
from lit_rl.utils.clock import Clock
from lit_rl.utils.errors import first_line
from lit_rl.utils.notices import log
from lit_rl.utils.processes import ranks
from lit_rl.utils.processes.signals import Stopped, StopSignals

T = TypeVar("T")
Compile = bool | Literal["auto", "cuda_graphs"]
CHANGED = "a Python value that the compiled update reads has changed"


class Compiler:
    """Tries to compile, and falls back to eager mode.

    Compiled graphs round differently from eager code, so all ranks take the same path.

    Args:
        obstacle: Why the run is eager, or None to try compiling.
        mode: The key `model.compile`.
        padded: For each observation key whose length varies, the key that marks its padding.
    """

    def __init__(
        self,
        obstacle: str | None,
        mode: Compile,
        device: torch.device,
        clock: Clock,
        signals: StopSignals,
        padded: Mapping[str, str] = {},
    ) -> None:
        self.obstacle, self.padded = obstacle, padded
        # When forced, even code that a guard can't watch is compiled.
        self.forced = mode in (True, "cuda_graphs")
        self.uses_cuda_graphs = mode == "cuda_graphs" and cuda_graphs.can_record(device)
        if mode == "cuda_graphs" and not (self.uses_cuda_graphs or obstacle):
            log.info(f"There are no CUDA graphs on {device.type}, so the step is only compiled.")
        self._device, self._clock, self._signals = device, clock, signals
        self._said = ""
        self.are_modules_unchanged = False
        # Caches the checks that have passed inside `modules_unchanged`.
        self.checked: dict[Any, Any] = {}
        if clock.env_steps == 0:
            clock.eager_because = obstacle

    def attempt(self, build: Callable[[], T]) -> T | None:
        """Return what `build` compiles, or None for the eager path. All ranks must call this."""
        built, self.obstacle = None, ranks.first_of(self.obstacle)
        if self.obstacle is None:
            built, failure = self._build(build)
            # A signal to the process group also kills the C++ compiler. That failure must not make
            # the run permanently eager.
            if signal := ranks.first_of(failure and self._signals.received):
                raise Stopped(signal)
            self.obstacle = ranks.first_of(failure)
            if self._clock.updates == 0 or self.obstacle is None:
                self._clock.eager_because = self.obstacle
            else:
                log.warning("The run goes on without compiling, so it will round differently.")
        if self.obstacle is None:
            return built
        self._say(f"eager, because {self.obstacle}")
        return None

    def give_up(self, reason: str) -> None:
        """Take the eager path for the rest of the run, resumes included."""
        if self.obstacle is None:
            self.obstacle = self._clock.eager_because = reason
            self._say(f"eager, because {reason}")

    @contextmanager
    def modules_unchanged(self) -> Iterator[None]:
        """Promise that no hook changes a module or optimiser here, so each is checked only once."""
        self.are_modules_unchanged = True
        try:
            yield
        finally:
            self.are_modules_unchanged = False
            self.checked.clear()

    def _say(self, path: str) -> None:
        if path != self._said:
            self._said = path
            log.info(f"Update: {path}.")

    def _build(self, build: Callable[[], T]) -> tuple[T | None, str | None]:
        if missing := missing_toolchain(self._device):
            return None, missing
        self._say("compiling, which takes up to a minute or two unless it is cached")
        try:
            return build(), None
        except Untraceable as error:
            return None, f"{error} (see model.compile)"
        except GuardOnDataDependentSymNode as error:
            cause = "branches on a tensor's value, or on a number of items"
            return None, f"compiling failed: {_place_of(error)} {cause}"
        except Exception as error:
            return None, f"compiling failed: {first_line(error)}"


def _place_of(error: Exception) -> str:
    """The innermost line outside torch and the tracer."""
    inside = tuple(os.path.dirname(x) + os.sep for x in (torch.__file__, __file__))
    frames = traceback.extract_tb(error.__traceback__)
    *_, frame = frames[0], *(x for x in frames if not x.filename.startswith(inside))
    return f"line {frame.lineno} of {os.path.basename(frame.filename)}"
