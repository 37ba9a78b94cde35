"""Soft actor-critic, with a tuned temperature (Haarnoja et al., 2018)."""

from collections.abc import Collection, Sequence
from functools import reduce
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from lit_rl.algorithms.constraints import CostCritics, checked_limits, log_noise_factor, multipliers
from lit_rl.algorithms.novelty import RandomFeatures, with_bonus
from lit_rl.algorithms.off_policy import OffPolicy, Transitions
from lit_rl.algorithms.replay_settings import SoftObjective, SoftOptimizer, SoftTarget
from lit_rl.algorithms.settings import NormalizeObservations, PolicyExploration
from lit_rl.data.replay.settings import Replay
from lit_rl.networks.readers import Tensors
from lit_rl.networks.settings import SoftSettings
from lit_rl.networks.soft_actor_critic import TwinCritics
from lit_rl.networks.soft_policy import SoftPolicy
from lit_rl.optim.compilation.compiler import Compile
from lit_rl.utils.config_values import as_group
from lit_rl.utils.errors import InputError
from lit_rl.utils.schedules import ramp
from lit_rl.utils.trees import tree_map

_PENALTY_HALF_LIFE = 5000  # updates
_LEAST_PENALTY_HALVINGS = 8  # in a run, or a short one would end with its actions shrunk


