"""Groups of hyperparameters: those of PPO, and those that every algorithm has."""

from dataclasses import field

from lit_rl.optim.settings import GRAPH_INPUT, Optimizer
from lit_rl.utils.config_values import settings_group
from lit_rl.utils.errors import check_range


@settings_group
class Objective:
    """The terms of PPO's loss.

    Args:
        clip: The probability ratio is clipped to 1 ± this.
        value_clip: The same limit on the change of the critic's output; null for no limit.
        huber_delta: The critic's loss grows linearly for errors beyond this; null for never.
        value_coef: Weight of the critic's squared error.
        entropy_coef: Weight of the entropy bonus.
        final_clip: `clip` moves to this on the learning rate's schedule; null to keep it.
        final_entropy_coef: The same for `entropy_coef`.
        bounds_coef: Weight of a penalty on mean actions outside a Box's bounds; null for none.
    """

    clip: float = field(default=0.2, metadata=GRAPH_INPUT)
    value_clip: float | None = None
    huber_delta: float | None = None
    value_coef: float = field(default=0.25, metadata=GRAPH_INPUT)
    entropy_coef: float = field(default=0.0, metadata=GRAPH_INPUT)
    final_clip: float | None = None
    final_entropy_coef: float | None = None
    bounds_coef: float | None = None

    def __post_init__(self) -> None:
        check_range("model.objective.clip", self.clip, above=0)
        check_range("model.objective.value_clip", self.value_clip, above=0)
        check_range("model.objective.huber_delta", self.huber_delta, above=0)
        check_range("model.objective.value_coef", self.value_coef, at_least=0)
        check_range("model.objective.entropy_coef", self.entropy_coef, at_least=0)
        check_range("model.objective.final_clip", self.final_clip, at_least=0)
        check_range("model.objective.final_entropy_coef", self.final_entropy_coef, at_least=0)
        check_range("model.objective.bounds_coef", self.bounds_coef, at_least=0)


@settings_group
class Advantages:
    """How advantages are estimated.

    Args:
        gae_lambda: GAE's lambda, from 0 for one-step TD errors to 1 for Monte Carlo returns.
        recompute: Estimate them again before each epoch, with the critic as it then is.
        normalize: Standardise each batch's advantages to mean 0 and standard deviation 1.
    """

    gae_lambda: float = 0.95
    recompute: bool = False
    normalize: bool = True

    def __post_init__(self) -> None:
        check_range("model.advantages.gae_lambda", self.gae_lambda, at_least=0, at_most=1)


@settings_group
class PolicyExploration:
    """How a policy that draws its own actions is led to explore further.

    Args:
        max_hold: A draw of noise is kept for up to this many steps, so that its effects add up.
            SAC holds that of Box actions only in its random play.
        bonus: The first weight of a reward for unusual observations; 1 suits sparse rewards.
        bonus_steps: It falls to 0 over these env steps; null for half of the budget.
    """

    max_hold: int = 1
    bonus: float = 0.0
    bonus_steps: int | None = None

    def __post_init__(self) -> None:
        check_range("model.exploration.max_hold", self.max_hold, at_least=1, at_most=100_000)
        check_range("model.exploration.bonus", self.bonus, at_least=0)
        check_range("model.exploration.bonus_steps", self.bonus_steps, at_least=1)


@settings_group
class NormalizeObservations:
    """What is scaled by running statistics.

    Args:
        observations: Shift and scale each feature.
        clip: Then limit it to this many standard deviations.
        min_std: Divide by no less than this, so that a feature which is mostly zero does not spike.
            For a feature whose range is below 1, it is this fraction of the range.
    """

    observations: bool = True
    clip: float = 10.0
    min_std: float = 0.0

    def __post_init__(self) -> None:
        check_range("model.normalize.clip", self.clip, above=0)
        check_range("model.normalize.min_std", self.min_std, at_least=0)


@settings_group
class Normalize(NormalizeObservations):
    """What is scaled by running statistics.

    Args:
        rewards: Divide rewards by the standard deviation of each env's discounted reward sum.
        value_targets: Divide the critic's targets by their standard deviation.
    """

    rewards: bool = False
    value_targets: bool = True


@settings_group
class PPOOptimizer(Optimizer):
    """The optimiser, and the schedule of its learning rate.

    Args:
        desired_kl: Adapt the rate after each epoch, to keep `approx_kl` near this; null for never.
    """

    desired_kl: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("model.optimizer.desired_kl", self.desired_kl, above=0)
