"""SAC's networks: a squashed Gaussian actor, twin critics and a temperature."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn
from torch.nn import functional

from lit_rl.envs.spaces.actions import ActionCodec, BoxAction
from lit_rl.envs.spaces.observations import ObservationCodec
from lit_rl.networks.distributions import Gaussian
from lit_rl.networks.observation_encoder import ObservationEncoder
from lit_rl.networks.readers import Tensors
from lit_rl.networks.settings import ACTIVATIONS, SoftSettings
from lit_rl.utils.errors import InputError

_LOG_STD_RANGE = (-20.0, 2.0)


class SquashedGaussian(NamedTuple):
    """tanh of a Gaussian. Actions and their densities are on -1..1, whatever the env's bounds."""

    inner: Gaussian
    is_uniform: Tensor  # 1 during the replay warm-up, when `sample` is uniformly random

    def sample_with_log_prob(self) -> tuple[Tensor, Tensor]:
        """A reparameterised sample, and its log-density [batch]."""
        noise = torch.randn_like(self.inner.mean)
        drawn = self.inner.mean + noise * self.inner.log_std.exp()
        # log(1 - tanh(x)^2), in a form that stays finite where tanh rounds to 1.
        log_slope = 2 * (math.log(2) - drawn - functional.softplus(-2 * drawn))
        return drawn.tanh(), self.inner.log_prob_of_noise(noise) - log_slope.sum(1)

    def sample(self) -> Tensor:
        uniform = 2 * torch.rand_like(self.inner.mean) - 1
        return torch.where(self.is_uniform > 0.5, uniform, self.inner.sample().tanh())

    def mode(self) -> Tensor:
        return self.inner.mean.tanh()

    def mean_std(self) -> Tensor:
        return self.inner.mean_std()


def squashed_gaussian(outputs: Tensor, is_uniform: Tensor) -> SquashedGaussian:
    """From the means followed by the log standard deviations, [batch, 2 * width]."""
    mean, log_std = outputs.chunk(2, 1)
    return SquashedGaussian(Gaussian(mean, log_std.clamp(*_LOG_STD_RANGE)), is_uniform)


def check_bounded(actions: ActionCodec, algorithm: str) -> None:
    if not all(isinstance(x, BoxAction) and x.is_bounded for x in actions.parts.values()):
        bound = "Bound them with a wrapper or in single_action_space, or try ppo_default."
        other = "dqn_default or " * isinstance(actions.space, Discrete) + "ppo_default"
        remedy = f"Try {other}." if actions.choices else bound
        raise InputError(
            f"{algorithm} takes Box actions with finite bounds, not {actions.space}. {remedy}"
        )


class TwinCritics(nn.Module):
    """Two Q-networks over one encoder, with their layers stacked so that they run as one batch."""

    def __init__(
        self, encoder: ObservationEncoder, sizes: Sequence[int], settings: SoftSettings
    ) -> None:
        super().__init__()
        self.encoder, self.layer_norm = encoder, settings.layer_norm
        self.activation = ACTIVATIONS[settings.activation]()
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for inputs, outputs in pairwise([*sizes, 1]):
            bound = inputs**-0.5  # nn.Linear's default initialisation
            self.weights.append(torch.empty(2, inputs, outputs).uniform_(-bound, bound))
            self.biases.append(torch.empty(2, 1, outputs).uniform_(-bound, bound))

    def forward(self, features: Tensor, action: Tensor, frozen: bool = False) -> Tensor:
        """Values [2, batch], from encoded features. If frozen, only `action` gets a gradient."""
        x = torch.cat([features.detach() if frozen else features, action], 1).expand(2, -1, -1)
        *hidden, (weight, bias) = (
            (weight.detach(), bias.detach()) if frozen else (weight, bias)
            for weight, bias in zip(self.weights, self.biases, strict=True)
        )
        for hidden_weight, hidden_bias in hidden:
            x = torch.baddbmm(hidden_bias, x, hidden_weight)
            x = self.activation(functional.layer_norm(x, x.shape[-1:]) if self.layer_norm else x)
        # Not a matmul, so that it stays in float32 under autocast.
        return (x.float() * weight.view(2, 1, -1)).sum(-1) + bias[..., 0]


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
        check_bounded(actions, "SAC")
        self.encoder = ObservationEncoder(observations.for_actor, settings.encoders, normalized)
        sizes, self.actor = [self.encoder.width, *hidden_sizes], nn.Sequential()
        for inputs, outputs in pairwise(sizes):
            self.actor.extend([nn.Linear(inputs, outputs), ACTIVATIONS[settings.activation]()])
        self.action_head = nn.Linear(sizes[-1], 2 * actions.width)
        encoder = ObservationEncoder(observations, settings.encoders, normalized)
        self.critics = TwinCritics(
            encoder, [encoder.width + actions.width, *hidden_sizes], settings
        )
        self.log_temperature = nn.Parameter(torch.tensor(math.log(settings.temperature_init)))
        self.register_buffer("reward_unit", torch.ones(()))
        # A float, because weight averaging can't subtract booleans.
        self.register_buffer("is_uniform", torch.zeros(()), persistent=False)

    def distribution(self, observation: Tensors) -> SquashedGaussian:
        features = self.actor(self.encoder(observation)).float()
        # In half precision, the mean's rounding error could exceed the standard deviation.
        with torch.autocast(features.device.type, enabled=False):
            return squashed_gaussian(self.action_head(features), self.is_uniform)

    def critic_weights(self) -> list[nn.Parameter]:
        return list(self.critics.parameters())
