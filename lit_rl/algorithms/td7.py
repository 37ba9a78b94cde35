"""TD7: TD3 with learnt state-action embeddings and loss-adjusted replay (Fujimoto et al., 2023)."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from gymnasium import Space
from tensordict import TensorDictBase
from torch import Tensor, nn

from lit_rl.algorithms.losses import huber
from lit_rl.algorithms.off_policy import OffPolicy, Transitions
from lit_rl.algorithms.replay_settings import (
    ActionNoise,
    LossAdjustedReplay,
    SoftOptimizer,
    Target,
    TD7Objective,
)
from lit_rl.algorithms.settings import NormalizeObservations
from lit_rl.envs.spaces.actions import ActionCodec
from lit_rl.envs.spaces.agents import Agents
from lit_rl.networks.readers import Tensors
from lit_rl.networks.settings import NetworkSettings
from lit_rl.networks.td7 import TD7Network
from lit_rl.optim.compilation.compiler import Compile
from lit_rl.policy.policy import Policy
from lit_rl.utils.config_values import as_group
from lit_rl.utils.errors import InputError


class TD7(OffPolicy):
    """TD7 for bounded Box actions. Override `loss` to change what it minimises.

    Args:
        lr: The learning rate, before its schedule.
        gamma: The discount.
        hidden_sizes: Widths of the hidden layers. The first is also that of the embeddings.
        buffer_size: Observations in each rank's replay buffer.
        batch_size: Transitions in one gradient step, on each rank.
        learning_starts: Env steps of random play before the first update.
        rollout_steps: Steps that each env takes for one batch; null for 256 steps of them all.
        updates_per_step: Gradient steps for each env step of one rank.
        objective: The loss.
        exploration: How actions are perturbed in training.
        replay: How transitions are kept and drawn.
        target: How the target networks and the fixed embeddings are updated.
        normalize: What is scaled by running statistics.
        optimizer: The optimiser, and the schedule of its learning rate.
        network: The shape of the networks, or your subclass of `lit_rl.TD7Network`.
        compile: `auto` compiles the update where that is safe and pays; true always tries.
    """

    has_all_keys = True
    default_network = TD7Network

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
        objective: TD7Objective = TD7Objective(),
        exploration: ActionNoise = ActionNoise(),
        replay: LossAdjustedReplay = LossAdjustedReplay(),
        target: Target = Target(),
        normalize: NormalizeObservations = NormalizeObservations(),
        optimizer: SoftOptimizer = SoftOptimizer(),
        network: NetworkSettings = NetworkSettings(),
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
            exploration=as_group("exploration", ActionNoise, exploration),  # type: ignore[arg-type]
            replay=as_group("replay", LossAdjustedReplay, replay),
            target=as_group("target", Target, target),  # type: ignore[arg-type]
            normalize=normalize,
            optimizer=optimizer,
            network=network,
            compile=compile,
        )
        self.objective = as_group("objective", TD7Objective, objective)

    def build_policy(self, observation_space: Space, action_space: Space) -> Policy:
        if not isinstance(action_space, Agents):  # the base class refuses multi-agent envs
            ActionCodec(action_space).check_only_bounded("TD7")
        policy = super().build_policy(observation_space, action_space)
        if not isinstance(policy.network.module, TD7Network):
            raise InputError(
                "For TD7, model.network.class_path must be a subclass of lit_rl.TD7Network. "
                "To change how observations are read, set model.network.encoders."
            )
        if policy.memory_width:
            raise InputError("TD7 takes no network with `next_memory`. Use SAC.")
        return policy

    def build_modules(self) -> None:
        network = self.policy.network
        self.make_target(network.embeddings, into=network.fixed_embeddings)
        self.target_embeddings = self.make_target(network.fixed_embeddings)
        self.target_actor = self.make_target(network.actor_layers)
        self.target_critics = self.make_target(network.critics)
        self.value_range = ValueRange()
        self.target_range = self.make_target(self.value_range)

    def loss(self, minibatch: Transitions) -> Tensors:
        """A sum of losses. Each affects only its own weights, so they share a backward pass."""
        network, observation, action = self.policy.network, minibatch.observation, minibatch.action
        embeddings, fixed, critics = network.embeddings, network.fixed_embeddings, network.critics
        with torch.no_grad():
            next_z = embeddings(minibatch.next_observation)
        embedding_loss = (embeddings.predict(embeddings(observation), action) - next_z).square()

        z, features = fixed(observation), critics.encoder(observation)
        value, unit = critics(features, action, z, fixed.predict(z, action)), self.reward_unit
        error = value - self.value_range.note(self.target_value(minibatch) / unit)
        # Without importance weights, the Huber loss offsets the priorities.
        delta = 1.0 if self.replay.prioritized and not self.replay.beta_end else None
        losses = {
            "embedding_loss": embedding_loss.mean(),
            "value_loss": (minibatch.weight * huber(error, delta).sum(0)).mean(),
        }
        if "main" in self.updating:
            chosen = network.actor_layers(observation, z)
            with self.frozen(critics):
                chosen_value = critics(features.detach(), chosen, z, fixed.predict(z, chosen))
            losses["policy_loss"] = -chosen_value.mean()
            if coef := self.bc_coef:
                scale = coef * chosen_value.detach().abs().mean()
                losses["bc_loss"] = scale * (chosen - action).square().mean()
        return {
            "loss": torch.stack(list(losses.values())).sum(),
            **losses,
            "q_mean": unit * value.mean(),
            "td_error": unit * error.abs().mean(),
            # Below an error of 1 the Huber loss is quadratic, and needs uniform sampling.
            "priority": error.abs().amax(0).clamp(min=1),
        }

    @torch.no_grad()
    def target_value(self, minibatch: Transitions) -> Tensor:
        """The TD target, from the lowest target critic and the target actor's noisy action."""
        following, objective = minibatch.next_observation, self.objective
        embeddings, critics = self.target_embeddings, self.target_critics
        z = embeddings(following)
        noise = torch.randn_like(minibatch.action) * objective.target_noise
        noise = noise.clamp(-objective.noise_clip, objective.noise_clip)
        action = (self.target_actor(following, z) + noise).clamp(-1, 1)
        value = critics(critics.encoder(following), action, z, embeddings.predict(z, action))
        value = self.reward_unit * self.target_range.clamp(value.amin(0))
        return minibatch.reward + minibatch.discount * value

    @property
    def bc_coef(self) -> float:
        chosen = self.objective.bc_coef
        return 0.1 * self.is_offline if chosen is None else chosen

    def parameter_groups(self) -> list[dict[str, Any]]:
        network = self.policy.network
        return [
            {"name": "critic", "params": network.critics.parameters()},
            {"name": "embedding", "params": network.embeddings.parameters()},
        ]

    def groups_to_update(self, number: int) -> Collection[str] | None:
        return ["critic", "embedding"] if number % self.objective.actor_every else None

    def training_step(self, batch: TensorDictBase, batch_idx: int) -> dict[str, Any]:
        outputs = super().training_step(batch, batch_idx)
        if self.trainer.world_size > 1:
            for extents in (self.value_range.extents, self.target_range.extents):
                extents.copy_(torch.as_tensor(self.all_gather(extents)).amax(0))
        return outputs


class ValueRange(nn.Module):
    """The range of the TD targets so far, in `reward_unit`. Values outside it are extrapolation."""

    extents: Tensor  # [-minimum, maximum]

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("extents", torch.zeros(2))

    def note(self, values: Tensor) -> Tensor:
        """Widen the range to hold these values, and return them. A NaN leaves it as it is."""
        self.extents.copy_(self.extents.fmax(torch.stack([-values.amin(), values.amax()])))
        return values

    def clamp(self, values: Tensor) -> Tensor:
        return values.clamp(-self.extents[0], self.extents[1])
