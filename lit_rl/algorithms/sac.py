"""Soft actor-critic, with a tuned temperature (Haarnoja et al., 2018)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lit_rl.algorithms.base import WeightGroup
from lit_rl.algorithms.compiler import Compile
from lit_rl.algorithms.off_policy import OffPolicy, Transitions
from lit_rl.algorithms.replay_settings import Replay, SoftObjective, SoftOptimizer, SoftTarget
from lit_rl.algorithms.settings import NormalizeObservations
from lit_rl.config_values import as_group
from lit_rl.networks.readers import Tensors
from lit_rl.networks.settings import SoftSettings


class SAC(OffPolicy):
    """Soft actor-critic for bounded Box actions. Override `loss` to change what it minimises.

    Args:
        lr: Adam's learning rate, before its schedule.
        gamma: The discount.
        hidden_sizes: Widths of the hidden layers, in the actor and in each critic.
        buffer_size: Observations in each rank's replay buffer.
        batch_size: Transitions in one gradient step, on each rank.
        learning_starts: Env steps of random play before the first update.
        rollout_steps: Steps that each env takes between rounds of updates.
        updates_per_step: Gradient steps for each env step of one rank.
        objective: The loss.
        replay: How transitions are kept and drawn.
        target: How the target critics follow.
        normalize: What is scaled by running statistics.
        optimizer: Adam, and the schedule of its learning rate.
        network: The shape of the networks.
        compile: `auto` compiles an update with no code of yours, if that pays; true always tries.
    """

    def __init__(
        self,
        *,
        lr: float = 3e-4,
        gamma: float = 0.99,
        hidden_sizes: Sequence[int] = (256, 256),
        buffer_size: int = 1_000_000,
        batch_size: int = 256,
        learning_starts: int = 1000,
        rollout_steps: int = 1,
        updates_per_step: float = 1.0,
        objective: SoftObjective = SoftObjective(),
        replay: Replay = Replay(),
        target: SoftTarget = SoftTarget(),
        normalize: NormalizeObservations = NormalizeObservations(),
        optimizer: SoftOptimizer = SoftOptimizer(),
        network: SoftSettings = SoftSettings(),
        compile: Compile = "auto",
    ) -> None:
        replaying = buffer_size, batch_size, learning_starts, updates_per_step
        super().__init__(lr, gamma, hidden_sizes, rollout_steps, compile, *replaying)
        self.objective = as_group("objective", SoftObjective, objective)
        self.replay = as_group("replay", Replay, replay)
        self.target = as_group("target", SoftTarget, target)
        self.normalize = as_group("normalize", NormalizeObservations, normalize)
        self.optimizer = as_group("optimizer", SoftOptimizer, optimizer)
        self.network = as_group("network", SoftSettings, network)

    def followed(self) -> nn.Module:
        return self.policy.network.critics

    def loss(self, minibatch: Transitions) -> Tensors:
        """The sum of three losses. Each reaches only its own weights, so one backward pass does."""
        network, critics = self.policy.network, self.policy.network.critics
        features = critics.encoder(minibatch.observation)
        value = critics(features, minibatch.action)
        error = value - self.target_value(minibatch)
        critic_loss = (minibatch.weight * error.square().sum(0)).mean()

        action, log_prob = network.distribution(minibatch.observation).sample_with_log_prob()
        worth = torch.minimum(*critics(features, action, frozen=True))
        policy_loss = (self.temperature * log_prob - worth).mean()

        entropy = -log_prob.detach().mean()
        temperature_loss = network.log_temperature * (entropy - self.target_entropy)
        return {
            "loss": critic_loss + policy_loss + temperature_loss,
            "value_loss": critic_loss,
            "policy_loss": policy_loss,
            "temperature_loss": temperature_loss,
            "temperature": self.temperature,
            "entropy": entropy,
            "q_mean": value.mean(),
            "td_error": error.abs().mean(),
            "priority": error.abs().mean(0),
        }

    @torch.no_grad()
    def target_value(self, minibatch: Transitions) -> Tensor:
        """The rewards, plus the discounted lower value and entropy of the policy's next action."""
        following, critics = minibatch.next_observation, self.target_network
        action, log_prob = self.policy.network.distribution(following).sample_with_log_prob()
        value = critics(critics.encoder(following), action).amin(0)
        return minibatch.reward + minibatch.discount * (value - self.temperature * log_prob)

    @property
    def temperature(self) -> Tensor:
        return self.policy.network.log_temperature.detach().exp()

    @property
    def target_entropy(self) -> float:
        chosen = self.objective.target_entropy
        return -self.policy.actions.width if chosen is None else chosen

    def separate_groups(self) -> list[WeightGroup]:
        critics = [weight for weight in self.followed().parameters() if weight.requires_grad]
        temperature = [self.policy.network.log_temperature]
        return [WeightGroup(critics, self.lr), WeightGroup(temperature, self.lr)]

    def set_exploration(self) -> dict[str, float]:
        self.policy.network.is_uniform.fill_(self.plays_at_random)
        return {}
