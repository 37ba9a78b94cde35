"""Distributions over flat action vectors [batch, width], always in float32.

These stand in for `torch.distributions`, whose constructors cost more than a small network's
whole forward pass. Their `sample` can take its noise, uniform on 0..1 and [batch, width], and then
inverts the cumulative distribution. So the same noise gives similar actions in similar states.
"""

import math
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
_BELOW_ONE = 1 - 1e-6
ILLEGAL = -1e30  # a logit with probability 0; unlike -inf, it keeps entropy and gradients finite


class Distribution(Protocol):
    def sample(self) -> Tensor: ...
    def mode(self) -> Tensor: ...
    def log_prob(self, action: Tensor) -> Tensor: ...
    def entropy(self) -> Tensor: ...


class Gaussian(NamedTuple):
    mean: Tensor  # [batch, width]
    log_std: Tensor  # [width] or [batch, width]

    def sample(self, noise: Tensor | None = None) -> Tensor:
        if noise is None:
            normal = torch.randn_like(self.mean)
        else:
            normal = math.sqrt(2) * (2 * noise - 1).clamp(-_BELOW_ONE, _BELOW_ONE).erfinv()
        return torch.addcmul(self.mean, normal, self.log_std.exp())

    def mode(self) -> Tensor:
        return self.mean

    def log_prob(self, action: Tensor) -> Tensor:
        return self.log_prob_of_noise((action - self.mean) * (-self.log_std).exp())

    def log_prob_of_noise(self, noise: Tensor) -> Tensor:
        return (-0.5 * noise.square() - self.log_std - _HALF_LOG_TWO_PI).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_std + 0.5 + _HALF_LOG_TWO_PI).sum(-1).expand(len(self.mean))

    def mean_std(self) -> Tensor:
        return self.log_std.detach().exp().mean()


class Categorical(NamedTuple):
    """Independent choices. An option that is illegal, or only padding, has the logit `ILLEGAL`."""

    logits: Tensor  # [batch, choices, options]

    def sample(self, noise: Tensor | None = None) -> Tensor:
        if noise is not None:
            totals = self.logits.softmax(-1).cumsum(-1)
            # Scaled so that rounding leaves an option above it.
            level = noise[..., None] * totals[..., -1:] * _BELOW_ONE
            return ((self.logits > ILLEGAL) & (totals > level)).float().argmax(-1).float()
        if not self.logits.is_cpu:
            # The Gumbel-max trick. On MPS, `multinomial` can draw an option of probability 0.
            uniform = torch.rand_like(self.logits).clamp(1e-20, 1 - 2**-24)
            return (self.logits - (-uniform.log()).log()).argmax(-1).float()
        drawn = torch.multinomial(self.logits.softmax(-1).flatten(0, 1), 1)
        return drawn.view(self.logits.shape[:2]).float()

    def mode(self) -> Tensor:
        return self.logits.argmax(-1).float()

    def log_prob(self, action: Tensor) -> Tensor:
        return self.logits.log_softmax(-1).gather(-1, action.long()[..., None]).sum((1, 2))

    def entropy(self) -> Tensor:
        log_probs = self.logits.log_softmax(-1)
        return -(log_probs.exp() * log_probs).sum((1, 2))


class Candidates(NamedTuple):
    """A choice among listed ids. The action is the id itself, not its index in the list."""

    places: Categorical  # with one choice
    ids: Tensor  # [batch, options]

    def sample(self, noise: Tensor | None = None) -> Tensor:
        return self.ids.gather(1, self.places.sample(noise).long()).float()

    def mode(self) -> Tensor:
        return self.ids.gather(1, self.places.mode().long()).float()

    def log_prob(self, action: Tensor) -> Tensor:
        log_probs = self.places.logits[:, 0].log_softmax(-1)
        return torch.where(self.ids == action.long(), log_probs, ILLEGAL).logsumexp(-1)

    def entropy(self) -> Tensor:
        return self.places.entropy()


class Hybrid(NamedTuple):
    """Continuous actions followed by discrete ones."""

    numbers: Gaussian
    choices: Categorical

    def sample(self, noise: Tensor | None = None) -> Tensor:
        parts = (
            (None, None) if noise is None else noise.tensor_split([self.numbers.mean.shape[1]], 1)
        )
        return torch.cat([self.numbers.sample(parts[0]), self.choices.sample(parts[1])], dim=1)

    def mode(self) -> Tensor:
        return torch.cat([self.numbers.mode(), self.choices.mode()], dim=1)

    def log_prob(self, action: Tensor) -> Tensor:
        split = self.numbers.mean.shape[1]
        return self.numbers.log_prob(action[:, :split]) + self.choices.log_prob(action[:, split:])

    def entropy(self) -> Tensor:
        return self.numbers.entropy() + self.choices.entropy()

    def mean_std(self) -> Tensor:
        return self.numbers.mean_std()


def explored(values: Tensor, epsilon: Tensor) -> Tensor:
    """Epsilon-greedy: with that chance, the legal values along the last axis become random."""
    explores = torch.rand_like(values[..., :1]) < epsilon
    random_values = torch.where(values > ILLEGAL, torch.rand_like(values), ILLEGAL)
    return torch.where(explores, random_values, values)


def action_std(distribution: Any) -> Tensor | None:
    """The mean standard deviation, before any tanh. None for discrete actions, or if unknown."""
    return distribution.mean_std() if hasattr(distribution, "mean_std") else None
