"""Proximal policy optimisation (Schulman et al., 2017)."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from lit_rl.algorithms.agent_groups import as_one_agent, merged_metrics, most_samples
from lit_rl.algorithms.base import Algorithm
from lit_rl.algorithms.diagnostics import batch_statistics, mean_over_updates
from lit_rl.algorithms.losses import bounds_loss, clipped_policy_loss, ratio_diagnostics, value_loss
from lit_rl.algorithms.returns import episode_sums, generalized_advantages
from lit_rl.algorithms.rollout import Rollout, only, real_steps
from lit_rl.algorithms.settings import Advantages, Normalize, Objective, PPOOptimizer
from lit_rl.envs.spaces.agents import Agents
from lit_rl.networks.layers import frozen_weights
from lit_rl.networks.normalizer import global_moments
from lit_rl.networks.readers import Tensors
from lit_rl.networks.settings import ActorCriticSettings
from lit_rl.optim.compilation.compiler import Compile
from lit_rl.optim.layout import param_groups
from lit_rl.policy.policies import Policies
from lit_rl.utils.config_values import as_count, as_group
from lit_rl.utils.errors import InputError, check_range
from lit_rl.utils.limits import CRITIC_WARMUP_BATCHES
from lit_rl.utils.moments import Moments
from lit_rl.utils.schedules import kl_adapted
from lit_rl.utils.transfers import upload, widest_float


class Samples(NamedTuple):
    """A minibatch for the loss, one row per sample. With memory, rows form whole sequences."""

    observation: Tensors  # normalised
    action: Tensor
    old_log_prob: Tensor
    old_value: Tensor  # in the critic's own units, as `value_target` is
    value_target: Tensor
    advantage: Tensor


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
            batches if `init_from` is a run of `BC`, and otherwise none.
        objective: The terms of the loss.
        advantages: How advantages are estimated.
        normalize: What is scaled by running statistics.
        optimizer: The optimiser, and the schedule of its learning rate.
        network: The shape of the network, or your own class.
        compile: `auto` compiles the update where that is safe and pays; true always tries.
    """

    minibatch_size: int
    skips_reset_steps = True
    trains_groups = True

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        # A subclass that picks its own samples must declare that it skips autoreset steps.
        if {"training_step", "improve"} & vars(cls).keys() and "skips_reset_steps" not in vars(cls):
            cls.skips_reset_steps = False
        if "trains_groups" not in vars(cls):
            cls.trains_groups &= cls.skips_reset_steps and "training_step" not in vars(cls)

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
        objective: Objective = Objective(),
        advantages: Advantages = Advantages(),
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
        self.objective = as_group("objective", Objective, objective)
        self.advantages = as_group("advantages", Advantages, advantages)
        if critic_lr is not None and self.network.shared:
            raise InputError("model.critic_lr needs a separate critic: model.network.shared false")
        self.network.check_sequences(rollout_steps, minibatch_size)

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
            **ratio_diagnostics(log_ratio, objective.clip),
        }
        if objective.bounds_coef and (spans := self.policy.actions.bounded_columns):
            mean = distribution.mode()
            terms["bounds_loss"] = bounds_loss(torch.cat([mean[:, x] for x in spans], dim=1))
            terms["loss"] = terms["loss"] + objective.bounds_coef * terms["bounds_loss"]
        return terms

    def training_step(self, batch: TensorDictBase, batch_idx: int) -> dict[str, Any]:
        if not isinstance(self.policy, Policies):
            return {"metrics": self._learn_from(batch)}
        space, by_group = self.policy.observation_space, {}
        for name in space.learning:
            steps = as_one_agent(batch, self.policy, name, self.network.span)
            if steps is None:
                continue
            # Each group has statistics of its own, and its agents change places between batches.
            self.normalized_at = -1
            self.episode_state.pop("reward_sums", None)
            with self.policy.selected(name):
                metrics = self._learn_from(steps)
            by_group[name] = self._take_step_statistics() | metrics
        self.normalized_at = self.env_steps
        return {"metrics": merged_metrics(by_group, space)}

    def _learn_from(self, batch: TensorDictBase) -> dict[str, float]:
        # Update the normalisers after the epochs, so that those start from the policy that acted.
        # The first batch needs statistics sooner, but a new policy barely depends on its input.
        if self.policy.normalizers.is_new:
            self.update_normalizers(batch)
        with (
            self._scheduled_objective() as scheduled,
            self._actor_frozen_in_warmup(),
            self._outliers_forgotten(batch["next", "reward"]),
        ):
            metrics = self.improve(Rollout(batch, self.policy, self.scaled_rewards(batch)))
        self.update_normalizers(batch)
        return metrics | scheduled

    def improve(self, rollout: Rollout) -> dict[str, float]:
        """Run the epochs of minibatch steps on one rollout, and return their metrics."""
        old_log_prob, output = rollout.log_probs_and_values()
        value, advantage = self.estimate(rollout, output)
        real = [only(rollout.real, x) for x in (rollout.reward.flatten(), value, advantage)]
        metrics = batch_statistics(*real, action_std=rollout.action_std)
        old_value = (
            output.flatten() if self.policy.value_scale.is_unknown else value / self.value_unit
        )
        if self.normalize.value_targets:
            self.policy.value_scale.update(real[1] + real[2])
        for epoch in range(self.epochs):
            if epoch > 0 and self.advantages.recompute:
                value, advantage = self.estimate(rollout, rollout.values())
            samples = Samples(
                rollout.observation,
                rollout.action,
                old_log_prob,
                old_value,
                value_target=(value + advantage) / self.value_unit,
                advantage=self._standardized(advantage, rollout.real),
            )
            terms = self.optimize(samples, rollout.minibatches(self.minibatch_size))
            if self._react_to_kl(terms):
                break
        return self.row_metrics() | metrics | {"epochs": epoch + 1}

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

    def scaled_rewards(self, batch: TensorDictBase) -> Tensor:
        reward, done = batch["next", "reward"][..., 0], batch["next", "done"][..., 0]
        reward = reward.to(widest_float(reward.device))
        if not self.normalize.rewards:
            return reward
        carried = self.episode_state.get("reward_sums", reward.new_zeros(len(reward)))
        carried = upload(carried, reward.device, reward.dtype)  # a resume leaves it on the CPU
        sums, self.episode_state["reward_sums"] = episode_sums(reward, done, carried, self.gamma)
        self.policy.reward_scale.update(only(real_steps(batch), sums.flatten()))
        return reward / self.policy.reward_scale.std.item()

    def parameter_groups(self) -> list[dict[str, Any]]:
        """With several groups of agents, each has its own: `GROUP/actor` and `GROUP/critic`."""
        groups: list[dict[str, Any]] = []
        is_alone = len(self.policy.learners) == 1
        prefixes = [""] if is_alone else [f"{x}/" for x in self.policy.observation_space.learning]
        for prefix, policy in zip(prefixes, self.policy.learners, strict=True):
            critic = [] if self.critic_lr is None else policy.network.critic_weights()
            if prefix:
                taken = set(critic)
                others = [x for x in policy.parameters() if x not in taken]
                groups.append({"name": f"{prefix}actor", "params": others})
            if self.critic_lr is not None:
                groups.append({"name": f"{prefix}critic", "params": critic, "lr": self.critic_lr})
        return groups

    def planned_updates(self, batches: int, batch_size: int, ranks: int) -> int:
        sizes = [batch_size]
        if hasattr(self, "policy") and isinstance(space := self.policy.observation_space, Agents):
            sharing = len(space.groups) if space.is_turn_based else 1
            sizes = [most_samples(space, name, batch_size) // sharing for name in space.learning]
        return batches * self.epochs * sum(math.ceil(x / self.minibatch_size) for x in sizes)

    def _active_groups(self) -> frozenset[str]:
        names = self.update.group_names
        if len(self.policy.learners) == 1:
            return names
        others = [x for x in self.policy if self.policy[x] is not self.policy.current]
        return names - {f"{x}/{role}" for x in others for role in ("actor", "critic")}

    def _has_decay(self) -> bool:
        finals = self.objective.final_clip, self.objective.final_entropy_coef
        return super()._has_decay() or finals != (None, None)

    @contextmanager
    def _outliers_forgotten(self, reward: Tensor) -> Iterator[None]:
        """Learn from an outlier as it is, but keep it from setting the scale of later batches."""
        if not (self.normalize.rewards or self.normalize.value_targets):
            yield
            return
        scales = self.policy.reward_scale, self.policy.value_scale
        has_outlier, had_outlier = self.policy.reward_scale.update_limit(reward)

        def forget(moments: Sequence[Moments | None]) -> None:
            self.episode_state.pop("reward_sums", None)
            for scale, back_to in zip(scales, moments, strict=True):
                scale.forget(back_to)

        if had_outlier:
            forget([None, None])
        before = [scale.moments for scale in scales]
        yield
        if has_outlier:
            forget(before)

    def _standardized(self, advantage: Tensor, real: Tensor | None) -> Tensor:
        if not self.advantages.normalize:
            return advantage
        return standardize(advantage, self.value_unit, real)

    def _react_to_kl(self, terms: Mapping[str, Any]) -> bool:
        """Adapt the learning rate to an epoch's KL, and return whether to skip the other epochs."""
        desired = self.optimizer.desired_kl
        if not (desired or self.target_kl) or self._is_warming_up:
            return False
        if "approx_kl" not in terms:
            raise InputError("target_kl and desired_kl need the loss to give a term approx_kl")
        kl = mean_over_updates(dict(terms))["approx_kl"]
        if desired and math.isfinite(kl):
            idle = self.update.group_names - self._active_groups()  # of other groups of agents
            for group in param_groups(self.trainer.optimizers):
                # Adapt the rate before its schedule, or the lower bound would undo a decay.
                if group.get("name") not in idle and (factor := group.get("lr_factor", 1.0)):
                    group["lr"] = factor * kl_adapted(group["lr"] / factor, kl, desired)
        return kl > (self.target_kl or math.inf)

    @property
    def _is_warming_up(self) -> bool:
        clock, steps = self.run_clock, self.critic_warmup_steps
        if steps is None:
            batch_size = clock.env_steps - clock.steps_before_batch
            steps = CRITIC_WARMUP_BATCHES * batch_size * clock.has_new_critic
        return clock.steps_before_batch < steps

    def _actor_frozen_in_warmup(self) -> AbstractContextManager[None]:
        """Freeze the actor during critic warm-up, as noisy advantages would undo a good policy."""
        if not self._is_warming_up:
            self.run_clock.has_new_critic = False  # or a longer batch could restart the warm-up
            return nullcontext()
        network = self.policy.network
        critic = set(network.critic_weights())
        return frozen_weights([x for x in network.parameters() if x not in critic])

    @contextmanager
    def _scheduled_objective(self) -> Iterator[dict[str, float]]:
        """Within this context, `objective` holds the scheduled `clip` and `entropy_coef`."""
        configured, present = self.objective, {}
        for name in ("clip", "entropy_coef"):
            start, end = getattr(configured, name), getattr(configured, f"final_{name}")
            if end is not None:
                present[name] = self.optimizer.decayed(start, end, self.run_clock)

        def set_keys(values: dict[str, float]) -> None:
            if values:  # not by `replace`, which would refuse a clip range that has reached 0
                vars(self)["objective"] = copy.copy(self.objective)
                vars(self.objective).update(values)

        set_keys(present)
        try:
            yield present
        finally:  # a hook may have changed a key meanwhile
            kept = (name for name, x in present.items() if getattr(self.objective, name) == x)
            set_keys({name: getattr(configured, name) for name in kept})


def standardize(advantage: Tensor, unit: float = 1.0, rows: Tensor | None = None) -> Tensor:
    """Scale to mean 0 and standard deviation 1. The epsilon is relative to `unit`."""
    moments = global_moments(only(rows, advantage))
    return (advantage - moments.mean.float()) / (moments.std + 1e-8 * unit).float()
