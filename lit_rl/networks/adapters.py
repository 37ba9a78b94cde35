"""Adapters that give a user's network the interface of each algorithm's built-in one."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from lit_rl.envs.spaces.actions import ActionCodec
from lit_rl.networks import layers
from lit_rl.networks.custom import CustomNetwork, without_value
from lit_rl.networks.foreign import call
from lit_rl.networks.layers import linear
from lit_rl.networks.network import NetworkSpec
from lit_rl.networks.outputs import Exploring
from lit_rl.networks.q_network import QValues, action_values, check_one_choice, quantile_values
from lit_rl.networks.readers import Tensors
from lit_rl.networks.soft_actor_critic import TwinCritics, check_bounded
from lit_rl.utils.errors import InputError
from lit_rl.utils.trees import tree_leaves


class CustomActorCritic(CustomNetwork):
    def value(self, observation: Tensors) -> Tensor:
        return self._value(self._remembered(observation))

    def forward(self, observation: Tensors) -> tuple[Any, Tensor]:
        observation = self._remembered(observation)
        if not self._shared:
            return self._distribution(observation), self._value(observation)
        output, value = self.actor_output(observation)
        return self.output_head(output, observation), _one_per_sample(value, observation)

    def _distribution(self, observation: Tensors) -> Any:
        return self.output_head(without_value(self.actor_output(observation)), observation)

    def _value(self, observation: Tensors) -> Tensor:
        if self._shared:
            return _one_per_sample(self.actor_output(observation)[1], observation)
        built_in = "critic" in self.built_in_roles
        critic = self.built_in_critic if built_in else self.module.critic
        return _one_per_sample(call(critic, observation), observation)

    def _complete(self, spec: NetworkSpec, settings: Any, example: Tensors) -> None:
        for key in ("memory", "shared"):
            if getattr(settings, key):
                raise InputError(f"model.network.{key} applies only to the built-in network")
        self._add_built_in_actor(spec)
        self._shared = type(output := self.actor_output(self._remembered(example))) is tuple
        self.output_head.adapt_to(without_value(output))
        if not self._shared and not hasattr(self.module, "critic"):
            if self.memory_width:
                raise InputError("with `next_memory` it needs a `critic` that reads the memory")
            self.built_in_roles.append("critic")
            encoder = spec.encoder(for_critic=True)
            hidden, width = settings.critic_layers(encoder.width, spec.hidden_sizes)
            self.built_in_critic = nn.Sequential(encoder, hidden, linear(width, 1))
            spec.keys_read.add("activation")
        elif keys := settings.critic_keys:
            named = " and ".join(f"model.network.{key}" for key in keys)
            verb = "applies" if len(keys) == 1 else "apply"
            raise InputError(f"{named} {verb} only to the built-in critic")

    def _values(self, observation: Tensors, action: Tensor) -> Tensor:
        return self.value(observation)


class CustomQNetwork(CustomNetwork):
    takes_critic = False

    def forward(self, observation: Tensors) -> QValues:
        return self.distribution(observation)

    def _distribution(self, observation: Tensors) -> QValues:
        values = self.actor_output(observation)
        if type(values) is tuple:
            raise InputError("it gives a pair, as for PPO, but DQN needs one tensor of Q-values")
        if not torch.is_tensor(values):
            raise InputError(f"Q-values must be a tensor, not a {type(values).__name__}")
        if self._quantiles:
            quantiles = self.output_head.quantiles(values, observation, self._quantiles)
            return quantile_values(quantiles * self.reward_unit, observation, self.epsilon)
        q = action_values(self.output_head(values, observation), self.epsilon)
        return q.times(self.reward_unit)

    def _check_actions(self, actions: ActionCodec) -> None:
        check_one_choice(actions)

    def _complete(self, spec: NetworkSpec, settings: Any, example: Tensors) -> None:
        self.register_buffer("epsilon", torch.ones(()))
        self.register_buffer("reward_unit", torch.ones(()))


class CustomSoftActorCritic(CustomNetwork):
    outputs_per_number = 2
    takes_memory = False

    def _distribution(self, observation: Tensors) -> Any:
        return self.output_head.squashed(self.actor_output(observation), self.is_uniform)

    def _check_actions(self, actions: ActionCodec) -> None:
        check_bounded(actions, "SAC")

    def _complete(self, spec: NetworkSpec, settings: Any, example: Tensors) -> None:
        self._add_built_in_actor(spec)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(settings.temperature_init)))
        self.register_buffer("is_uniform", torch.zeros(()), persistent=False)
        self.register_buffer("reward_unit", torch.ones(()))
        if not hasattr(self.module, "critic"):
            self.built_in_roles.append("critic")
            encoder = spec.encoder(for_critic=True)
            sizes = [encoder.width + spec.action_size, *spec.hidden_sizes]
            self.critics = TwinCritics(encoder, sizes, settings)
            spec.keys_read.add("activation")
        elif settings.layer_norm:
            raise InputError("model.network.layer_norm applies only to the built-in critics")
        else:  # not a submodule, or the checkpoint would list its weights twice
            vars(self)["critics"] = _CustomCritics(self.module)
        self.distribution(example).sample_with_log_prob()

    def _values(self, observation: Tensors, action: Tensor) -> Tensor:
        return self.critics(self.critics.encoder(observation), action)


class CustomActor(CustomNetwork):
    """For an off-policy algorithm of the user's, which calls the network's other parts itself."""

    takes_critic = False

    def _distribution(self, observation: Tensors) -> Any:
        output, head = self.actor_output(observation), self.output_head
        if not head.actions.choices:
            return Exploring(head.bounded(output), self.epsilon, self.noise)
        if torch.is_tensor(output):
            return action_values(head(output, observation), self.epsilon)
        return head(output, observation)

    def _check_actions(self, actions: ActionCodec) -> None:
        if len(actions.choices) != 1 or actions.continuous:
            check_bounded(actions, "Unless the action space is Discrete, an off-policy algorithm")

    def _complete(self, spec: NetworkSpec, settings: Any, example: Tensors) -> None:
        self.register_buffer("epsilon", torch.zeros(()))
        self.register_buffer("noise", torch.zeros(()))
        self.register_buffer("reward_unit", torch.ones(()))

    def _trace_roles(self, example: Tensors, action: Tensor) -> None:
        super()._trace_roles(example, action)
        self._unused_weights = []


class _CustomCritics(nn.Module):
    """The user's critics, with the interface of `TwinCritics`."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        critic: Any = network.critic
        # A method may use any of the network's layers, so a target must copy them all.
        self.is_method = not isinstance(critic, nn.Module)
        self.module: Any = network if self.is_method else critic
        self.encoder: Callable[[Tensors], Tensors] = dict

    def forward(self, observation: Tensors, action: Tensor, frozen: bool = False) -> Tensor:
        """Values [critics, batch]. If frozen, only `action` gets a gradient."""
        critic = self.module.critic if self.is_method else self.module
        with layers.frozen(self.module) if frozen else nullcontext():
            parts = critic if isinstance(critic, nn.ModuleList) else [critic]
            outputs = tree_leaves([call(part, observation, action) for part in parts])
        columns = [x for output in outputs for x in _columns(output, action.shape[0])]
        return torch.stack([_one_per_sample(x, observation) for x in columns])


def _columns(output: Tensor, batch_size: int) -> Sequence[Tensor]:
    """An ensemble's values may come side by side, as [batch, critics]."""
    return output.unbind(1) if output.ndim == 2 and output.shape[0] == batch_size else [output]


def _one_per_sample(value: Any, observation: Tensors) -> Tensor:
    count = next(iter(observation.values())).shape[0]
    if not torch.is_tensor(value) or value.shape not in ((count,), (count, 1)):
        found = list(value.shape) if torch.is_tensor(value) else f"a {type(value).__name__}"
        raise InputError(f"a critic must give [batch, 1], but gave {found} for a batch of {count}")
    return value.reshape(count).float()
