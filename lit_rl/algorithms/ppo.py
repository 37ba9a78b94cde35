"""Proximal policy optimisation (Schulman et al., 2017)."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensordict import TensorDictBase
from torch import Tensor

from lit_rl.algorithms.base import Algorithm, WeightGroup
from lit_rl.algorithms.compiler import Compile
from lit_rl.algorithms.diagnostics import batch_statistics, mean_over_steps
from lit_rl.algorithms.rollout import Rollout, raw_observations
from lit_rl.algorithms.settings import Advantages, Normalize, Objective, Optimizer
from lit_rl.config_values import as_group
from lit_rl.errors import InputError, check_range
from lit_rl.functional.losses import clipped_policy_loss, ratio_diagnostics, value_loss
from lit_rl.functional.returns import episode_sums, generalized_advantages
from lit_rl.networks.normalizer import global_moments
from lit_rl.networks.readers import Tensors
from lit_rl.networks.settings import ActorCriticSettings


class Samples(NamedTuple):
    """What the loss sees. Each tensor has one row a sample; with memory, in whole sequences."""

    observation: Tensors  # normalised
    action: Tensor
    old_log_prob: Tensor
    old_value: Tensor  # in the critic's own units, as `value_target` is
    value_target: Tensor
    advantage: Tensor


class PPO(Algorithm):
    """Proximal policy optimisation. Override `loss` to change what it minimises.

    Args:
        lr: Adam's learning rate, before its schedule.
        gamma: The discount.
        hidden_sizes: Widths of the hidden layers, in the actor and in the critic.
        rollout_steps: Steps that each env takes for one batch.
        minibatch_size: Samples in one gradient step, on each rank.
        epochs: Passes over each batch.
        target_kl: Leave a batch after an epoch whose mean approximate KL is higher; null: never.
        critic_lr: Gives the critic an optimiser of its own, with this rate and its own clipping.
        objective: The terms of the loss.
        advantages: How advantages are estimated.
        normalize: What is scaled by running statistics.
        optimizer: Adam, and the schedule of its learning rate.
        network: The shape of the network.
        compile: `auto` compiles an update with no code of yours, if that pays; true always tries.
    """

    def __init__(
        self,
        *,
        lr: float = 3e-4,
        gamma: float = 0.99,
        hidden_sizes: Sequence[int] = (64, 64),
        rollout_steps: int = 128,
        minibatch_size: int = 64,
        epochs: int = 10,
        target_kl: float | None = None,
        critic_lr: float | None = None,
        objective: Objective = Objective(),
        advantages: Advantages = Advantages(),
        normalize: Normalize = Normalize(),
        optimizer: Optimizer = Optimizer(),
        network: ActorCriticSettings = ActorCriticSettings(),
        compile: Compile = "auto",
    ) -> None:
        super().__init__(lr, gamma, hidden_sizes, rollout_steps, compile)
        check_range("model.minibatch_size", minibatch_size, at_least=1)
        check_range("model.epochs", epochs, at_least=1)
        check_range("model.target_kl", target_kl, above=0)
        check_range("model.critic_lr", critic_lr, above=0)
        self.minibatch_size, self.epochs = minibatch_size, epochs
        self.target_kl, self.critic_lr = target_kl, critic_lr
        self.objective = as_group("objective", Objective, objective)
        self.advantages = as_group("advantages", Advantages, advantages)
        self.normalize: Normalize = as_group("normalize", Normalize, normalize)
        self.optimizer = as_group("optimizer", Optimizer, optimizer)
        self.network: ActorCriticSettings = as_group("network", ActorCriticSettings, network)
        if critic_lr is not None and self.network.shared:
            raise InputError("model.critic_lr needs a separate critic: model.network.shared false")
        span = self.network.span
        if rollout_steps % span or minibatch_size % span:
            raise InputError(
                f"model.rollout_steps ({rollout_steps}) and model.minibatch_size "
                f"({minibatch_size}) must be multiples of network.sequence_length, {span}"
            )

    def loss(self, minibatch: Samples) -> Tensors:
        objective = self.objective
        distribution, value = self.policy.network(minibatch.observation)
        log_ratio = distribution.log_prob(minibatch.action) - minibatch.old_log_prob
        actor = clipped_policy_loss(log_ratio, minibatch.advantage, objective.clip)
        critic = value_loss(
            value,
            minibatch.value_target,
            minibatch.old_value,
            objective.value_clip,
            objective.huber_delta,
        )
        entropy = distribution.entropy().mean()
        return {
            "loss": actor + objective.value_coef * critic - objective.entropy_coef * entropy,
            "policy_loss": actor,
            "value_loss": critic,
            "entropy": entropy,
            **ratio_diagnostics(log_ratio, objective.clip),
        }

    def training_step(self, batch: TensorDictBase, batch_idx: int) -> dict[str, Any]:
        # The normalisers change only after the update, so that it starts from the very policy that
        # acted. The first batch can't wait, but a new policy barely looks at its input.
        observations, is_new = raw_observations(batch), self.policy.normalizers.is_new
        if is_new:
            self.policy.normalizers.update(observations)
        rewards, span = self.scaled_rewards(batch), self.network.span
        metrics = self.improve(Rollout(batch, self.policy, rewards, span))
        if not is_new:
            self.policy.normalizers.update(observations)
        return {"metrics": metrics}

    def improve(self, rollout: Rollout) -> dict[str, float]:
        """Run the epochs of minibatch steps on one rollout, and return their metrics."""
        old_log_prob, output = rollout.log_probs_and_values()
        value, advantage = self.estimate(rollout, output)
        metrics = batch_statistics(rollout.reward.flatten(), value, advantage)
        old_value, epochs = value / self.value_unit, []
        if self.normalize.value_targets:
            self.policy.value_scale.update(value + advantage)
        for epoch in range(self.epochs):
            if epoch > 0 and self.advantages.recompute:
                value, advantage = self.estimate(rollout, rollout.values())
            samples = Samples(
                rollout.observation,
                rollout.action,
                old_log_prob,
                old_value,
                value_target=(value + advantage) / self.value_unit,
                advantage=standardize(advantage) if self.advantages.normalize else advantage,
            )
            epochs.append(self.update.steps(samples, rollout.minibatches(self.minibatch_size)))
            if self.target_kl and mean_over_steps(epochs[-1:])["approx_kl"] > self.target_kl:
                break
        return mean_over_steps(epochs) | metrics | {"epochs": len(epochs)}

    def estimate(self, rollout: Rollout, output: Tensor) -> tuple[Tensor, Tensor]:
        """From the critic's output, each sample's value and advantage in the rewards' units."""
        value, next_value = (x * self.value_unit for x in (output, rollout.next_values(output)))
        advantage = generalized_advantages(
            rollout.reward,
            value,
            next_value,
            rollout.terminated,
            rollout.done,
            self.gamma,
            self.advantages.gae_lambda,
        )
        return value.flatten(), advantage.flatten()

    @property
    def value_unit(self) -> float:
        """The return that a critic output of 1 stands for."""
        return self.policy.value_scale.std.item()

    def scaled_rewards(self, batch: TensorDictBase) -> Tensor:
        reward, done = batch["next", "reward"][..., 0].double(), batch["next", "done"][..., 0]
        if not self.normalize.rewards:
            return reward
        carried = self.episode_state.get("reward_sums", reward.new_zeros(len(reward)))
        sums, self.episode_state["reward_sums"] = episode_sums(reward, done, carried, self.gamma)
        self.policy.reward_scale.update(sums.flatten())
        return reward / self.policy.reward_scale.std

    def separate_groups(self) -> list[WeightGroup]:
        if self.critic_lr is None:
            return []
        return [WeightGroup(self.policy.network.critic_weights(), self.critic_lr)]

    def planned_updates(self) -> float:
        batch_size = self.trainer.data.num_envs * self.rollout_steps
        return super().planned_updates() * self.epochs * math.ceil(batch_size / self.minibatch_size)


def standardize(advantage: Tensor) -> Tensor:
    moments = global_moments(advantage)
    return (advantage - moments.mean.item()) / (moments.std.item() + 1e-8)
