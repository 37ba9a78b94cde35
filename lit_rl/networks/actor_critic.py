"""The policy network and the value network."""

from collections.abc import Sequence

from torch import Tensor, nn

from lit_rl.networks.distributions import Distribution
from lit_rl.networks.heads import head_for
from lit_rl.networks.layers import linear, mlp
from lit_rl.networks.observation_encoder import ObservationEncoder
from lit_rl.networks.readers import Tensors
from lit_rl.networks.settings import ACTIVATIONS, ActorCriticSettings
from lit_rl.spaces.actions import ActionCodec
from lit_rl.spaces.observations import ObservationCodec


class ActorCritic(nn.Module):
    """Encoder, hidden layers and head, twice; or, if shared, once with two heads."""

    def __init__(
        self,
        observations: ObservationCodec,
        actions: ActionCodec,
        hidden_sizes: Sequence[int],
        settings: ActorCriticSettings,
        normalized: bool,
    ) -> None:
        super().__init__()
        self.shared, activation = settings.shared, ACTIVATIONS[settings.activation]
        self.actor_encoder = ObservationEncoder(observations, settings.encoders, normalized)
        sizes = [self.actor_encoder.width, *hidden_sizes]
        self.actor = mlp(sizes, activation)
        if not self.shared:
            self.critic_encoder = ObservationEncoder(observations, settings.encoders, normalized)
            self.critic = mlp(sizes, activation)
        self.action_head = head_for(sizes[-1], observations, actions, settings.log_std_init)
        self.value_head = linear(sizes[-1], 1)

    def distribution(self, observation: Tensors) -> Distribution:
        return self.action_head(self._actor_features(observation), observation)

    def value(self, observation: Tensors) -> Tensor:
        if self.shared:
            return self._value(self._actor_features(observation))
        return self._value(self.critic(self.critic_encoder(observation)))

    def forward(self, observation: Tensors) -> tuple[Distribution, Tensor]:
        features = self._actor_features(observation)
        distribution = self.action_head(features, observation)
        return distribution, self._value(features) if self.shared else self.value(observation)

    def critic_weights(self) -> list[nn.Parameter]:
        """Those that the actor does not use."""
        body = [] if self.shared else [self.critic_encoder, self.critic]
        return [x for x in nn.ModuleList([*body, self.value_head]).parameters() if x.requires_grad]

    def _actor_features(self, observation: Tensors) -> Tensor:
        return self.actor(self.actor_encoder(observation))

    def _value(self, features: Tensor) -> Tensor:
        return self.value_head(features)[:, 0].float()
