"""Groups of hyperparameters of the off-policy algorithms."""

from dataclasses import dataclass

from lit_rl.algorithms.settings import Optimizer
from lit_rl.errors import check_range


@dataclass(frozen=True)
class Replay:
    """How transitions are kept and drawn.

    Args:
        n_step: Steps of real reward in a target, before it bootstraps.
        prioritized: Draw transitions by the size of their last error.
        alpha: The power of a priority; 0 is uniform.
        beta_start: The power of the importance weights at the first step,
        beta_end: and at `total_steps`.
        folder: Hold the buffer in memory-mapped files in this folder; null for in memory.
        save: Keep a copy in the run folder, for a resume.
    """

    n_step: int = 1
    prioritized: bool = False
    alpha: float = 0.6
    beta_start: float = 0.4
    beta_end: float = 1.0
    folder: str | None = None
    save: bool = True

    def __post_init__(self) -> None:
        check_range("model.replay.n_step", self.n_step, at_least=1, at_most=1000)
        for name in ("alpha", "beta_start", "beta_end"):
            check_range(f"model.replay.{name}", getattr(self, name), at_least=0, at_most=1)


@dataclass(frozen=True)
class Target:
    """How the target network follows the one that learns.

    Args:
        every_updates: It moves after this many updates,
        tau: by this share of the distance; 1 is a copy.
    """

    every_updates: int = 250
    tau: float = 1.0

    def __post_init__(self) -> None:
        check_range("model.target.every_updates", self.every_updates, at_least=1)
        check_range("model.target.tau", self.tau, above=0, at_most=1)


@dataclass(frozen=True)
class SoftTarget(Target):
    """How the target critics follow those that learn."""

    every_updates: int = 1
    tau: float = 0.005


@dataclass(frozen=True)
class SoftObjective:
    """SAC's loss.

    Args:
        target_entropy: The temperature is tuned toward this entropy, of actions scaled to -1..1;
            null for minus the number of action dimensions.
    """

    target_entropy: float | None = None

    def __post_init__(self) -> None:
        check_range("model.objective.target_entropy", self.target_entropy)


@dataclass(frozen=True)
class SoftOptimizer(Optimizer):
    """Adam, and the schedule of its learning rate."""

    max_grad_norm: float | None = None


@dataclass(frozen=True)
class QObjective:
    """DQN's loss.

    Args:
        double: The learning network picks the next action, and the target network values it.
        huber_delta: The loss grows linearly for errors beyond this; null for squared errors.
    """

    double: bool = True
    huber_delta: float | None = 1.0

    def __post_init__(self) -> None:
        check_range("model.objective.huber_delta", self.huber_delta, above=0)


@dataclass(frozen=True)
class QOptimizer(Optimizer):
    """Adam, and the schedule of its learning rate."""

    max_grad_norm: float | None = 10.0
