"""The last layer of a policy: from features to a distribution over actions."""

import torch
from torch import Tensor, nn

from lit_rl.networks.distributions import Categorical, Gaussian
from lit_rl.networks.layers import linear
from lit_rl.networks.settings import Network
from lit_rl.spaces.actions import ActionCodec, BoxAction

_GAIN = 0.01  # a new policy barely depends on the observation, so it explores evenly


class GaussianHead(nn.Module):
    def __init__(self, features: int, width: int, log_std_init: float) -> None:
        super().__init__()
        self.mean = linear(features, width, _GAIN)
        self.log_std = nn.Parameter(torch.full((width,), float(log_std_init)))

    def forward(self, features: Tensor) -> Gaussian:
        return Gaussian(self.mean(features).float(), self.log_std)


class CategoricalHead(nn.Module):
    def __init__(self, features: int, choices: int) -> None:
        super().__init__()
        self.logits = linear(features, choices, _GAIN)

    def forward(self, features: Tensor) -> Categorical:
        return Categorical(self.logits(features).float())


def action_head(features: int, actions: ActionCodec, settings: Network) -> nn.Module:
    if isinstance(actions.part, BoxAction):
        return GaussianHead(features, actions.part.width, settings.log_std_init)
    return CategoricalHead(features, int(actions.part.space.n))
