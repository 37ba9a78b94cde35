"""Proximal policy optimisation (Schulman et al., 2017)."""

import math
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from lit_rl.algorithms.agent_groups import actor_critic_groups, learn_by_group, samples_by_group
from lit_rl.algorithms.base import Algorithm, Past
from lit_rl.algorithms.constraints import CostStream, checked_limits, multipliers
from lit_rl.algorithms.diagnostics import batch_statistics
from lit_rl.algorithms.losses import bounds_loss, clipped_policy_loss, ratio_diagnostics, value_loss
from lit_rl.algorithms.novelty import NoveltyStream
from lit_rl.algorithms.ppo_schedules import (
    critic_warmup,
    is_warming_up,
    narrows_actions,
    react_to_kl,
    scheduled_objective,
)
from lit_rl.algorithms.refusals import check_exploration, check_one_agent, check_sequences
from lit_rl.algorithms.returns import generalized_advantages
from lit_rl.algorithms.rewards import estimate_streams, follow_returns, rewards_scaled
from lit_rl.algorithms.rollout import Rollout, select_valid
from lit_rl.algorithms.settings import (
    Advantages,
    Normalize,
    Objective,
    PolicyExploration,
    PPOOptimizer,
)
from lit_rl.algorithms.symmetry import Mirror
from lit_rl.data.base import BatchSource
from lit_rl.networks.normalizer import global_moments
from lit_rl.networks.readers import Tensors
from lit_rl.networks.settings import ActorCriticSettings
from lit_rl.optim.compilation.compiler import Compile
from lit_rl.utils.config_values import as_count, as_group
from lit_rl.utils.errors import InputError, check_range


class Samples(NamedTuple):
    """A minibatch for the loss, one row per sample. With memory, rows form whole sequences."""

    observation: Tensors  # normalised
    action: Tensor
    old_log_prob: Tensor
    old_value: Tensor  # in the critic's own units, as `value_target` is
    value_target: Tensor
    advantage: Tensor
    next_observation: Tensors  # empty unless the algorithm `needs_next_observation`
    stream_targets: Tensors  # by the name of each `RewardStream`, the target for its critic


