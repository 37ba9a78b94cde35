"""The standard deviation of a policy's Box actions."""

from typing import Any

from torch import Tensor

from lit_rl.networks.distributions import Gaussian, Hybrid
from lit_rl.networks.foreign import TorchDistribution
from lit_rl.networks.soft_actor_critic import SquashedGaussian


def action_std(distribution: Any) -> Tensor | None:
    """The mean standard deviation, before any tanh. None for discrete actions, or if unknown."""
    match distribution:
        case Gaussian(log_std=log_std):
            return log_std.detach().exp().mean()
        case Hybrid(numbers=inner) | SquashedGaussian(inner=inner):
            return action_std(inner)
        case TorchDistribution():
            return distribution.mean_std()
    return None
