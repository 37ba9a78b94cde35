"""Soft actor-critic, with a tuned temperature (Haarnoja et al., 2018)."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from lit_rl.algorithms.off_policy import OffPolicy, Transitions
from lit_rl.algorithms.replay_settings import SoftObjective, SoftOptimizer, SoftTarget
from lit_rl.algorithms.settings import NormalizeObservations
from lit_rl.data.replay.settings import Replay
from lit_rl.networks.distributions import action_std
from lit_rl.networks.readers import Tensors
from lit_rl.networks.settings import SoftSettings
from lit_rl.optim.compilation.compiler import Compile
from lit_rl.utils.config_values import as_group


class SAC(OffPolicy):
    """Soft actor-critic for bounded Box actions. Override `loss` to change what it minimises.

    Args:
        lr: The learning rate, before its schedule.
        gamma: The discount.
        hidden_sizes: Widths of the hidden layers, in the actor and in each critic.
        buffer_size: Observations in each rank's replay buffer.
        batch_size: Transitions in one gradient step, on each rank.
        learning_starts: Env steps of random play before the first update.
        rollout_steps: Steps that each env takes for one batch; null for 256 steps of them all.
        updates_per_step: Gradient steps for each env step of one rank.
        objective: The loss.
        replay: How transitions are kept and drawn.
        target: How the target critics are updated.
        normalize: What is scaled by running statistics.
        optimizer: The optimiser, and the schedule of its learning rate.
        network: The shape of the networks, or your own class.
        compile: `auto` compiles the update where that is safe and pays; true always tries.
    """

    has_all_keys = True
    takes_datasets = False  # it would overestimate actions that the dataset lacks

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
        objective: SoftObjective = SoftObjective(),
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
        self.objective = as_group("objective", SoftObjective, objective)

    def build_modules(self) -> None:
        self.target_network = self.make_target(self.policy.network.critics)

    def loss(self, minibatch: Transitions) -> Tensors:
        """The sum of three losses. Each affects only its own weights, so they share a backward."""
        network, critics = self.policy.network, self.policy.network.critics
        features = critics.encoder(minibatch.observation)
        value, unit = critics(features, minibatch.action), self.reward_unit
        error = value - self.target_value(minibatch) / unit
        critic_loss = (minibatch.weight * error.square().sum(0)).mean()

        distribution = network.distribution(minibatch.observation)
        action, log_prob = distribution.sample_with_log_prob()
        action_value = reduce(torch.minimum, critics(features, action, frozen=True))
        policy_loss = (self.temperature / unit * log_prob - action_value).mean()

        entropy = -log_prob.detach().mean()
        temperature_loss = network.log_temperature * (entropy - self.target_entropy)
        return {
            "loss": critic_loss + policy_loss + temperature_loss,
            "value_loss": critic_loss,
            "policy_loss": policy_loss,
            "temperature_loss": temperature_loss,
            "temperature": self.temperature,
            "entropy": entropy,
            "q_mean": unit * value.mean(),
            "td_error": unit * error.abs().mean(),
            "priority": error.abs().mean(0),
            **({} if (std := action_std(distribution)) is None else {"action_std": std}),
        }

    @torch.no_grad()
    def target_value(self, minibatch: Transitions) -> Tensor:
        """The soft TD target, from the lowest target critic and the policy's next action."""
        following, critics = minibatch.next_observation, self.target_network
        action, log_prob = self.policy.network.distribution(following).sample_with_log_prob()
        value = self.reward_unit * critics(critics.encoder(following), action).amin(0)
        return minibatch.reward + minibatch.discount * (value - self.temperature * log_prob)

    @property
    def temperature(self) -> Tensor:
        """The weight of the entropy, in the env's unit."""
        return self.reward_unit * self.policy.network.log_temperature.detach().exp()

    @property
    def target_entropy(self) -> float:
        chosen = self.objective.target_entropy
        return -self.policy.actions.width if chosen is None else chosen

    def parameter_groups(self) -> list[dict[str, Any]]:
        network = self.policy.network
        return [
            {"name": "critic", "params": network.critic_weights()},
            {"name": "temperature", "params": [network.log_temperature]},
        ]

    def set_exploration(self) -> dict[str, float]:
        self.policy.network.is_uniform.fill_(self.plays_at_random)
        return {}
