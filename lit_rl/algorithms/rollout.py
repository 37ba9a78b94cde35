"""A collected batch in the shape that an on-policy update works on."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from lit_rl.algorithms.returns import generalized_advantages
from lit_rl.envs.info import STEP_NUMBERS
from lit_rl.envs.spaces.batches import IS_REAL
from lit_rl.envs.spaces.observations import is_observation_key
from lit_rl.envs.spaces.parts import GraphPart
from lit_rl.networks.distributions import action_std
from lit_rl.networks.memory import CONTINUES
from lit_rl.networks.readers import Tensors
from lit_rl.policy.policy import Policy
from lit_rl.utils.limits import CHUNK
from lit_rl.utils.processes import ranks
from lit_rl.utils.transfers import upload

Critic = Callable[[Tensors], Tensor]

_MIN_CHUNK = 256
_GPU_CHUNK = 2**16  # for vector observations; each chunk costs a round of kernel launches
_VALUES_PER_CPU_CHUNK = 2**18  # observation values; more would overflow the CPU's cache
_GRAPH_CHUNK_DIVISOR = 4  # each edge carries a whole vector of activations


def observations_of(steps: Any) -> Tensors:
    return {key: item for key, item in steps.items() if is_observation_key(key)}


def raw_observations(batch: TensorDictBase) -> Tensors:
    return {key: item.flatten(0, 1) for key, item in observations_of(batch).items()}


def episode_ends(batch: TensorDictBase) -> Tensor:
    """[envs, steps, 1]. A lost life may count as `done`, but a memory goes on through it."""
    return batch["next"].get("episode_ended", batch["next", "done"])


def real_steps(batch: TensorDictBase) -> Tensor | None:
    """Flat indices of the steps that are not autoreset steps or padding; None if all count."""
    is_real = batch.get(IS_REAL, None)
    return None if is_real is None else is_real.flatten().nonzero()[:, 0]


def select_valid(rows: Tensor | None, samples: Tensor) -> Tensor:
    return samples if rows is None else samples.index_select(0, rows.to(samples.device))


class Rollout:
    """An [envs, steps] batch on the policy's device, with observations and actions flattened.

    For a policy with memory, samples stay together in sequences of `network.sequence_length`.

    Args:
        reward: [envs, steps], to learn from in place of the batch's own.
    """

    def __init__(self, batch: TensorDictBase, policy: Policy, reward: Tensor | None = None) -> None:
        policy = policy.current
        device, following = policy.device, batch["next"]
        reward = following["reward"][..., 0] if reward is None else reward
        self.batch, self.network, self._prepare = batch, policy.network, policy.prepare
        self.action_std: Tensor | None = None  # known after `log_probs_and_values`
        self.has_outlier = False  # whether an outlying reward upsets the scales in this batch
        self._has_only_vectors = all(
            x.image is None and not x.present for x in policy.observations.leaves
        )
        self._has_graphs = any(isinstance(x, GraphPart) for x in policy.observations.parts)
        self._span = policy.sequence_length
        self.observation = policy.prepare(raw_observations(batch))
        if policy.memory_width:
            # `roll` makes each env's first flag wrong, but a sequence's first flag is never read.
            self.observation[CONTINUES] = upload(~episode_ends(batch).roll(1, 1).flatten(), device)
        self.action = policy.from_env(upload(batch["action"].flatten(0, 1), device))
        self.reward = self.given_reward = upload(reward, device, torch.float32)
        self.terminated = upload(following["terminated"][..., 0], device)
        self.done = upload(following["done"][..., 0], device)
        # Except at episode ends and the last step, the next observation is the next step's.
        is_break = following["done"][..., 0].clone()
        is_break[:, -1].fill_(True)
        breaks = is_break.flatten().nonzero()[:, 0]
        finals = {
            key: select_valid(breaks, item) for key, item in raw_observations(following).items()
        }
        self._breaks, self._after_breaks = upload(breaks, device), policy.prepare(finals)
        self.real = None if (real := real_steps(batch)) is None else upload(real, device)
        self._count = len(self) if real is None else len(real)
        # All ranks must take the same number of gradient steps.
        self._longest = int(max(ranks.gather_numbers(self._count)[0]))

    def __len__(self) -> int:
        return len(self.action)

    @cached_property
    def next_observation(self) -> Tensors:
        """What each action led to. At an episode's end, that is its final observation."""
        return self._prepare(raw_observations(self.batch["next"]))

    @cached_property
    def info(self) -> Tensors:
        """By each of the algorithm's `info_keys`, that number [envs, steps]; 0 where it lacks."""
        numbers = self.batch["next"].get(STEP_NUMBERS, {})
        return {key: upload(x, self.done.device).nan_to_num() for key, x in numbers.items()}

    def log_probs_and_values(self) -> tuple[Tensor, Tensor]:
        """The current policy's log-probabilities [samples] and `values`, in one forward pass."""

        def both(rows: slice) -> Tensor:
            distribution, value = self.network(_take(self.observation, rows))
            if rows.start == 0:
                self.action_std = action_std(distribution)
            return torch.stack([distribution.log_prob(self.action[rows]), value], dim=1)

        log_prob, value = self._in_chunks(both, len(self)).T.contiguous()
        return log_prob, value.view_as(self.reward)

    def values(self, critic: Critic | None = None) -> Tensor:
        """The critic's output [envs, steps] before each step."""
        return self._evaluate(critic, self.observation).view_as(self.reward)

    def next_values(self, values: Tensor, critic: Critic | None = None) -> Tensor:
        """The critic's output after each step, reusing `values` where it can."""
        following = values.roll(-1, dims=1).flatten()
        following[self._breaks] = self._evaluate(critic, self._after_breaks)
        return following.view_as(values)

    def advantages(self, gamma: float, gae_lambda: float) -> tuple[Tensor, Tensor]:
        """Each sample's advantage by GAE, and its target for the critic; both [samples]."""
        value = self.values()
        outcomes = self.next_values(value), self.terminated, self.done
        advantage = generalized_advantages(self.reward, value, *outcomes, gamma, gae_lambda)
        return advantage.flatten(), (value + advantage).flatten()

    def minibatches(self, size: int) -> Tensor:
        """Shuffled indices [minibatches, size] that cover every real sample.

        The last minibatch is padded with repeats, so that no update rests on a handful of
        samples and the compiled update sees one shape.
        """
        size = min(size, self._longest if self.real is None else len(self))
        span, device = self._span, self.action.device
        order = torch.randperm(self._count // span, device=device)
        if span > 1:
            order = (order[:, None] * span + torch.arange(span, device=device)).flatten()
        if (length := math.ceil(self._longest / size) * size) > self._count:
            order = order[torch.arange(length, device=device) % self._count]
        return (order if self.real is None else self.real[order]).view(-1, size)

    def _evaluate(self, critic: Critic | None, observation: Tensors) -> Tensor:
        count, value = len(next(iter(observation.values()))), critic or self.network.value
        return self._in_chunks(lambda rows: value(_take(observation, rows)), count)

    @torch.no_grad()
    def _in_chunks(self, function: Callable[[slice], Tensor], count: int) -> Tensor:
        size = _GPU_CHUNK if self._has_only_vectors else CHUNK
        if self.action.is_cpu:
            numbers = sum(item[0].numel() for item in self.observation.values())
            size = max(_MIN_CHUNK, _VALUES_PER_CPU_CHUNK // numbers)
            size = min(CHUNK, size // _GRAPH_CHUNK_DIVISOR if self._has_graphs else size)
        size = math.ceil(size / self._span) * self._span
        return torch.cat([function(slice(start, start + size)) for start in range(0, count, size)])


def _take(tensors: Tensors, rows: slice) -> Tensors:
    return {key: tensor[rows] for key, tensor in tensors.items()}
