"""Groups of hyperparameters of the off-policy algorithms."""

from dataclasses import field

from lit_rl.data.replay.settings import Replay
from lit_rl.optim.settings import GRAPH_INPUT, Optimizer
from lit_rl.utils.config_values import settings_group
from lit_rl.utils.errors import check_range


@settings_group
class ActionNoise:
    """How actions are perturbed in training.

    Args:
        noise: The standard deviation of Gaussian noise on a deterministic action scaled to -1..1.
    """

    noise: float = 0.1

    def __post_init__(self) -> None:
        check_range("model.exploration.noise", self.noise, at_least=0)


@settings_group
class Exploration(ActionNoise):
    """How the actions of your own off-policy algorithm are perturbed in training.

    Args:
        epsilon: The chance of a random Discrete action, where the network gives Q-values.
    """

    epsilon: float = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("model.exploration.epsilon", self.epsilon, at_least=0, at_most=1)


@settings_group
class Target:
    """How the target network is updated from the online network.

    Args:
        every_updates: The number of updates between two Polyak updates of the target.
        tau: The weight of the online network in a Polyak update; 1 makes a copy.
    """

    every_updates: int = 250
    tau: float = 1.0

    def __post_init__(self) -> None:
        check_range("model.target.every_updates", self.every_updates, at_least=1)
        check_range("model.target.tau", self.tau, above=0, at_most=1)


@settings_group
class SoftTarget(Target):
    """How the target critics are updated from the online critics."""

    every_updates: int = 1
    tau: float = 0.005


@settings_group
class SoftObjective:
    """SAC's loss.

    Args:
        target_entropy: The temperature is tuned toward this entropy of the Box actions, scaled to
            -1..1; null for -0.5 for each of their dimensions.
        choice_entropy: Likewise for discrete actions, as a fraction of the most that they can have.
        actor_stride: The actor learns from one sample in this many, which saves time.
        action_penalty: The first weight of the squared greedy Box action in the actor's loss, in
            typical rewards. It halves every 5,000 updates, or sooner in a short run.
        slow_start: For this many updates `target.tau` rises from 0, and targets are one-step to the
            end of that batch.
    """

    target_entropy: float | None = None
    choice_entropy: float = 0.25
    actor_stride: int = 1
    action_penalty: float = 0.0
    slow_start: int = 0

    def __post_init__(self) -> None:
        check_range("model.objective.target_entropy", self.target_entropy)
        check_range("model.objective.choice_entropy", self.choice_entropy, above=0, at_most=0.99)
        check_range("model.objective.actor_stride", self.actor_stride, at_least=1)
        check_range("model.objective.action_penalty", self.action_penalty, at_least=0)
        check_range("model.objective.slow_start", self.slow_start, at_least=0)


@settings_group
class SoftOptimizer(Optimizer):
    """The optimiser, and the schedule of its learning rate."""

    # Clipping would make the rare, large errors of a critic count for less.
    max_grad_norm: float | None = None


@settings_group
class TD7Objective:
    """TD7's loss.

    Args:
        target_noise: The standard deviation of the noise on the target action, scaled to -1..1.
        noise_clip: The limit of that noise.
        actor_every: The actor is updated once in this many updates.
        bc_coef: Weight of the actor's squared distance from the stored action, in units of the mean
            absolute value; null for 0.1 with `data.dataset`, and otherwise 0.
    """

    target_noise: float = field(default=0.2, metadata=GRAPH_INPUT)
    noise_clip: float = field(default=0.5, metadata=GRAPH_INPUT)
    actor_every: int = 2
    bc_coef: float | None = None

    def __post_init__(self) -> None:
        check_range("model.objective.target_noise", self.target_noise, at_least=0)
        check_range("model.objective.noise_clip", self.noise_clip, at_least=0)
        check_range("model.objective.actor_every", self.actor_every, at_least=1)
        check_range("model.objective.bc_coef", self.bc_coef, at_least=0)


@settings_group
class LossAdjustedReplay(Replay):
    """How transitions are kept and drawn.

    With `beta_end` 0, TD7 takes the Huber loss in place of importance weights (Fujimoto et al.,
    2020), so rare outcomes count for less.
    """

    prioritized: bool = True
    alpha: float = 0.4
    max_priority_every: int | None = 250


@settings_group
class QObjective:
    """DQN's loss.

    Args:
        double: The online network picks the next action, and the target network evaluates it.
        huber_delta: The loss grows linearly for errors beyond this many typical rewards, so rare
            outcomes count for less. With null, Q-values estimate the mean.
    """

    double: bool = True
    huber_delta: float | None = None

    def __post_init__(self) -> None:
        check_range("model.objective.huber_delta", self.huber_delta, above=0)
