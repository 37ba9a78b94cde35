"""SAC's networks: an actor, twin critics, a temperature, and any memory that they share."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import MultiDiscrete
from torch import Tensor, nn
from torch.nn import functional

from lit_rl.envs.spaces.actions import ActionCodec
from lit_rl.envs.spaces.observations import MEMORY, ObservationCodec
from lit_rl.envs.spaces.parts import Leaf
from lit_rl.networks.heads import head_for
from lit_rl.networks.layers import linear, mlp
from lit_rl.networks.memory import CONTINUES, NEXT_MEMORY, Memory, reading_memory
from lit_rl.networks.observation_encoder import ObservationEncoder
from lit_rl.networks.readers import IdReader, Tensors
from lit_rl.networks.settings import ACTIVATIONS, SoftSettings
from lit_rl.networks.soft_policy import SoftPolicy, squashed_gaussian


class TwinCritics(nn.Module):
    """Two Q-networks over one encoder, with their layers stacked so that they run as one batch."""

    def __init__(
        self, encoder: Any, actions: ActionCodec, hidden: Sequence[int], settings: SoftSettings
    ) -> None:
        super().__init__()
        self.encoder, self.layer_norm = encoder, settings.layer_norm
        self.activation = ACTIVATIONS[settings.activation]()
        self.continuous, self.choices = actions.continuous, None
        width = encoder.width + actions.continuous
        if actions.choices:
            leaf = Leaf("choices", (), MultiDiscrete(actions.choices))
            self.choices = IdReader(leaf, np.array(actions.choices))
            width += self.choices.width
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for inputs, outputs in pairwise([width, *hidden, 1]):
            bound = inputs**-0.5  # nn.Linear's default initialisation
            self.weights.append(torch.empty(2, inputs, outputs).uniform_(-bound, bound))
            self.biases.append(torch.empty(2, 1, outputs).uniform_(-bound, bound))
        if settings.unit_weights and hidden:
            for twin in (twin for weight in self.weights[:-1] for twin in weight.detach()):
                twin.copy_(functional.normalize(nn.init.orthogonal_(twin), dim=0))
            # Beside small biases, the layer norm would hide how large the inputs are.
            nn.init.uniform_(self.biases[0], -1, 1)
            self.weights[-1].detach().mul_(0.2)

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        """Values [2, batch], from encoded features."""
        parts = [features, action[:, : self.continuous]]
        if self.choices is not None:
            parts.append(self.choices({"choices": action[:, self.continuous :].long()}))
        x = torch.cat(parts, 1).expand(2, -1, -1)
        *hidden, (weight, bias) = zip(self.weights, self.biases, strict=True)
        for hidden_weight, hidden_bias in hidden:
            x = torch.baddbmm(hidden_bias, x, hidden_weight)
            x = self.activation(functional.layer_norm(x, x.shape[-1:]) if self.layer_norm else x)
        # Not a matmul, so that it stays in float32 under autocast.
        return (x.float() * weight.view(2, 1, -1)).sum(-1) + bias[..., 0]

    @torch.no_grad()
    def normalize_weights(self) -> None:
        """Scale each hidden unit's weights to length 1.

        Under a layer norm they would only grow, and so shrink the effect of each update.
        """
        for weight, bias in list(zip(self.weights, self.biases, strict=True))[:-1]:
            length = weight.norm(dim=1, keepdim=True).clamp(min=1e-8)
            weight /= length
            bias /= length


class SoftActorCritic(nn.Module):
    is_uniform: Tensor

    def __init__(
        self,
        observations: ObservationCodec,
        actions: ActionCodec,
        hidden_sizes: Sequence[int],
        settings: SoftSettings,
        normalized: bool,
    ) -> None:
        super().__init__()
        actions.check_bounded("SAC")
        recalled = settings.memory_size if settings.memory else 0

        def encoder(codec: ObservationCodec) -> ObservationEncoder:
            return ObservationEncoder(codec, settings.encoders, normalized)

        self.encoder = reading_memory(encoder(observations.for_actor), recalled)
        sizes = [self.encoder.width, *hidden_sizes]
        self.actor = mlp(sizes, ACTIVATIONS[settings.activation])
        self.action_head: Any = None
        self.choice_head: Any = None
        if actions.continuous:
            self.action_head = linear(sizes[-1], 2 * actions.continuous, gain=0.1)
        if actions.choices:
            choices = actions.only_choices()
            self.choice_head = head_for(sizes[-1], observations, choices, settings.candidate_width)
        critic_encoder = reading_memory(encoder(observations), recalled)
        self.critics = TwinCritics(critic_encoder, actions, hidden_sizes, settings)
        self.memory_width = 0
        if settings.memory:
            self.memory_encoder = encoder(observations.for_actor)
            shape = self.memory_encoder.width, settings.memory_size, settings.sequence_length
            self.memory = Memory(settings.memory, *shape)
            self.memory_width = self.memory.state_width
        add_soft_state(self, actions, settings)

    def with_memory(self, observation: Tensors) -> Tensors:
        """An observation as the actor and the critics take it."""
        if not self.memory_width or NEXT_MEMORY in observation:
            return observation
        features, continues = self.memory_encoder(observation), observation.get(CONTINUES)
        _, state = self.memory(features, observation[MEMORY], continues)
        rest = {key: x for key, x in observation.items() if key not in (MEMORY, CONTINUES)}
        return rest | {NEXT_MEMORY: state}

    def distribution(self, observation: Tensors) -> SoftPolicy:
        features = self.actor(self.encoder(self.with_memory(observation))).float()
        # In half precision, the mean's rounding error could exceed the standard deviation.
        with torch.autocast(features.device.type, enabled=False):
            numbers = self.action_head and squashed_gaussian(self.action_head(features))
            choices = self.choice_head and self.choice_head(features, observation)
        return SoftPolicy(numbers, choices, self.is_uniform)

    def distribution_and_memory(self, observation: Tensors) -> tuple[SoftPolicy, Tensor]:
        observation = self.with_memory(observation)
        return self.distribution(observation), observation[NEXT_MEMORY]

    def critic_weights(self) -> list[nn.Parameter]:
        """The parameters that the critics' loss trains."""
        memory = [self.memory_encoder, self.memory] if self.memory_width else []
        return list(nn.ModuleList([self.critics, *memory]).parameters())


def add_soft_state(network: nn.Module, actions: ActionCodec, settings: SoftSettings) -> None:
    """What any of SAC's networks has beside its layers."""
    # The entropies of numbers and of choices don't compare, so each has a temperature.
    shape = (2,) if actions.continuous and actions.choices else ()
    network.log_temperature = nn.Parameter(torch.full(shape, math.log(settings.temperature_init)))
    network.register_buffer("reward_unit", torch.ones(()))
    # A float, because weight averaging can't subtract booleans.
    network.register_buffer("is_uniform", torch.zeros(()), persistent=False)
