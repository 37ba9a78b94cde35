"""A Q-network over the legal actions."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn

from lit_rl.envs.spaces.actions import ActionCodec
from lit_rl.envs.spaces.observations import (
    CANDIDATE_PRESENT,
    CANDIDATES,
    MASK,
    MEMORY,
    ObservationCodec,
)
from lit_rl.networks.branches import Branches, BranchValues
from lit_rl.networks.distributions import ILLEGAL, Candidates, explored
from lit_rl.networks.heads import CandidateHead, head_for
from lit_rl.networks.layers import linear, mlp
from lit_rl.networks.memory import CONTINUES, Memory
from lit_rl.networks.observation_encoder import ObservationEncoder
from lit_rl.networks.readers import Tensors
from lit_rl.networks.settings import ACTIVATIONS, QSettings
from lit_rl.utils.errors import InputError
from lit_rl.utils.limits import check_size


class ActionValues(NamedTuple):
    """Q-values, and the epsilon-greedy choice among them. An action is an id [batch, 1]."""

    values: Tensor  # [batch, options]; an illegal action has the value `ILLEGAL`
    ids: Tensor  # [batch, options]
    epsilon: Tensor

    def of(self, action: Tensor) -> Tensor:
        """The value [batch] of each action."""
        return torch.where(self.ids == action.long(), self.values, ILLEGAL).amax(1)

    def times(self, unit: Tensor) -> "ActionValues":
        return self._replace(
            values=torch.where(self.values == ILLEGAL, ILLEGAL, self.values * unit)
        )

    def mode(self) -> Tensor:
        return self.ids.gather(1, self.values.argmax(1, keepdim=True)).float()

    def sample(self) -> Tensor:
        return self._replace(values=explored(self.values, self.epsilon)).mode()


class ActionQuantiles(NamedTuple):
    """Like `ActionValues`, with the quantiles that each Q-value is the mean of."""

    means: ActionValues
    quantiles: Tensor  # [batch, options, quantiles]

    @property
    def epsilon(self) -> Tensor:
        return self.means.epsilon

    @property
    def values(self) -> Tensor:
        return self.means.values

    def of(self, action: Tensor) -> Tensor:
        return self.means.of(action)

    def quantiles_of(self, action: Tensor) -> Tensor:
        """The quantiles [batch, quantiles] of each action."""
        # Padding may repeat an id, but has the value ILLEGAL.
        place = torch.where(self.means.ids == action.long(), self.values, 2 * ILLEGAL).argmax(1)
        return self.quantiles.take_along_dim(place[:, None, None], dim=1)[:, 0]

    def mode(self) -> Tensor:
        return self.means.mode()

    def sample(self) -> Tensor:
        return self.means.sample()


QValues = ActionValues | ActionQuantiles | BranchValues


def action_values(scores: Any, epsilon: Tensor) -> ActionValues:
    """Read the logits of a head's `Categorical` or `Candidates` as Q-values."""
    listed = isinstance(scores, Candidates)
    values = (scores.places if listed else scores).logits[:, 0]
    ids = scores.ids if listed else torch.arange(values.shape[1], device=values.device)
    return ActionValues(values, ids.expand_as(values), epsilon)


def quantile_values(quantiles: Tensor, observation: Tensors, epsilon: Tensor) -> ActionQuantiles:
    """Q-values from the quantiles [batch, options, quantiles] of all actions, or those listed."""
    values = quantiles.mean(2)
    if (legal := observation.get(CANDIDATE_PRESENT, observation.get(MASK))) is not None:
        values = torch.where(legal, values, ILLEGAL)
    ids = observation.get(CANDIDATES, torch.arange(values.shape[1], device=values.device))
    return ActionQuantiles(ActionValues(values, ids.expand_as(values), epsilon), quantiles)


