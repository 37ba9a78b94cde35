"""Deciding whether a run compiles its graphs, and telling the user."""

import os
import traceback
from collections.abc import Callable, Mapping
from typing import Any, Literal, Protocol, TypeVar

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from lit_rl.optim.compilation import cuda_graphs
from lit_rl.optim.compilation.graph import missing_toolchain
from lit_rl.optim.compilation.recording import digest_of
from lit_rl.optim.compilation.side_effects import Untraceable
from lit_rl.utils.clock import Clock
from lit_rl.utils.errors import first_line
from lit_rl.utils.notices import log
from lit_rl.utils.processes import ranks
from lit_rl.utils.processes.signals import Stopped, StopSignals

Compile = bool | Literal["auto", "cuda_graphs"]
CHANGED = "a Python value that the compiled update reads has changed"
_MAX_GRAPHS = 9  # eight for updates, and one for acting


class Compiled(Protocol):
    digest: str  # of what it was traced from


T = TypeVar("T", bound=Compiled)


class Compiler:
    """Tries to compile, and falls back to eager mode.

    Compiled graphs round differently from eager code, so all ranks take the same path, and so does
    a run that was resumed.

    Args:
        fallback_reason: Why the run is eager, or None to try compiling.
        mode: The key `model.compile`.
        padded: For each observation key whose length varies, the key that marks its padding.
    """

    def __init__(
        self,
        fallback_reason: str | None,
        mode: Compile,
        device: torch.device,
        clock: Clock,
        signals: StopSignals,
        padded: Mapping[str, str] = {},
    ) -> None:
        self.fallback_reason, self.padded = fallback_reason, padded
        self.uses_cuda_graphs = mode == "cuda_graphs" and cuda_graphs.can_record(device)
        if mode == "cuda_graphs" and not (self.uses_cuda_graphs or fallback_reason):
            log.info(f"There are no CUDA graphs on {device.type}, so the step is only compiled.")
        self._device, self._clock, self._signals = device, clock, signals
        self._said = ""
        if clock.env_steps == 0:
            clock.eager_because, clock.traces = fallback_reason, {}

    def attempt(self, purpose: Any, build: Callable[[], T]) -> T | None:
        """Return what `build` compiles, or None for the eager path. All ranks must call this.

        `purpose` tells this graph from the run's others, in any process. The clock keeps a digest
        of each trace, so a value that changes just as the run is resumed is noticed too.
        """
        clock, name = self._clock, digest_of([purpose, self._device.type, torch.__version__])
        if name not in clock.traces and len(clock.traces) >= _MAX_GRAPHS:
            self.give_up("the set of trainable weights keeps changing")
        if self.ranks_fall_back():
            return None
        built, failure = self._build(build)
        # A signal to the process group also kills the C++ compiler. That failure must not make the
        # run permanently eager.
        if signal := ranks.first_of(failure and self._signals.received):
            raise Stopped(signal)
        if failure := ranks.first_of(failure):
            if clock.updates:  # the cause may pass, so a resume tries again
                log.warning("The run goes on without compiling, so it will round differently.")
                self.fallback_reason = failure
            self.give_up(failure)
        if self.ranks_fall_back() or built is None:
            return None
        clock.eager_because = None
        clock.traces = {name: ranks.gather(built.digest)} | clock.traces
        if built.digest not in clock.traces[name]:
            self.give_up(CHANGED)
        else:
            self._say("compiled")
        return built

    def give_up(self, reason: str) -> None:
        """Take the eager path for the rest of the run, resumes included."""
        if self.fallback_reason is None:
            self.fallback_reason = self._clock.eager_because = reason

    def ranks_fall_back(self) -> bool:
        """Whether any rank has given up, in which case all now do. All ranks must call this."""
        if not any(ranks.gather_numbers(self.fallback_reason is not None)[0]):
            return False
        self.give_up(reason := str(ranks.first_of(self.fallback_reason)))
        self._say(f"eager, because {reason}")
        return True

    def _say(self, path: str) -> None:
        if path != self._said:
            self._said = path
            log.info(f"Update: {path}.")

    def _build(self, build: Callable[[], T]) -> tuple[T | None, str | None]:
        """Return what was built, or a failure that may be the machine's and not the code's."""
        if missing := missing_toolchain(self._device):
            return None, missing
        try:
            return build(), None
        except Untraceable as error:
            self.give_up(str(error))
        except GuardOnDataDependentSymNode as error:
            self.give_up(
                f"{_place_of(error)} branches on a tensor's value, or on a number of items"
            )
        except Exception as error:
            return None, f"compiling failed: {first_line(error)}"
        return None, None


def _place_of(error: Exception) -> str:
    """The innermost line outside torch and the tracer."""
    inside = tuple(os.path.dirname(x) + os.sep for x in (torch.__file__, __file__))
    frames = traceback.extract_tb(error.__traceback__)
    *_, frame = frames[0], *(x for x in frames if not x.filename.startswith(inside))
    return f"line {frame.lineno} of {os.path.basename(frame.filename)}"