class PPO(Algorithm):
    """Proximal policy optimisation. Override `loss` to change what it minimises.

    Args:
        lr: The learning rate, before its schedule.
        gamma: The discount.
        hidden_sizes: Widths of the hidden layers, in the actor and in the critic.
        rollout_steps: Steps that each env takes for one batch.
        minibatch_size: Samples in one gradient step, on each rank.
        epochs: Passes over each batch.
        target_kl: Skip a batch's other epochs once one's mean approximate KL exceeds this, if set.
        critic_lr: Makes the critic a parameter group, with this rate and its own clipping.
        critic_warmup_steps: Only the critic learns from these first env steps; null for twenty
            batches if `init_from` brings no critic that fits, as after `BC`, and otherwise none.
        constraints: By a key of `info`, a limit on its mean sum over an episode: `{cost: 25}`.
        mirror: A function that mirrors a batch's observations and actions, or its module:name.
        objective: The terms of the loss.
        advantages: How advantages are estimated.
        exploration: Held noise, and a bonus for unusual observations.
        normalize: What is scaled by running statistics.
        optimizer: The optimiser, and the schedule of its learning rate.
        network: The shape of the network, or your own class.
        compile: `auto` compiles the update where that is safe and pays; true always tries.
    """

    has_all_keys = True
    minibatch_size: int
    needs_next_observation = False  # set it, for `next_observation` in each minibatch
    skips_reset_steps = True
    supports_multi_agent = True
    _mirror: Mirror | None = None

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        # A subclass that picks its own samples must declare that it skips autoreset steps.
        if {"training_step", "improve"} & vars(cls).keys() and "skips_reset_steps" not in vars(cls):
            cls.skips_reset_steps = False
        if "supports_multi_agent" not in vars(cls):
            cls.supports_multi_agent &= cls.skips_reset_steps and "training_step" not in vars(cls)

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
        critic_warmup_steps: int | None = None,
        constraints: dict[str, float] | None = None,
        mirror: Any = None,
        objective: Objective = Objective(),
        advantages: Advantages = Advantages(),
        exploration: PolicyExploration = PolicyExploration(),
        normalize: Normalize = Normalize(),
        optimizer: PPOOptimizer = PPOOptimizer(),
        network: ActorCriticSettings = ActorCriticSettings(),
        compile: Compile = "auto",
    ) -> None:
        super().__init__(
            lr=lr,
            gamma=gamma,
            hidden_sizes=hidden_sizes,
            rollout_steps=rollout_steps,
            normalize=as_group("normalize", Normalize, normalize),
            optimizer=as_group("optimizer", PPOOptimizer, optimizer),
            network=network,
            compile=compile,
        )
        minibatch_size = as_count("model.minibatch_size", minibatch_size)
        epochs = as_count("model.epochs", epochs)
        check_range("model.target_kl", target_kl, above=0)
        check_range("model.critic_lr", critic_lr, above=0)
        check_range("model.critic_warmup_steps", critic_warmup_steps, at_least=0)
        self.critic_warmup_steps = critic_warmup_steps
        self.minibatch_size, self.epochs = minibatch_size, epochs
        self.target_kl, self.critic_lr = target_kl, critic_lr
        self.constraints, self.mirror = checked_limits(constraints), mirror
        self.objective = as_group("objective", Objective, objective)
        self.advantages = as_group("advantages", Advantages, advantages)
        self.exploration = as_group("exploration", PolicyExploration, exploration)
        if critic_lr is not None and self.network.shared:
            raise InputError("model.critic_lr needs a separate critic: model.network.shared false")
        check_sequences(self)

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
        terms = {
            "loss": actor + objective.value_coef * critic - objective.entropy_coef * entropy,
            "policy_loss": actor,
            "value_loss": critic,
            "entropy": entropy,
            # Mirror images come last, and their ratio also shows how lopsided the policy is.
            **ratio_diagnostics(log_ratio.chunk(2 if self.mirror else 1)[0], objective.clip),
        }
        if objective.bounds_coef and (spans := self.policy.actions.bounded_columns):
            mean = self.policy.current.for_env(distribution.mode())
            terms["bounds_loss"] = bounds_loss(torch.cat([mean[:, x] for x in spans], dim=1))
            terms["loss"] = terms["loss"] + objective.bounds_coef * terms["bounds_loss"]
        for name, target in getattr(minibatch, "stream_targets", {}).items():
            error = self.get_submodule(name).value(minibatch.observation) - target  # type: ignore[operator]
            terms[f"{name}_value_loss"] = error.square().mean()
            terms["loss"] = terms["loss"] + objective.value_coef * terms[f"{name}_value_loss"]
        return terms

    def shaped_reward(self, rollout: Rollout) -> Tensor:
        """The rewards [envs, steps] to learn from. Logged returns stay the env's own."""
        return rollout.reward

    def training_step(self, batch: TensorDictBase, batch_idx: int) -> dict[str, Any]:
        return {"metrics": learn_by_group(self, batch, self._learn_from)}

    def _learn_from(self, batch: TensorDictBase) -> dict[str, float]:
        if narrows_actions(self, batch):
            return {}
        seen = self._mirror.beside_its_images(batch) if self._mirror else batch
        # Update the normalisers after the epochs, so that those start from the policy that acted.
        # The first batch needs statistics sooner, but a new policy barely depends on its input.
        if self.policy.normalizers.is_new:
            self.update_normalizers(seen)
        rollout = Rollout(batch, self.policy)
        for stream in self.cost_critics:
            stream.constraint.follow(self, batch, is_learning=not is_warming_up(self))
        with (
            scheduled_objective(self) as now,
            critic_warmup(self),
            rewards_scaled(self, rollout),
            self._mirror.reflecting() if self._mirror else nullcontext(),
        ):
            metrics = self.improve(rollout)
        self.update_normalizers(seen)
        return metrics | now | multipliers(self)

    def improve(self, rollout: Rollout) -> dict[str, float]:
        """Estimate advantages, run the epochs of minibatch updates, and return their metrics."""
        old_log_prob, output = rollout.log_probs_and_values()
        value, advantage = self.estimate(rollout, output)
        stream_advantage, stream_targets, metrics = estimate_streams(self, rollout)
        metrics |= batch_statistics(rollout, value, advantage)
        old_value = output.flatten()
        if self.normalize.value_targets:
            old_value = old_value * follow_returns(self.policy.current, rollout, value + advantage)
        unit = self.value_unit
        # Epochs are taken in one call, unless something is to be done between them.
        pauses = self.advantages.recompute or self.target_kl or self.optimizer.desired_kl
        at_once = 1 if pauses or self.update.is_interleaved else self.epochs
        for epoch in range(0, self.epochs, at_once):
            if epoch > 0 and self.advantages.recompute:
                value, advantage = self.estimate(rollout, rollout.values())
            samples = Samples(
                rollout.observation,
                rollout.action,
                old_log_prob,
                old_value,
                value_target=(value + advantage) / unit,
                advantage=self._standardized(advantage + unit * stream_advantage, rollout.real),
                next_observation=rollout.next_observation if self.needs_next_observation else {},
                stream_targets=stream_targets,
            )
            minibatches = [rollout.minibatches(self.minibatch_size) for _ in range(at_once)]
            given = samples, torch.cat(minibatches)
            terms = self.optimize(*self._mirror.added_to(*given) if self._mirror else given)
            if react_to_kl(self, terms):
                break
        if untrained := [name for name in stream_targets if f"{name}_value_loss" not in terms]:
            raise InputError(f"The loss must train the critic of {untrained[0]}. Call PPO's own.")
        return self.collect_metrics() | metrics | {"epochs": epoch + at_once}

    def estimate(self, rollout: Rollout, output: Tensor) -> tuple[Tensor, Tensor]:
        """From the critic's output, each sample's value and advantage in the rewards' units."""
        # The critic's output has no unit until a nonzero return is seen, so values count as 0.
        is_unknown = self.normalize.value_targets and self.policy.value_scale.is_unknown
        unit = 0.0 if is_unknown else self.value_unit
        value, next_value = (x * unit for x in (output, rollout.next_values(output)))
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

    def _limited_keys(self) -> Collection[str]:
        return self.constraints

    def build_extras(self) -> None:
        check_one_agent(self)
        check_exploration(self)
        self.cost_critics: Any = nn.ModuleList(CostStream(self, x) for x in self.constraints)
        self.policy.max_hold = self.exploration.max_hold
        if self.exploration.bonus:
            self.novelty_bonus = NoveltyStream(self)

    def begin_fit(self, data: BatchSource, seed: int, past: Past) -> None:
        super().begin_fit(data, seed, past)
        self._mirror = None if self.mirror is None else Mirror(self, data)

    def parameter_groups(self) -> list[dict[str, Any]]:
        return actor_critic_groups(self.policy, self.critic_lr)

    def planned_updates(self, batches: int, batch_size: int, ranks: int) -> int:
        sizes = samples_by_group(self, batch_size)
        return batches * self.epochs * sum(math.ceil(x / self.minibatch_size) for x in sizes)

    def _standardized(self, advantage: Tensor, real: Tensor | None) -> Tensor:
        if not self.advantages.normalize:  # large multipliers must not enlarge the steps
            return advantage / (1 + sum(multipliers(self).values()))
        moments = global_moments(select_valid(real, advantage))
        return (advantage - moments.mean.float()) / (moments.std + 1e-8 * self.value_unit).float()