class SAC(OffPolicy):
    """Soft actor-critic for any bounded action. Override `loss` to change what it minimises.

    Args:
        lr: The learning rate, before its schedule.
        gamma: The discount.
        hidden_sizes: Widths of the hidden layers, in the actor and in each critic.
        buffer_size: Observations in each rank's replay buffer.
        batch_size: Transitions in one gradient step, on each rank.
        learning_starts: Env steps of random play before the first update.
        rollout_steps: Steps that each env takes for one batch; null for 256 steps of them all.
        updates_per_step: Gradient steps for each env step of one rank.
        constraints: By a key of `info`, a limit on its mean sum over an episode: `{cost: 25}`.
        objective: The loss.
        exploration: Held noise, and a bonus for unusual observations.
        replay: How transitions are kept and drawn.
        target: How the target critics are updated.
        normalize: What is scaled by running statistics.
        optimizer: The optimiser, and the schedule of its learning rate.
        network: The shape of the networks, or your own class.
        compile: `auto` compiles the update where that is safe and pays; true always tries.
    """

    has_all_keys = True
    takes_datasets = False  # it would overestimate actions that the dataset lacks
    _penalty_weight: Tensor

    def __init__(
        self,
        *,
        lr: float = 3e-4,
        gamma: float = 0.99,
        hidden_sizes: Sequence[int] = (256, 256),
        buffer_size: int = 1_000_000,
        batch_size: int = 256,
        learning_starts: int = 1000,
        rollout_steps: int | None = None,
        updates_per_step: float = 1.0,
        constraints: dict[str, float] | None = None,
        objective: SoftObjective = SoftObjective(),
        exploration: PolicyExploration = PolicyExploration(),
        replay: Replay = Replay(),
        target: SoftTarget = SoftTarget(),
        normalize: NormalizeObservations = NormalizeObservations(),
        optimizer: SoftOptimizer = SoftOptimizer(),
        network: SoftSettings = SoftSettings(),
        compile: Compile = "auto",
    ) -> None:
        super().__init__(
            lr=lr,
            gamma=gamma,
            hidden_sizes=hidden_sizes,
            buffer_size=buffer_size,
            batch_size=batch_size,
            learning_starts=learning_starts,
            rollout_steps=rollout_steps,
            updates_per_step=updates_per_step,
            replay=replay,
            target=target,
            normalize=normalize,
            optimizer=optimizer,
            network=as_group("network", SoftSettings, network),
            compile=compile,
        )
        self.constraints = checked_limits(constraints)
        self.objective = as_group("objective", SoftObjective, objective)
        self.exploration: Any = as_group("exploration", PolicyExploration, exploration)

    def build_modules(self) -> None:
        self.target_network = self.make_target(self.policy.network.critics)
        self.register_buffer("_penalty_weight", torch.zeros(()), persistent=False)

    def _limited_keys(self) -> Collection[str]:
        return self.constraints

    def build_extras(self) -> None:
        self.cost_critics: Any = nn.ModuleList(CostCritics(self, x) for x in self.constraints)
        self.policy.max_hold = self.exploration.max_hold
        if self.exploration.bonus:
            self.bonus_features = RandomFeatures(self.make_encoder())

    def loss(self, minibatch: Transitions) -> Tensors:
        """The sum of three losses. Each affects only its own weights, so they share a backward."""
        network, critics = self.policy.network, self.policy.network.critics
        observation = network.with_memory(minibatch.observation)
        features = critics.encoder(observation)
        value, unit = critics(features, minibatch.action), self.reward_unit
        error = value - self.target_value(minibatch) / unit
        critic_loss = (minibatch.weight * error.square().sum(0)).mean()

        cost_losses = {
            f"cost_value_loss/{x.key}": x.loss(minibatch, observation, network)
            for x in self.cost_critics
        }

        # Detached, because only the critics train their encoder and the memory.
        stride = self.objective.actor_stride
        observation, features = tree_map(lambda x: x[::stride].detach(), (observation, features))
        distribution = network.distribution(observation)
        actions, weights, entropy = distribution.weighted_actions()
        bonus = (self.temperature / unit * entropy).sum(1)
        gain = self._judged(features, actions)
        for critics_of_a_cost in self.cost_critics:
            gain = gain - critics_of_a_cost.penalty(self, observation, actions)
        policy_loss = -((weights * gain).sum(0) + bonus).mean()
        if self.objective.action_penalty and distribution.numbers is not None:
            # The slopes of a new critic are mostly noise, which the actor would follow to a bound.
            size = distribution.numbers.mode().square().sum(1).mean()
            policy_loss = policy_loss + self._penalty_weight * size

        entropy = entropy.detach().mean(0)
        excess = entropy - self.target_entropy(distribution)
        temperature_loss = (network.log_temperature * excess).sum()
        terms = {
            "loss": sum(cost_losses.values(), critic_loss + policy_loss + temperature_loss),
            **cost_losses,
            "value_loss": critic_loss,
            "policy_loss": policy_loss,
            "temperature_loss": temperature_loss,
            "q_mean": unit * value.mean(),
            "td_error": unit * error.abs().mean(),
            "priority": error.abs().mean(0),
        }
        temperature = self.temperature.view(-1)
        terms |= {"temperature": temperature[0], "entropy": entropy[0]}
        if len(entropy) == 2:
            terms |= {"choice_temperature": temperature[1], "choice_entropy": entropy[1]}
        return terms | ({} if (std := distribution.mean_std()) is None else {"action_std": std})

    @torch.no_grad()
    def target_value(self, minibatch: Transitions) -> Tensor:
        """The soft TD target, from the lowest target critic and the policy's next action."""
        network, critics = self.policy.network, self.target_network
        following = network.with_memory(minibatch.next_observation)
        distribution = network.distribution(following)
        action, entropy = distribution.sample_with_entropy()
        value = self.reward_unit * critics(critics.encoder(following), action).amin(0)
        value = value + (self.temperature * entropy).sum(1)
        if distribution.choices is not None:  # nothing may be legal after a truncation
            value = torch.where(distribution.legal_options().amin(1) > 0, value, 0)
        return minibatch.reward + minibatch.discount * value

    def _judged(self, features: Any, actions: Tensor) -> Tensor:
        """The lowest critic's value [count, batch] of actions [count, batch, width]."""
        critics, count = self.policy.network.critics, len(actions)
        repeated = tree_map(lambda x: x.expand(count, *x.shape).flatten(0, 1), features)
        with self.frozen(critics):
            values = critics(repeated, actions.flatten(0, 1))
        return reduce(torch.minimum, values).view(count, -1)

    @property
    def temperature(self) -> Tensor:
        """The weight of the entropy, in the env's unit. Box and discrete actions have one each."""
        return self.reward_unit * self.policy.network.log_temperature.detach().exp()

    def target_entropy(self, distribution: SoftPolicy) -> Tensor:
        """That of the Box actions and that of the choices, as far as the action has them."""
        objective, targets = self.objective, []
        less = log_noise_factor(self.cost_critics) if self.constraints else None
        if width := self.policy.actions.continuous:
            wanted = -width / 2 if objective.target_entropy is None else objective.target_entropy
            target = self.reward_unit.new_full((), wanted)
            targets.append(target if less is None else target + width * less)
        if distribution.choices is not None:
            most = distribution.legal_options().clamp(min=1).log().sum(1).mean()
            targets.append(objective.choice_entropy * (most if less is None else most * less.exp()))
        return torch.stack(targets)

    def training_step(self, batch: TensorDictBase, batch_idx: int) -> dict[str, Any]:
        for constraint in self.cost_critics:
            constraint.follow(self, batch, is_learning=self.updates > 0)
        return super().training_step(batch, batch_idx)

    def collect_metrics(self) -> dict[str, float]:
        row = super().collect_metrics()
        if "loss" in row and any(f"cost_value_loss/{x}" not in row for x in self.constraints):
            raise InputError("With model.constraints, the loss must build on SAC's own")
        return row | multipliers(self)

    def learn(self, updates: int, at_once: int) -> None:
        clock, start = self.run_clock, self.learning_starts
        progress = (clock.steps_before_batch - start) / max(1, clock.total_steps - start)
        halvings = max(
            clock.attempted_updates / _PENALTY_HALF_LIFE, _LEAST_PENALTY_HALVINGS * progress
        )
        fading = 0 if self.is_pretrained else 0.5**halvings
        self._penalty_weight.fill_(self.objective.action_penalty * fading)
        super().learn(updates, at_once)
        for critics in (self.policy.network.critics, *(x.critics for x in self.cost_critics)):
            if self.network.unit_weights and isinstance(critics, TwinCritics):
                critics.normalize_weights()

    def _n_step(self) -> int:
        # The further ahead that targets look, the more samples it takes to average out their noise.
        is_early = self.run_clock.attempted_updates < self.objective.slow_start
        return 1 if is_early else super()._n_step()

    def _taus(self, updates: int) -> list[float]:
        taus = enumerate(super()._taus(updates), self.run_clock.attempted_updates + 1)
        return [tau * ramp(0, 1, count, max(1, self.objective.slow_start)) for count, tau in taus]

    def _prepared(self, drawn: dict[str, Any]) -> Transitions:
        samples = super()._prepared(drawn)
        return with_bonus(self, samples) if self.exploration.bonus else samples

    def unused_keys(self) -> dict[str, str]:
        unused = super().unused_keys()
        if hasattr(self, "policy") and not self.policy.actions.continuous:
            unused["objective.target_entropy"] = "without Box actions. Use choice_entropy"
        if hasattr(self, "policy") and not self.policy.actions.choices:
            unused["objective.choice_entropy"] = "without discrete actions"
        return unused

    def parameter_groups(self) -> list[dict[str, Any]]:
        network = self.policy.network
        of_costs = [weight for x in self.cost_critics for weight in x.critics.parameters()]
        return [
            {"name": "critic", "params": network.critic_weights() + of_costs},
            {"name": "temperature", "params": [network.log_temperature]},
        ]

    def set_exploration(self) -> dict[str, float]:
        self.policy.network.is_uniform.fill_(self.plays_at_random)
        return {}
