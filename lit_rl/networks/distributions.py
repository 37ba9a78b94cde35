"""Distributions over flat action vectors [batch, width], always in float32.

These stand in for `torch.distributions`, whose constructors cost more than a small network's
whole forward pass.
"""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class Distribution(Protocol):
    def sample(self) -> Tensor: ...
    def mode(self) -> Tensor: ...
    def log_prob(self, action: Tensor) -> Tensor: ...
    def entropy(self) -> Tensor: ...


class Gaussian(NamedTuple):
    mean: Tensor  # [batch, width]
    log_std: Tensor  # [width]

    def sample(self) -> Tensor:
        return torch.addcmul(self.mean, torch.randn_like(self.mean), self.log_std.exp())

    def mode(self) -> Tensor:
        return self.mean

    def log_prob(self, action: Tensor) -> Tensor:
        deviation = (action - self.mean) * (-self.log_std).exp()
        return (-0.5 * deviation.square() - self.log_std - _HALF_LOG_TWO_PI).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_std + 0.5 + _HALF_LOG_TWO_PI).sum().expand(len(self.mean))


class Categorical(NamedTuple):
    logits: Tensor  # [batch, choices]

    def sample(self) -> Tensor:
        return torch.multinomial(self.logits.softmax(-1), 1).float()

    def mode(self) -> Tensor:
        return self.logits.argmax(-1, keepdim=True).float()

    def log_prob(self, action: Tensor) -> Tensor:
        return self.logits.log_softmax(-1).gather(-1, action.long())[:, 0]

    def entropy(self) -> Tensor:
        log_probs = self.logits.log_softmax(-1)
        return -(log_probs.exp() * log_probs).sum(-1)
