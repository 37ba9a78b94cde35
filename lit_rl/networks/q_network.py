"""A network that values each legal action."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lit_rl.errors import InputError
from lit_rl.networks.distributions import ILLEGAL, Candidates
from lit_rl.networks.heads import CandidateHead, head_for
from lit_rl.networks.layers import linear, mlp
from lit_rl.networks.observation_encoder import ObservationEncoder
from lit_rl.networks.readers import Tensors
from lit_rl.networks.settings import ACTIVATIONS, QSettings
from lit_rl.spaces.actions import ActionCodec
from lit_rl.spaces.observations import MASK, ObservationCodec


class ActionValues(NamedTuple):
    """Q-values, and the epsilon-greedy choice among them. An action is an id [batch, 1]."""

    values: Tensor  # [batch, options]; an illegal action has the value `ILLEGAL`
    ids: Tensor  # [batch, options]
    epsilon: Tensor

    def of(self, action: Tensor) -> Tensor:
        """The value [batch] of each action."""
        return torch.where(self.ids == action.long(), self.values, ILLEGAL).amax(1)

    def mode(self) -> Tensor:
        return self.ids.gather(1, self.values.argmax(1, keepdim=True)).float()

    def sample(self) -> Tensor:
        explores = torch.rand_like(self.values[:, :1]) < self.epsilon
        random_values = torch.where(self.values > ILLEGAL, torch.rand_like(self.values), ILLEGAL)
        return self._replace(values=torch.where(explores, random_values, self.values)).mode()


def action_values(scores: Any, epsilon: Tensor) -> ActionValues:
    """Q-values from the `Categorical` or `Candidates` of a head, whose logits they are."""
    listed = isinstance(scores, Candidates)
    values = (scores.places if listed else scores).logits[:, 0]
    ids = scores.ids if listed else torch.arange(values.shape[1], device=values.device)
    return ActionValues(values, ids.expand_as(values), epsilon)


def check_one_choice(actions: ActionCodec) -> None:
    if actions.continuous or len(actions.choices) != 1:
        raise InputError(f"DQN takes one Discrete action, not {actions.space}. Try ppo_default.")


class QNetwork(nn.Module):
    """Encoder, hidden layers and head.

    If dueling, Q = V + A - mean(A) (Wang et al., 2016). The mean is over all actions, legal or
    not: V does not see the mask, so it could not make up for a mean that moves with it.
    """

    legacy = False  # a run of format 1 takes the mean over the legal actions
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
        check_one_choice(actions)
        self.encoder = ObservationEncoder(observations, settings.encoders, normalized)
        sizes = [self.encoder.width, *hidden_sizes]
        self.hidden = mlp(sizes, ACTIVATIONS[settings.activation])
        self.action_head: Any = head_for(sizes[-1], observations, actions, settings.candidate_width)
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
        q = action_values(self.action_head(features, observation), self.epsilon)
        if self.value_head is None:
            return q
        legal, head = q.values != ILLEGAL, self.action_head
        if self.legacy:
            mean = torch.where(legal, q.values, 0).sum(1) / legal.sum(1).clamp(min=1)
        elif isinstance(head, CandidateHead):
            mean = head.mean_score(features)
        else:
            mean = (head.logits(features) if MASK in observation else q.values).mean(1)
        shift = self.value_head(features) - mean[:, None]
        return q._replace(values=torch.where(legal, q.values + shift, ILLEGAL))
