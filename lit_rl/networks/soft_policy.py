"""SAC's policy: a distribution over the Box parts of an action, and one over its choices."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lit_rl.networks.distributions import ILLEGAL, Candidates, Categorical, Gaussian, action_std

_LOG_STD_RANGE = (-20.0, 2.0)
_MOST_OPTIONS_TO_LIST = 8  # the critics judge each option, or else this many draws:
_DRAWS = 4


class SquashedGaussian(NamedTuple):
    """tanh of a Gaussian. Actions and their densities are on -1..1, whatever the env's bounds."""

    inner: Gaussian

    def sample_with_log_prob(self) -> tuple[Tensor, Tensor]:
        """A reparameterised sample, and its log-density [batch]."""
        noise = torch.randn_like(self.inner.mean)
        drawn = self.inner.mean + noise * self.inner.log_std.exp()
        # log(1 - tanh(x)^2), in a form that stays finite where tanh rounds to 1.
        log_slope = 2 * (math.log(2) - drawn - functional.softplus(-2 * drawn))
        return drawn.tanh(), self.inner.log_prob_of_noise(noise) - log_slope.sum(1)

    def sample(self) -> Tensor:
        return self.inner.sample().tanh()

    def mode(self) -> Tensor:
        return self.inner.mean.tanh()

    def mean_std(self) -> Tensor:
        return self.inner.mean_std()


def squashed_gaussian(outputs: Tensor) -> SquashedGaussian:
    """From the means followed by the log standard deviations, [batch, 2 * width]."""
    mean, log_std = outputs.chunk(2, 1)
    return SquashedGaussian(Gaussian(mean, log_std.clamp(*_LOG_STD_RANGE)))


class SoftPolicy(NamedTuple):
    """The two parts are independent, and either may be None.

    An entropy is [batch, parts]. That of the numbers is estimated from their sample, and that of
    the choices is exact.
    """

    numbers: Any  # a `SquashedGaussian`, or a user's distribution on -1..1
    choices: Categorical | Candidates | None
    is_uniform: Tensor  # 1 during the replay warm-up, when `sample` ignores the network

    def mode(self) -> Tensor:
        return torch.cat([x.mode() for x in (self.numbers, self.choices) if x is not None], 1)

    def sample(self, noise: Tensor | None = None) -> Tensor:
        """An action for an env, which is uniformly random during the warm-up.

        `noise` [batch, width] is on 0..1, and the same noise gives the same choices in similar
        states. The numbers follow it only during the warm-up: later, it slows their learning.
        """
        parts, is_uniform = [], self.is_uniform > 0.5
        if self.numbers is not None:
            own = self.numbers.sample()
            uniform = torch.rand_like(own) if noise is None else noise[:, : own.shape[1]]
            parts.append(torch.where(is_uniform, 2 * uniform - 1, own))
        if self.choices is not None:
            logits = self._places.logits
            uniform = torch.rand_like(logits[..., 0]) if noise is None else noise
            choices = Categorical(torch.where(is_uniform & (logits > ILLEGAL), 0, logits))
            parts.append(self._ids(choices.sample(uniform[:, -logits.shape[1] :])[None])[0])
        return torch.cat(parts, 1)

    def sample_with_entropy(self) -> tuple[Tensor, Tensor]:
        """An action [batch, width], and the entropy."""
        actions, entropy = self._completed(None if self.choices is None else self._draws(1))
        return actions[0], entropy

    def weighted_actions(self) -> tuple[Tensor, Tensor | float, Tensor]:
        """Actions [count, batch, width], their weights [count, batch], and the entropy.

        The weighted sum of a function of these actions is an unbiased estimate of its expectation,
        and so is its gradient. The numbers are reparameterised. A few options are all listed, with
        their probabilities. Otherwise some are drawn, and the gradient is the score function's,
        with the other draws as each one's baseline (Kool et al., 2019).
        """
        if self.choices is None:
            actions, entropy = self._completed(None)
            return actions, 1.0, entropy
        batch, choices, options = (logits := self._places.logits).shape
        is_short = isinstance(self.choices, Categorical) and options <= _MOST_OPTIONS_TO_LIST
        if is_short and choices == 1:
            places = torch.arange(options, device=logits.device).view(-1, 1, 1).expand(-1, batch, 1)
            weights = logits[:, 0].softmax(1).T
        else:
            places = self._draws(_DRAWS)
            log_probs = logits.log_softmax(-1).gather(2, places.permute(1, 2, 0)).sum(1).T
            score = log_probs - log_probs.detach()
            weights = 1 / _DRAWS + (score - score.mean(0)) / (_DRAWS - 1)
        actions, entropy = self._completed(places)
        return actions, weights, entropy

    def legal_options(self) -> Tensor:
        """How many each choice has, [batch, choices]."""
        return (self._places.logits > ILLEGAL).sum(-1)

    def mean_std(self) -> Tensor | None:
        return action_std(self.numbers)

    @property
    def _places(self) -> Any:
        return self.choices.places if isinstance(self.choices, Candidates) else self.choices

    def _draws(self, count: int) -> Tensor:
        """Places among the options, [count, batch, choices]."""
        repeated = Categorical(self._places.logits.detach().repeat(count, 1, 1))
        # Where nothing is legal, as at an episode's end, a draw could be of the padding.
        return repeated.sample().long().unflatten(0, (count, -1)) * (self.legal_options() > 0)

    def _ids(self, places: Tensor) -> Tensor:
        if isinstance(self.choices, Candidates):
            places = self.choices.ids.gather(1, places[..., 0].T.long()).T[..., None]
        return places.float()

    def _completed(self, places: Tensor | None) -> tuple[Tensor, Tensor]:
        """Whole actions with these choices and one sample of the numbers, and the entropy."""
        parts, entropies = [], []
        if self.numbers is not None:
            numbers, log_prob = self.numbers.sample_with_log_prob()
            parts.append(numbers.expand(1 if places is None else len(places), -1, -1))
            entropies.append(-log_prob)
        if places is not None:
            parts.append(self._ids(places))
            entropies.append(self._places.entropy())
        return torch.cat(parts, 2), torch.stack(entropies, 1)
