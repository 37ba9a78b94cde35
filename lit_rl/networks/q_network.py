"""A network that values each legal action."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lit_rl.errors import InputError
from lit_rl.networks.distributions import ILLEGAL, Candidates
from lit_rl.networks.heads import head_for
from lit_rl.networks.layers import linear, mlp
from lit_rl.networks.observation_encoder import ObservationEncoder
from lit_rl.networks.readers import Tensors
from lit_rl.networks.settings import ACTIVATIONS, QSettings
from lit_rl.spaces.actions import ActionCodec
from lit_rl.spaces.observations import ObservationCodec


class ActionValues(NamedTuple):
    """Q-values, and the epsilon-greedy choice among them. An action is an id [batch, 1]."""

    values: Tensor  # [batch, options]; `ILLEGAL` where an option is
    ids: Tensor  # [batch, options]
    epsilon: Tensor

    def of(self, action: Tensor) -> Tensor:
        """The value [batch] of each action."""
        return torch.where(self.ids == action.long(), self.values, ILLEGAL).amax(1)

    def mode(self) -> Tensor:
        return self.ids.gather(1, self.values.argmax(1, keepdim=True)).float()

    def sample(self) -> Tensor:
        explores = torch.rand_like(self.values[:, :1]) < self.epsilon
        lots = torch.where(self.values > ILLEGAL, torch.rand_like(self.values), ILLEGAL)
        return self._replace(values=torch.where(explores, lots, self.values)).mode()


class QNetwork(nn.Module):
    """Encoder, hidden layers and head.

    If dueling, Q = V + A - mean(A), with the mean over the legal actions (Wang et al., 2016).
    """

    epsilon: Tensor

    def __init__(
        self,
        observations: ObservationCodec,
        actions: ActionCodec,
        hidden_sizes: Sequence[int],
        settings: QSettings,
        normalized: bool,
    ) -> None:
        super().__init__()
        if actions.continuous or len(actions.choices) != 1:
            raise InputError(
                f"DQN takes one Discrete action, not {actions.space}. Try ppo_default."
            )
        self.encoder = ObservationEncoder(observations, settings.encoders, normalized)
        sizes = [self.encoder.width, *hidden_sizes]
        self.hidden = mlp(sizes, ACTIVATIONS[settings.activation])
        self.action_head = head_for(sizes[-1], observations, actions, settings.candidate_width)
        self.value_head = linear(sizes[-1], 1, gain=0.01) if settings.dueling else None
        self.register_buffer("epsilon", torch.ones(()))

    def forward(self, observation: Tensors) -> ActionValues:
        features = self.hidden(self.encoder(observation)).float()
        # Half precision would round away the small gaps between large values.
        with torch.autocast(features.device.type, enabled=False):
            return self._values(features, observation)

    def distribution(self, observation: Tensors) -> ActionValues:
        return self(observation)

    def _values(self, features: Tensor, observation: Tensors) -> ActionValues:
        scores = self.action_head(features, observation)
        listed = isinstance(scores, Candidates)
        values = (scores.places if listed else scores).logits[:, 0]
        if self.value_head is not None:
            legal = values != ILLEGAL
            mean = torch.where(legal, values, 0).sum(1) / legal.sum(1).clamp(min=1)
            shift = self.value_head(features) - mean[:, None]
            values = torch.where(legal, values + shift, ILLEGAL)
        ids = scores.ids if listed else torch.arange(values.shape[1], device=values.device)
        return ActionValues(values, ids.expand_as(values), self.epsilon)
