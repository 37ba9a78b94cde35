"""Behaviour cloning: the most likely policy for a dataset's actions (Pomerleau, 1989)."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from lit_rl.algorithms.base import Algorithm
from lit_rl.algorithms.following import follow
from lit_rl.algorithms.refusals import check_sequences
from lit_rl.algorithms.rollout import Rollout, observations_of
from lit_rl.algorithms.settings import NormalizeObservations
from lit_rl.envs.spaces.observations import MEMORY
from lit_rl.networks.readers import Tensors
from lit_rl.networks.settings import ActorCriticSettings
from lit_rl.optim.compilation.compiler import Compile
from lit_rl.optim.settings import Optimizer
from lit_rl.policy.policy import Policy
from lit_rl.utils.config_values import as_count
from lit_rl.utils.transfers import upload


class Demonstrated(NamedTuple):
    """A minibatch for the loss, one row per sample. With memory, rows form whole sequences."""

    observation: Tensors  # normalised
    action: Tensor


def cloning_loss(policy: Policy, minibatch: Demonstrated) -> Tensors:
    """-mean(log pi(a | s)). For a Box, that is the squared error over a learnt variance."""
    distribution = policy.network.distribution(minibatch.observation)
    log_prob = distribution.log_prob(minibatch.action)
    return {"loss": -log_prob.mean(), "entropy": distribution.entropy().mean()}


class BC(Algorithm):
    """Behaviour cloning, with PPO's networks. Override `loss` to change what it minimises.

    Args:
        lr: The learning rate, before its schedule.
        hidden_sizes: Widths of the hidden layers.
        rollout_steps: Steps of each stream of the dataset in one batch.
        minibatch_size: Samples in one gradient step, on each rank.
        normalize: What is scaled by running statistics.
        optimizer: The optimiser, and the schedule of its learning rate.
        network: The shape of the network, or your own class.
        compile: `auto` compiles the update where that is safe and pays; true always tries.
    """

    has_all_keys = True
    minibatch_size: int
    takes_datasets = needs_dataset = True
    trains_critic = False
    log_interval = 20_000

    def __init__(
        self,
        *,
        lr: float = 1e-3,
        hidden_sizes: Sequence[int] = (64, 64),
        rollout_steps: int = 32,
        minibatch_size: int = 256,
        normalize: NormalizeObservations = NormalizeObservations(),
        optimizer: Optimizer = Optimizer(),
        network: ActorCriticSettings = ActorCriticSettings(),
        compile: Compile = "auto",
    ) -> None:
        super().__init__(
            lr=lr,
            hidden_sizes=hidden_sizes,
            rollout_steps=rollout_steps,
            normalize=normalize,
            optimizer=optimizer,
            network=network,
            compile=compile,
        )
        self.minibatch_size = as_count("model.minibatch_size", minibatch_size)
        check_sequences(self)

    def loss(self, minibatch: Demonstrated) -> Tensors:
        return cloning_loss(self.policy, minibatch)

    def training_step(self, batch: TensorDictBase, batch_idx: int) -> dict[str, Any]:
        self.update_normalizers(batch)
        rollout = Rollout(self._with_memory(batch, self.episode_state), self.policy)
        samples = Demonstrated(rollout.observation, rollout.action)
        self.optimize(samples, rollout.minibatches(self.minibatch_size))
        return {"metrics": {}}

    def collect_metrics(self) -> dict[str, float]:
        row, batch = super().collect_metrics(), self.trainer.datamodule.held_out_batch  # type: ignore[attr-defined]
        if batch is not None:
            row["held_out_loss"] = -self._log_probs(self._with_memory(batch, {})).mean().item()
        return row

    def planned_updates(self, batches: int, batch_size: int, ranks: int) -> int:
        return batches * math.ceil(batch_size / self.minibatch_size)

    @torch.no_grad()
    def _log_probs(self, batch: TensorDictBase) -> Tensor:
        """Each step uses its stored recurrent state, so the steps need not be whole sequences."""
        found = []
        for chunk in batch.reshape(-1).split(self.minibatch_size):
            distribution = self.policy.network.distribution(
                self.policy.prepare(observations_of(chunk))
            )
            action = self.policy.from_env(upload(chunk["action"], self.device))
            found.append(distribution.log_prob(action))
        return torch.cat(found)

    def _with_memory(self, batch: TensorDictBase, carried: dict[str, Any]) -> TensorDictBase:
        """The batch, with the recurrent state that the current policy has at each step."""
        return (
            follow(self.policy, batch, carried, MEMORY).batch if self.policy.memory_width else batch
        )
