"""The policy network and the value network."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from lit_rl.networks.distributions import Distribution
from lit_rl.networks.heads import action_head
from lit_rl.networks.layers import linear, mlp
from lit_rl.networks.settings import ACTIVATIONS, Network
from lit_rl.spaces.actions import ActionCodec
from lit_rl.spaces.observations import ObservationCodec

Tensors = dict[str, Tensor]


class ActorCritic(nn.Module):
    """Takes a batch of normalised observations."""

    def __init__(
        self,
        observations: ObservationCodec,
        actions: ActionCodec,
        hidden_sizes: Sequence[int],
        settings: Network,
    ) -> None:
        super().__init__()
        sizes = [math.prod(observations.space.shape), *hidden_sizes]
        self.actor = mlp(sizes, ACTIVATIONS[settings.activation])
        self.critic = mlp(sizes, ACTIVATIONS[settings.activation])
        self.action_head = action_head(sizes[-1], actions, settings)
        self.value_head = linear(sizes[-1], 1)

    def distribution(self, observation: Tensors) -> Distribution:
        return self.action_head(self.actor(observation["observation"].flatten(1)))

    def value(self, observation: Tensors) -> Tensor:
        return self.value_head(self.critic(observation["observation"].flatten(1)))[:, 0].float()

    def forward(self, observation: Tensors) -> tuple[Distribution, Tensor]:
        return self.distribution(observation), self.value(observation)
