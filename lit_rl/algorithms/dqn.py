"""Deep Q-learning (Mnih et al., 2015), with double targets (van Hasselt et al., 2016)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lit_rl.algorithms.losses import huber, quantile_loss, quantile_loss_about_mean
from lit_rl.algorithms.off_policy import OffPolicy, Transitions
from lit_rl.algorithms.replay_settings import QObjective, SoftOptimizer, Target
from lit_rl.algorithms.settings import NormalizeObservations
from lit_rl.data.replay.settings import Replay
from lit_rl.networks.distributions import ILLEGAL
from lit_rl.networks.readers import Tensors
from lit_rl.networks.settings import QSettings
from lit_rl.optim.compilation.compiler import Compile
from lit_rl.utils.config_values import as_group
from lit_rl.utils.errors import InputError, check_range
from lit_rl.utils.notices import log
from lit_rl.utils.schedules import ramp


class DQN(OffPolicy):
    """Deep Q-learning for discrete actions. Override `loss` to change what it minimises.

    Args:
        lr: The learning rate, before its schedule.
        gamma: The discount.
        hidden_sizes: Widths of the hidden layers.
        buffer_size: Observations in each rank's replay buffer.
        batch_size: Transitions in one gradient step, on each rank.
        learning_starts: Env steps of random play before the first update.
        rollout_steps: Steps that each env takes for one batch; null for 256 steps of them all.
        updates_per_step: Gradient steps for each env step of one rank.
        epsilon_start: The chance of a random action at the first step.
        epsilon_end: The chance of a random action after the linear decay.
        epsilon_steps: The env steps that the decay takes; null for a fifth of `total_steps`.
        objective: The loss.
        replay: How transitions are kept and drawn.
        target: How the target network is updated.
        normalize: What is scaled by running statistics.
        optimizer: The optimiser, and the schedule of its learning rate.
        network: The shape of the network, or your own class.
        compile: `auto` compiles the update where that is safe and pays; true always tries.
    """

    has_all_keys = True
    takes_datasets = False  # it would overestimate actions that the dataset lacks

    def __init__(
        self,
        *,
        lr: float = 5e-4,
        gamma: float = 0.99,
        hidden_sizes: Sequence[int] = (128, 128),
        buffer_size: int = 100_000,
        batch_size: int = 64,
        learning_starts: int = 1000,
        rollout_steps: int | None = None,
        updates_per_step: float = 0.25,
        epsilon_start: float = 1.0,
        epsilon_end: float = 0.02,
        epsilon_steps: int | None = None,
        objective: QObjective = QObjective(),
        replay: Replay = Replay(),
        target: Target = Target(),
        normalize: NormalizeObservations = NormalizeObservations(),
        optimizer: SoftOptimizer = SoftOptimizer(),
        network: QSettings = QSettings(),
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
            target=as_group("target", Target, target),  # type: ignore[arg-type]
            normalize=normalize,
            optimizer=optimizer,
            network=as_group("network", QSettings, network),
            compile=compile,
        )
        check_range("model.epsilon_start", epsilon_start, at_least=0, at_most=1)
        check_range("model.epsilon_end", epsilon_end, at_least=0, at_most=1)
        check_range("model.epsilon_steps", epsilon_steps, at_least=1)
        self.epsilon_start, self.epsilon_end = epsilon_start, epsilon_end
        self.epsilon_steps = epsilon_steps
        self.objective = as_group("objective", QObjective, objective)
        kind, has_quantiles = type(self), self.network.quantiles is not None
        is_target_changed = kind.target_value is not DQN.target_value
        if has_quantiles and is_target_changed and kind.target_quantiles is DQN.target_quantiles:
            raise InputError(
                f"With model.network.quantiles, {kind.__name__} must override target_quantiles, "
                "as it does target_value"
            )

    def build_modules(self) -> None:
        self.target_network = self.make_target(self.policy.network)
        if self.is_pretrained and self.epsilon_start == 1:
            log.warning(
                "model.epsilon_start is 1, so the policy from init_from will play at random at "
                "first. Lower it to fill the buffer with that policy's play."
            )

    def loss(self, minibatch: Transitions) -> Tensors:
        q, delta = self.policy.network(minibatch.observation), self.objective.huber_delta
        value, unit = q.of(minibatch.action), self.reward_unit
        if not self.network.quantiles:
            error = value - self.target_value(minibatch)
            losses = huber(error / unit, delta)
        else:
            target = self.target_quantiles(minibatch)
            error = value - target.mean(1)
            pair = q.quantiles_of(minibatch.action) / unit, target / unit
            losses = quantile_loss(*pair, delta) if delta else quantile_loss_about_mean(*pair)
        return {
            "loss": (minibatch.weight * losses).mean(),
            "q_mean": value.mean(),
            "td_error": error.abs().mean(),
            "priority": error.abs() / unit,
        }

    @torch.no_grad()
    def target_value(self, minibatch: Transitions) -> Tensor:
        """The rewards, plus the discounted value of the best legal action after them."""
        following, action = self._best_next(minibatch)
        best = following.of(action)
        # Don't bootstrap if no next action is legal, as after some truncations.
        return minibatch.reward + minibatch.discount * torch.where(best > ILLEGAL, best, 0)

    @torch.no_grad()
    def target_quantiles(self, minibatch: Transitions) -> Tensor:
        """As `target_value`, with each of that action's quantiles [samples, quantiles]."""
        following, action = self._best_next(minibatch)
        discount = minibatch.discount * (following.of(action) > ILLEGAL)
        return minibatch.reward[:, None] + discount[:, None] * following.quantiles_of(action)

    def _best_next(self, minibatch: Transitions) -> tuple[Any, Tensor]:
        """The target network's values of the next observation, and the action to take there."""
        following = self.target_network(minibatch.next_observation)
        double = self.objective.double
        chooser = self.policy.network(minibatch.next_observation) if double else following
        return following, chooser.mode()

    def set_exploration(self) -> dict[str, float]:
        steps = self.epsilon_steps or max(1, self.run_clock.budget("set model.epsilon_steps") // 5)
        epsilon = ramp(self.epsilon_start, self.epsilon_end, self.env_steps, steps)
        if self.plays_at_random:
            epsilon = 1.0
        self.policy.network.epsilon.fill_(epsilon)
        return {"epsilon": epsilon}
