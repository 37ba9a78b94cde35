"""Adapters for torch's distributions and TorchRL's modules."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td

from lit_rl.networks.readers import Tensors
from lit_rl.utils.errors import InputError

# In order of preference: a QValueActor writes "action" as well as "action_value".
_OUT_KEYS = ("action_value", "logits", "action", "state_action_value", "state_value")


def tensordict_bases() -> tuple[Any, ...]:
    """The base of TensorDictModules, if any can exist. Importing it would take a second."""
    module = sys.modules.get("tensordict.nn")
    return (module.TensorDictModuleBase,) if module else ()


def call(part: Any, observation: Tensors, action: Tensor | None = None) -> Any:
    """The output of an actor or a critic, which may be a TensorDictModule."""
    if not isinstance(part, tensordict_bases()):
        return part(observation) if action is None else part(observation, action)
    from tensordict import TensorDict
    from tensordict.nn import ProbabilisticTensorDictSequential

    inputs = TensorDict(observation if action is None else observation | {"action": action})
    if isinstance(part, ProbabilisticTensorDictSequential):
        return part.get_dist(inputs)
    outputs = part(inputs)
    if "loc" in part.out_keys and "scale" in part.out_keys:
        return td.Normal(outputs["loc"], outputs["scale"])
    return outputs[next((key for key in _OUT_KEYS if key in part.out_keys), part.out_keys[-1])]


class TorchDistribution:
    """A `torch.distributions.Distribution` over flat action vectors [batch, width].

    A bounded continuous one, such as a Beta, is mapped from its own bounds onto -1..1.
    """

    def __init__(self, inner: td.Distribution, discrete: bool) -> None:
        self._inner, self._discrete = inner, discrete
        self._shape = (-1, *(inner.batch_shape + inner.event_shape)[1:])
        bounds = None if discrete else _bounds(inner)
        self.is_bounded = bounds is not None
        low, high = bounds or (-1.0, 1.0)
        self._centre, self._radius = (high + low) / 2, (high - low) / 2

    @property
    def is_rescaled(self) -> bool:
        return bool(torch.as_tensor((self._centre != 0) | (self._radius != 1)).any())

    def sample(self) -> Tensor:
        return self._flat(self._inner.sample())

    def mode(self) -> Tensor:
        return self._flat(self._inner.mode if self._discrete else _centre_of(self._inner))

    def log_prob(self, action: Tensor) -> Tensor:
        value = action.reshape(self._shape)
        if self.is_bounded:  # rounding can put an action on a bound, where the density is infinite
            value = self._centre + self._radius * value.clamp(-1 + 1e-6, 1 - 1e-6)
        return _per_sample(self._inner.log_prob(value)) + self._log_scale(value)

    def entropy(self) -> Tensor:
        try:
            entropy = _per_sample(self._inner.entropy())
        except NotImplementedError:  # there is no closed form, so estimate it from one sample
            return self._estimated_entropy()
        return entropy - self._log_scale(entropy.new_empty(1, *self._shape[1:]))

    def sample_with_log_prob(self) -> tuple[Tensor, Tensor]:
        if not self._inner.has_rsample:
            raise InputError(f"{type(self._inner).__name__} has no rsample to pass gradients on")
        value = self._inner.rsample()
        return self._flat(value), _per_sample(self._inner.log_prob(value)) + self._log_scale(value)

    def mean_std(self) -> Tensor | None:
        """The mean standard deviation before any transform, or None if it is not available."""
        base: Any = self._inner
        while isinstance(base, td.TransformedDistribution | td.Independent):
            base = base.base_dist
        try:
            std = None if self._discrete else base.stddev.detach().float()
        except NotImplementedError:
            return None
        if std is not None and base is unwrapped(self._inner):
            std = std / self._radius
        return None if std is None else std.mean()

    def _estimated_entropy(self) -> Tensor:
        if self._inner.has_rsample:
            return -self.sample_with_log_prob()[1]
        log_prob = self.log_prob(self.sample())
        fixed = log_prob.detach()
        return -fixed * (1 + log_prob - fixed)  # its gradient is the score-function estimate

    def _flat(self, value: Tensor) -> Tensor:
        scaled = (value.float() - self._centre) / self._radius
        return scaled.reshape(value.shape[0], -1)

    def _log_scale(self, like: Tensor) -> Tensor:
        """The change in log-density from the mapping onto -1..1."""
        return _per_sample((torch.ones_like(like, dtype=torch.float32) * self._radius).log())


def unwrapped(distribution: td.Distribution) -> td.Distribution:
    while isinstance(distribution, td.Independent):
        distribution = distribution.base_dist
    return distribution


def _per_sample(values: Tensor) -> Tensor:
    return values.float().reshape(values.shape[0], -1).sum(1)


def _bounds(distribution: Any) -> tuple[Any, Any] | None:
    if hasattr(distribution, "low") and hasattr(distribution, "high"):  # TorchRL's do
        return distribution.low, distribution.high
    if type(distribution).support is td.Distribution.support:  # it declares none
        return None
    support = distribution.support
    support = getattr(support, "base_constraint", support)
    if hasattr(support, "lower_bound") and hasattr(support, "upper_bound"):
        return support.lower_bound, support.upper_bound
    return None


def _centre_of(distribution: Any) -> Tensor:
    """The greedy action: the mean, or the base's mean passed through transforms such as tanh."""
    if isinstance(distribution, td.TransformedDistribution):
        return td.ComposeTransform(distribution.transforms)(_centre_of(distribution.base_dist))
    if isinstance(distribution, td.Independent):
        return _centre_of(distribution.base_dist)
    return (
        distribution.loc if isinstance(distribution, td.Cauchy | td.StudentT) else distribution.mean
    )
