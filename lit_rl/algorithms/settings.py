"""Groups of hyperparameters: those of PPO, and those that every algorithm has."""

from dataclasses import dataclass

from lit_rl.errors import check_range


@dataclass(frozen=True)
class Objective:
    """The terms of PPO's loss.

    Args:
        clip: How far the probability ratio may leave 1 before it stops paying.
        value_clip: The same for the critic's output; null for no limit.
        huber_delta: The critic's loss grows linearly for errors beyond this; null for never.
        value_coef: Weight of the critic's squared error.
        entropy_coef: Weight of the entropy bonus.
    """

    clip: float = 0.2
    value_clip: float | None = None
    huber_delta: float | None = None
    value_coef: float = 0.25
    entropy_coef: float = 0.0

    def __post_init__(self) -> None:
        check_range("model.objective.clip", self.clip, above=0)
        check_range("model.objective.value_clip", self.value_clip, above=0)
        check_range("model.objective.huber_delta", self.huber_delta, above=0)
        check_range("model.objective.value_coef", self.value_coef, at_least=0)
        check_range("model.objective.entropy_coef", self.entropy_coef, at_least=0)


@dataclass(frozen=True)
class Advantages:
    """How advantages are estimated.

    Args:
        gae_lambda: From 0, one-step errors, to 1, whole returns.
        recompute: Estimate them again before each epoch, with the critic as it then is.
        normalize: Shift and scale each batch's to mean 0 and spread 1.
    """

    gae_lambda: float = 0.95
    recompute: bool = False
    normalize: bool = True

    def __post_init__(self) -> None:
        check_range("model.advantages.gae_lambda", self.gae_lambda, at_least=0, at_most=1)


@dataclass(frozen=True)
class NormalizeObservations:
    """What is scaled by running statistics.

    Args:
        observations: Shift and scale each feature.
        clip: Then limit it to this many standard deviations. Lower it for rare, spiky features.
    """

    observations: bool = True
    clip: float = 10.0

    def __post_init__(self) -> None:
        check_range("model.normalize.clip", self.clip, above=0)


@dataclass(frozen=True)
class Normalize(NormalizeObservations):
    """What is scaled by running statistics.

    Args:
        rewards: Divide rewards by the spread of each env's discounted sum of rewards.
        value_targets: Divide the critic's targets by their spread.
    """

    rewards: bool = False
    value_targets: bool = True


@dataclass(frozen=True)
class Optimizer:
    """Adam, and the schedule of its learning rate.

    Args:
        max_grad_norm: Longer gradients are scaled down to this; null for no limit.
        eps: Adam's epsilon.
        warmup_steps: The learning rate rises linearly to `lr` over these env steps.
        final_lr_factor: It then falls linearly to this multiple of `lr`.
        decay_steps: The env step where the fall ends; null for `total_steps`.
        halve_every: On top of that, it is halved at this cadence in env steps; null for never.
    """

    max_grad_norm: float | None = 0.5
    eps: float = 1e-8
    warmup_steps: int = 0
    final_lr_factor: float = 1.0
    decay_steps: int | None = None
    halve_every: int | None = None

    def __post_init__(self) -> None:
        check_range("model.optimizer.max_grad_norm", self.max_grad_norm, above=0)
        check_range("model.optimizer.eps", self.eps, above=0)
        check_range("model.optimizer.warmup_steps", self.warmup_steps, at_least=0)
        check_range("model.optimizer.final_lr_factor", self.final_lr_factor, at_least=0)
        check_range("model.optimizer.decay_steps", self.decay_steps, above=self.warmup_steps)
        check_range("model.optimizer.halve_every", self.halve_every, at_least=1)

    def lr_factor(self, first_step: int, last_step: int, total_steps: int) -> float:
        """The multiple of `lr` for a batch that spans these env steps.

        The rise counts the batch's end and the fall its start, so that no batch gets zero.
        """
        if last_step < self.warmup_steps:
            return last_step / self.warmup_steps
        span = max(1, (self.decay_steps or total_steps) - self.warmup_steps)
        halvings = first_step // self.halve_every if self.halve_every else 0
        return ramp(1, self.final_lr_factor, first_step - self.warmup_steps, span) * 0.5**halvings


def ramp(start: float, end: float, step: int, steps: int) -> float:
    """A straight line from `start` at step 0 to `end` at `steps`, and level outside them."""
    return start + min(1.0, max(0, step) / steps) * (end - start)
