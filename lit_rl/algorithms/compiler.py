"""Deciding whether a run compiles, and telling the user."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, TypeVar

from torch import nn

from lit_rl.compilation.graph import missing_toolchain
from lit_rl.errors import first_line
from lit_rl.notices import log
from lit_rl.processes import ranks
from lit_rl.processes.signals import Stopped

if TYPE_CHECKING:
    from lit_rl.algorithms.base import Algorithm

T = TypeVar("T")
Compile = bool | Literal["auto"]

# Rough, and never measured in a run: the choice must not depend on the clock or on a cache.
_SECONDS_SAVED_AN_UPDATE = 6e-4
_SECONDS_SAVED_A_MULTIPLY_ADD = 4e-11  # of a minibatch's forward pass
_MOST_SECONDS_SAVED = 3e-3
_SECONDS_WORTH_COMPILING = 5  # more than loading the graphs takes, if less than building them


class Compiler:
    """Compiling is never required. Graphs round differently, so all ranks take the same path."""

    def __init__(self, algorithm: "Algorithm") -> None:
        self._algorithm = algorithm
        self.obstacle = self._find_obstacle()
        self._said = ""
        if algorithm.env_steps == 0:
            algorithm.eager_because = self.obstacle

    def attempt(self, build: Callable[[], T]) -> T | None:
        """What `build` compiles, or None for the eager path. All ranks call this together."""
        built = None
        if self.obstacle is None:
            built, failure = self._build(build)
            # A signal to the process group kills the compiler too: no reason to go eager for good.
            if signal := ranks.first_of(failure and self._algorithm.trainer.signals.received):
                raise Stopped(signal)
            self.obstacle = ranks.first_of(failure)
            if self._algorithm.updates == 0 or self.obstacle is None:
                self._algorithm.eager_because = self.obstacle
            else:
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
        if missing := missing_toolchain(self._algorithm.device):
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
            is_known = module.__module__.startswith(("lit_rl.", "torch."))
            if isinstance(module, nn.RNNCellBase) or not is_known:
                return f"the network has a {type(module).__name__} (see model.compile)"
        for name in algorithm.loss_methods:
            if not getattr(algorithm, name).__module__.startswith("lit_rl."):
                return f"a graph would freeze the Python values in your {name} (see model.compile)"
        if algorithm.env_steps == 0 and not self._pays():
            return "the starting budget is too small to repay a compile (see model.compile)"
        if algorithm.env_steps > 0 and algorithm.eager_because:
            return f"a resume keeps its first choice: {algorithm.eager_because}"
        return None

    def _pays(self) -> bool:
        algorithm = self._algorithm
        work = algorithm.work_a_sample * algorithm.minibatch_size
        saved = _SECONDS_SAVED_AN_UPDATE + _SECONDS_SAVED_A_MULTIPLY_ADD * work
        saved = min(saved, _MOST_SECONDS_SAVED)
        return algorithm.planned_updates() * saved >= _SECONDS_WORTH_COMPILING
