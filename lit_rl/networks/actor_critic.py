"""The policy network and the value network."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lit_rl.envs.spaces.actions import ActionCodec
from lit_rl.envs.spaces.observations import MEMORY, ObservationCodec
from lit_rl.networks.distributions import Distribution
from lit_rl.networks.heads import head_for
from lit_rl.networks.layers import linear, mlp
from lit_rl.networks.memory import CONTINUES, Memory
from lit_rl.networks.observation_encoder import ObservationEncoder
from lit_rl.networks.readers import Tensors
from lit_rl.networks.settings import ACTIVATIONS, ActorCriticSettings

_ACTOR, _CRITIC = 0, -1  # indices into `memories`; a shared trunk has only one entry


class ActorCritic(nn.Module):
    """An actor and a critic, each with an encoder, hidden layers, optional memory and a head.

    With `shared`, they have one trunk and two heads.
    """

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
        self._critic_keys = frozenset(observations.critic_keys)
        self.actor_encoder = ObservationEncoder(
            observations.for_actor, settings.encoders, normalized
        )
        sizes = [self.actor_encoder.width, *hidden_sizes]
        self.actor = mlp(sizes, activation)
        widths = [sizes[-1]]  # feature widths: the actor's, then the critic's
        if not self.shared:
            self.critic_encoder = ObservationEncoder(observations, settings.encoders, normalized)
            self.critic, width = settings.critic_layers(self.critic_encoder.width, hidden_sizes)
            widths.append(width)
        self.memories, self.memory_width = nn.ModuleList(), 0
        if settings.memory is not None:
            for width in widths:
                memory = Memory(
                    settings.memory, width, settings.memory_size, settings.sequence_length
                )
                self.memories.append(memory)
                self.memory_width += memory.state_width
            widths = [width + settings.memory_size for width in widths]
        self.action_head = head_for(
            widths[_ACTOR], observations, actions, settings.candidate_width, settings.log_std_init
        )
        self.value_head = linear(widths[_CRITIC], 1)

    def distribution(self, observation: Tensors) -> Distribution:
        return self.action_head(self._body(_ACTOR, observation)[0], observation)

    def value(self, observation: Tensors) -> Tensor:
        return self._value(self._body(_ACTOR if self.shared else _CRITIC, observation)[0])

    def forward(self, observation: Tensors) -> tuple[Distribution, Tensor]:
        features, _ = self._body(_ACTOR, observation)
        distribution = self.action_head(features, observation)
        return distribution, self._value(features) if self.shared else self.value(observation)

    def distribution_and_memory(self, observation: Tensors) -> tuple[Distribution, Tensor]:
        """For rollouts. The critic's memory also advances, because the update starts from it."""
        features, states = self._body(_ACTOR, observation)
        if not self._critic_keys <= observation.keys():  # deployed: no update needs the critic
            states.append(observation[MEMORY].chunk(2, dim=1)[_CRITIC])
        elif not self.shared:
            states += self._body(_CRITIC, observation)[1]
        return self.action_head(features, observation), torch.cat(states, dim=1)

    def critic_weights(self) -> list[nn.Parameter]:
        """The parameters that only the critic uses."""
        body = [] if self.shared else [self.critic_encoder, self.critic, self.memories[1:]]
        return list(nn.ModuleList([*body, self.value_head]).parameters())

    def drop_critic(self) -> None:
        """For an export, which then neither runs the critic's memory nor carries its state."""
        del self.memories[1:]
        self.memory_width = sum(x.state_width for x in self.memories)  # type: ignore[misc]
        self.shared, self._critic_keys = True, frozenset()

    def _body(self, role: int, observation: Tensors) -> tuple[Tensor, list[Tensor]]:
        """The features for a head, and the new state of the memory if there is one."""
        if role == _ACTOR:
            features = self.actor(self.actor_encoder(observation))
        else:
            features = self.critic(self.critic_encoder(observation))
        if not self.memory_width:
            return features, []
        stored = observation[MEMORY].chunk(len(self.memories), dim=1)[role]
        features, state = self.memories[role](features, stored, observation.get(CONTINUES))
        return features, [state]

    def _value(self, features: Tensor) -> Tensor:
        return self.value_head(features)[:, 0].float()