class QuantileHead(nn.Module):
    """Quantiles of each action's return [batch, options, quantiles] (Dabney et al., 2018).

    With a list of legal actions, they are linear in each listed action's embedding.
    """

    def __init__(
        self, features: int, observations: ObservationCodec, actions: int, settings: QSettings
    ) -> None:
        super().__init__()
        rows = settings.candidate_width if observations.has_candidates else actions
        self.shape = rows, settings.quantiles or 1
        check_size("model.network.quantiles times the number of actions", math.prod(self.shape))
        self.layer = linear(features, math.prod(self.shape), gain=0.01)
        self.value_head = linear(features, self.shape[1], gain=0.01) if settings.dueling else None
        self.actions = nn.Embedding(actions, rows) if observations.has_candidates else None
        if self.actions is not None:
            nn.init.normal_(self.actions.weight, std=rows**-0.5)

    def forward(self, features: Tensor, observation: Tensors) -> Tensor:
        outputs = self.layer(features).unflatten(1, self.shape)
        if self.actions is None:
            quantiles, mean = outputs, outputs.mean(1)
        else:
            quantiles = self.actions(observation[CANDIDATES]) @ outputs
            mean = (self.actions.weight.mean(0)[:, None] * outputs).sum(1)
        if self.value_head is None:
            return quantiles
        return quantiles + (self.value_head(features) - mean)[:, None]


def as_one_choice(actions: ActionCodec) -> tuple[Branches | None, ActionCodec]:
    """The Discrete action whose Q-values a network gives, and the `Branches` that combine them."""
    if actions.continuous:
        raise InputError(f"DQN takes discrete actions, not {actions.space}. Try sac_default.")
    if len(actions.choices) == 1:
        return None, actions
    branches = Branches(actions.choices)
    return branches, ActionCodec(Discrete(branches.outputs))


class QNetwork(nn.Module):
    """Encoder, hidden layers, optional memory and head.

    If dueling, Q = V + A - mean(A) (Wang et al., 2016). The mean is over all actions, legal or
    not: V does not see the mask, so it could not make up for a mean that moves with it.
    """

    epsilon: Tensor
    reward_unit: Tensor  # the value that an output of 1 stands for

    def __init__(
        self,
        observations: ObservationCodec,
        actions: ActionCodec,
        hidden_sizes: Sequence[int],
        settings: QSettings,
        normalized: bool,
    ) -> None:
        super().__init__()
        self.branches, actions = as_one_choice(actions)
        self.encoder = ObservationEncoder(observations, settings.encoders, normalized)
        sizes = [self.encoder.width, *hidden_sizes]
        self.hidden = mlp(sizes, ACTIVATIONS[settings.activation])
        self.memory_width = 0
        if settings.memory:
            shape = sizes[-1], settings.memory_size, settings.sequence_length
            self.memory = Memory(settings.memory, *shape)
            self.memory_width = self.memory.state_width
            sizes[-1] += settings.memory_size
        self.action_head: Any
        self.value_head = None
        if settings.quantiles:
            self.action_head = QuantileHead(sizes[-1], observations, actions.choices[0], settings)
        else:
            self.action_head = head_for(sizes[-1], observations, actions, settings.candidate_width)
            self.value_head = linear(sizes[-1], 1, gain=0.01) if settings.dueling else None
        self.register_buffer("epsilon", torch.ones(()))
        self.register_buffer("reward_unit", torch.ones(()))

    def forward(self, observation: Tensors) -> QValues:
        return self.distribution_and_memory(observation)[0]

    def distribution(self, observation: Tensors) -> QValues:
        return self(observation)

    def distribution_and_memory(self, observation: Tensors) -> tuple[QValues, Tensor | None]:
        features, state = self.hidden(self.encoder(observation)).float(), None
        if self.memory_width:
            features, state = self.memory(features, observation[MEMORY], observation.get(CONTINUES))
        # Half precision would round away the small gaps between large values.
        with torch.autocast(features.device.type, enabled=False):
            if self.branches is None:
                return self._values(features, observation), state
            return self.branches(self._values(features, {}), observation), state

    def _values(self, features: Tensor, observation: Tensors) -> QValues:
        scores = self.action_head(features, observation)
        if isinstance(self.action_head, QuantileHead):
            return quantile_values(scores * self.reward_unit, observation, self.epsilon)
        q = action_values(scores, self.epsilon)
        if self.value_head is None:
            return q.times(self.reward_unit)
        legal, head = q.values != ILLEGAL, self.action_head
        if isinstance(head, CandidateHead):
            mean = head.mean_score(features)
        else:
            mean = (head.logits(features) if MASK in observation else q.values).mean(1)
        shift = self.value_head(features) - mean[:, None]
        return q._replace(values=torch.where(legal, (q.values + shift) * self.reward_unit, ILLEGAL))
