"""Adapters that give a user's network the interface of each algorithm's built-in one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lit_rl.envs.spaces.actions import ActionCodec
from lit_rl.networks.custom import CustomNetwork, without_value
from lit_rl.networks.foreign import call
from lit_rl.networks.layers import linear
from lit_rl.networks.memory import NEXT_MEMORY, reading_memory
from lit_rl.networks.network import NetworkSpec
from lit_rl.networks.outputs import Exploring
from lit_rl.networks.q_network import QValues, action_values, as_one_choice, quantile_values
from lit_rl.networks.readers import Tensors
from lit_rl.networks.soft_actor_critic import TwinCritics, add_soft_state
from lit_rl.networks.soft_policy import SoftPolicy
from lit_rl.utils.errors import InputError
from lit_rl.utils.trees import tree_leaves


class CustomActorCritic(CustomNetwork):
    @property
    def value_head(self) -> nn.Module | None:
        """The critic's last layer, if that is ours."""
        return self.built_in_critic[-1] if "critic" in self.built_in_roles else None

    def value(self, observation: Tensors) -> Tensor:
        return self._value(self.with_memory(observation))

    def forward(self, observation: Tensors) -> tuple[Any, Tensor]:
        observation = self.with_memory(observation)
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
        if settings.shared:
            raise InputError("model.network.shared applies only to the built-in network")
        self._add_built_in_actor(spec)
        self._shared = type(output := self.actor_output(self.with_memory(example))) is tuple
        self.output_head.adapt_to(without_value(output))
        if not self._shared and not hasattr(self.module, "critic"):
            if self.memory_width:
                raise InputError("with `next_memory` it needs a `critic` that reads the memory")
            self.built_in_roles.append("critic")
            encoder = spec.encoder(for_critic=True)
            hidden, width = settings.critic_layers(encoder.width, spec.hidden_sizes)
            self.built_in_critic = nn.Sequential(encoder, hidden, linear(width, 1))
            spec.keys_read |= {"activation", "layer_norm"}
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
        if self._branches is None:
            return self._q_values(values, observation)
        return self._branches(self._q_values(values, {}), observation)

    def _q_values(self, values: Tensor, observation: Tensors) -> QValues:
        if self._quantiles:
            quantiles = self.output_head.quantiles(values, observation, self._quantiles)
            return quantile_values(quantiles * self.reward_unit, observation, self.epsilon)
        q = action_values(self.output_head(values, observation), self.epsilon)
        return q.times(self.reward_unit)

    def _scored_actions(self, actions: ActionCodec) -> ActionCodec:
        self._branches, scored = as_one_choice(actions)
        return scored

    def _complete(self, spec: NetworkSpec, settings: Any, example: Tensors) -> None:
        self.register_buffer("epsilon", torch.ones(()))
        self.register_buffer("reward_unit", torch.ones(()))


class CustomSoftActorCritic(CustomNetwork):
    outputs_per_number, actor_trains_memory = 2, False

    def _distribution(self, observation: Tensors) -> SoftPolicy:
        return self.output_head.soft(self.actor_output(observation), observation, self.is_uniform)

    def _scored_actions(self, actions: ActionCodec) -> ActionCodec:
        actions.check_bounded("SAC")
        return actions

    def _complete(self, spec: NetworkSpec, settings: Any, example: Tensors) -> None:
        self._add_built_in_actor(spec)
        add_soft_state(self, self._actions, settings)
        if hasattr(self.module, "critic"):
            # Not a submodule, or the checkpoint would list its weights twice.
            vars(self)["critics"] = _CustomCritics(self.module)
        else:
            self.built_in_roles.append("critic")
            encoder = reading_memory(spec.encoder(for_critic=True), self.memory_width)
            self.critics = TwinCritics(encoder, self._actions, spec.hidden_sizes, settings)
            spec.keys_read |= {"activation", "layer_norm", "unit_weights"}
        action, _ = self.distribution(example).sample_with_entropy()
        if self.memory_width:
            try:
                self.critics(self.critics.encoder(example), action)
            except KeyError:  # any other missing key is raised again when the roles are traced
                return
            raise InputError(f'its critic must read "{NEXT_MEMORY}", since that is what trains it')

    def _values(self, observation: Tensors, action: Tensor) -> Tensor:
        return self.critics(self.critics.encoder(self.with_memory(observation)), action)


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

    def _scored_actions(self, actions: ActionCodec) -> ActionCodec:
        if len(actions.choices) != 1 or actions.continuous:
            actions.check_only_bounded("Unless its action is one Discrete, an off-policy algorithm")
        return actions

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

    def forward(self, observation: Tensors, action: Tensor) -> Tensor:
        """Values [critics, batch]."""
        critic = self.module.critic if self.is_method else self.module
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
