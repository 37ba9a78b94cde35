"""A collected batch in the shape that an on-policy update works on."""

import math
from collections.abc import Callable

import torch
from tensordict import TensorDictBase
from torch import Tensor

from lit_rl import ranks
from lit_rl.networks.memory import CONTINUES
from lit_rl.networks.readers import Tensors
from lit_rl.policy.policy import Policy
from lit_rl.spaces.observations import is_observation_key

CHUNK = 2048  # samples in one forward pass, which bounds the memory for activations


def raw_observations(batch: TensorDictBase) -> Tensors:
    return {key: item.flatten(0, 1) for key, item in batch.items() if is_observation_key(key)}


class Rollout:
    """An [envs, steps] batch on the policy's device, with observations and actions flattened.

    For a policy with memory, samples stay together in sequences of `span` steps.
    """

    def __init__(self, batch: TensorDictBase, policy: Policy, reward: Tensor, span: int) -> None:
        self.network, self._span = policy.network, span
        device, following = policy.device, batch["next"]
        self.observation = policy.prepare(raw_observations(batch))
        if policy.memory_width:  # what rolls round to a row's first step is never read
            self.observation[CONTINUES] = ~following["episode_ended"].roll(1, 1).flatten().to(
                device
            )
        self.action = batch["action"].flatten(0, 1).to(device)
        self.reward = reward.float().to(device)
        self.terminated = following["terminated"][..., 0].to(device)
        self.done = following["done"][..., 0].to(device)
        # Elsewhere, the observation that follows a step is the next step's own.
        breaks = following["done"][..., 0].clone()
        breaks[:, -1] = True
        finals = {key: item[breaks.flatten()] for key, item in raw_observations(following).items()}
        self._breaks, self._after_breaks = breaks.to(device), policy.prepare(finals)
        self._longest = max(ranks.gather(len(self)))  # all ranks must take as many steps

    def __len__(self) -> int:
        return len(self.action)

    def log_probs(self) -> Tensor:
        """The present policy's log-probability [samples] of each action."""
        return self._in_chunks(
            lambda rows: self.network.distribution(_take(self.observation, rows)).log_prob(
                self.action[rows]
            ),
            len(self),
        )

    def values(self) -> tuple[Tensor, Tensor]:
        """The critic's output [envs, steps] before and after each step."""
        value = self._critic(self.observation).view_as(self.reward)
        next_value = value.roll(-1, dims=1)
        next_value[self._breaks] = self._critic(self._after_breaks)
        return value, next_value

    def minibatches(self, size: int) -> Tensor:
        """Shuffled indices [minibatches, size] that cover every sample.

        The last row is filled up with repeats, so no step rests on a handful of samples and the
        compiled update sees one shape.
        """
        size, span = min(size, self._longest), self._span
        places = torch.arange(math.ceil(self._longest / size) * size) % len(self)
        order = torch.randperm(len(self) // span)[:, None] * span + torch.arange(span)
        return order.flatten()[places].view(-1, size).to(self.action.device)

    def _critic(self, observation: Tensors) -> Tensor:
        count = len(next(iter(observation.values())))
        return self._in_chunks(lambda rows: self.network.value(_take(observation, rows)), count)

    @torch.no_grad()
    def _in_chunks(self, function: Callable[[slice], Tensor], count: int) -> Tensor:
        size = math.ceil(CHUNK / self._span) * self._span
        return torch.cat([function(slice(start, start + size)) for start in range(0, count, size)])


def _take(tensors: Tensors, rows: slice) -> Tensors:
    return {key: tensor[rows] for key, tensor in tensors.items()}
