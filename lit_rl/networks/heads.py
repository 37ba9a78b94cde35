"""The last layer of a policy: from features to a distribution over the legal actions."""

import torch
from torch import Tensor, nn

from lit_rl.envs.spaces.actions import ActionCodec
from lit_rl.envs.spaces.observations import CANDIDATE_PRESENT, CANDIDATES, MASK, ObservationCodec
from lit_rl.networks.distributions import (
    ILLEGAL,
    Candidates,
    Categorical,
    Distribution,
    Gaussian,
    Hybrid,
)
from lit_rl.networks.layers import Constant, linear
from lit_rl.networks.readers import Tensors

_GAIN = 0.01  # a new policy barely depends on the observation, so it explores evenly


def head_for(
    features: int,
    observations: ObservationCodec,
    actions: ActionCodec,
    candidate_width: int,
    log_std_init: float = 0,
) -> nn.Module:
    if observations.has_candidates:
        return CandidateHead(features, actions, candidate_width)
    return ActionHead(features, actions, log_std_init)


class ActionHead(nn.Module):
    """A Gaussian for the Box parts of an action, and a logit for every option of its choices.

    With `features` None it has no layers, and its input is the means followed by the logits.
    """

    def __init__(self, features: int | None, actions: ActionCodec, log_std_init: float) -> None:
        super().__init__()
        self.continuous, self.choices = actions.continuous, len(actions.choices)

        def layer(start: int, width: int) -> nn.Module:
            return _Columns(start, width) if features is None else linear(features, width, _GAIN)

        if self.continuous:
            self.mean = layer(0, self.continuous)
            self.log_std = nn.Parameter(torch.full((self.continuous,), float(log_std_init)))
        if self.choices:
            self.logits = layer(self.continuous, sum(actions.choices))
            sizes = torch.tensor(actions.choices)[:, None]
            options = torch.arange(max(actions.choices))
            columns = sizes.cumsum(0) - sizes + torch.minimum(options, sizes - 1)
            self.columns, self.is_option = Constant(columns), Constant(options < sizes)

    def forward(self, features: Tensor, observation: Tensors) -> Distribution:
        if not self.choices:
            return self._numbers(features)
        logits = self.logits(features).float()
        if MASK in observation:
            logits = torch.where(observation[MASK], logits, ILLEGAL)
        if self.choices == 1:
            choices = Categorical(logits[:, None])
        else:
            padded = logits[:, self.columns.value]
            choices = Categorical(torch.where(self.is_option.value, padded, ILLEGAL))
        return Hybrid(self._numbers(features), choices) if self.continuous else choices

    def _numbers(self, features: Tensor) -> Gaussian:
        return Gaussian(self.mean(features).float(), self.log_std)


class _Columns(nn.Module):
    def __init__(self, start: int, width: int) -> None:
        super().__init__()
        self.start, self.width = start, width

    def forward(self, outputs: Tensor) -> Tensor:
        return outputs[:, self.start : self.start + self.width]


class CandidateHead(nn.Module):
    """Scores only the listed actions, by small embeddings, so the cost scales with the list."""

    def __init__(self, features: int, actions: ActionCodec, width: int) -> None:
        super().__init__()
        self.query = linear(features, width, _GAIN)
        self.actions = nn.Embedding(actions.choices[0], width)
        nn.init.normal_(self.actions.weight, std=width**-0.5)

    def forward(self, features: Tensor, observation: Tensors) -> Distribution:
        ids = observation[CANDIDATES]
        rows, places = observation[CANDIDATE_PRESENT].nonzero(as_tuple=True)  # not the padding
        queries = self.query(features).float().index_select(0, rows)
        scores = (self.actions(ids[rows, places]) * queries).sum(-1)
        logits = scores.new_full(ids.shape, ILLEGAL).index_put((rows, places), scores)
        return Candidates(Categorical(logits[:, None]), ids)

    def mean_score(self, features: Tensor) -> Tensor:
        """The mean [batch] over every action, listed or not."""
        return (self.query(features).float() * self.actions.weight.mean(0)).sum(-1)
