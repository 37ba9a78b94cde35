"""Groups of hyperparameters."""

from dataclasses import dataclass

from lit_rl.errors import check_range


@dataclass(frozen=True)
class Objective:
    """The terms of PPO's loss.

    Args:
        clip: How far the probability ratio may leave 1 before it stops paying.
        value_clip: The same for the critic's output; null for no limit.
        value_coef: Weight of the critic's squared error.
        entropy_coef: Weight of the entropy bonus.
    """

    clip: float = 0.2
    value_clip: float | None = None
    value_coef: float = 0.25
    entropy_coef: float = 0.0

    def __post_init__(self) -> None:
        check_range("model.objective.clip", self.clip, above=0)
        check_range("model.objective.value_clip", self.value_clip, above=0)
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
class Normalize:
    """What is scaled by running statistics.

    Args:
        observations: Shift and scale each feature.
        clip: Then limit it to this many standard deviations. Lower it for rare, spiky features.
        rewards: Divide rewards by the spread of each env's discounted sum of rewards.
        value_targets: Divide the critic's targets by their spread.
    """

    observations: bool = True
    clip: float = 10.0
    rewards: bool = False
    value_targets: bool = True

    def __post_init__(self) -> None:
        check_range("model.normalize.clip", self.clip, above=0)


@dataclass(frozen=True)
class Optimizer:
    """Adam, and the schedule of its learning rate.

    Args:
        max_grad_norm: Longer gradients are scaled down to this; null for no limit.
        eps: Adam's epsilon.
        warmup_steps: The learning rate rises linearly to `lr` over these env steps.
        final_lr_factor: It then falls linearly to this multiple of `lr`.
        decay_steps: The env step where the fall ends; null for `total_steps`.
    """

    max_grad_norm: float | None = 0.5
    eps: float = 1e-8
    warmup_steps: int = 0
    final_lr_factor: float = 1.0
    decay_steps: int | None = None

    def __post_init__(self) -> None:
        check_range("model.optimizer.max_grad_norm", self.max_grad_norm, above=0)
        check_range("model.optimizer.eps", self.eps, above=0)
        check_range("model.optimizer.warmup_steps", self.warmup_steps, at_least=0)
        check_range("model.optimizer.final_lr_factor", self.final_lr_factor, at_least=0)
        check_range("model.optimizer.decay_steps", self.decay_steps, above=self.warmup_steps)

    def lr_factor(self, first_step: int, last_step: int, total_steps: int) -> float:
        """The multiple of `lr` for a batch that spans these env steps.

        The rise counts the batch's end and the fall its start, so that no batch gets zero.
        """
        if last_step < self.warmup_steps:
            return last_step / self.warmup_steps
        span = max(1, (self.decay_steps or total_steps) - self.warmup_steps)
        progress = min(1.0, max(0, first_step - self.warmup_steps) / span)
        return 1 + progress * (self.final_lr_factor - 1)
