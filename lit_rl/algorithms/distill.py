"""Distillation: a student acts, and learns what its teacher would have done (Ross et al., 2011)."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDictBase

from lit_rl.algorithms.base import Algorithm, Past
from lit_rl.algorithms.bc import Demonstrated, cloning_loss
from lit_rl.algorithms.refusals import check_sequences
from lit_rl.algorithms.rollout import Rollout
from lit_rl.algorithms.settings import NormalizeObservations
from lit_rl.algorithms.teachers import RunTeacher, check_teacher, open_teacher
from lit_rl.data.base import BatchSource
from lit_rl.envs.spaces.actions import ActionCodec
from lit_rl.envs.spaces.agents import Agents
from lit_rl.envs.spaces.observations import ObservationCodec
from lit_rl.envs.spaces.parts import part_name
from lit_rl.networks.readers import Tensors
from lit_rl.networks.settings import ActorCriticSettings
from lit_rl.optim.compilation.compiler import Compile
from lit_rl.optim.settings import Optimizer
from lit_rl.utils.config_values import as_count
from lit_rl.utils.errors import InputError
from lit_rl.utils.notices import log


class Distill(Algorithm):
    """Distillation, with PPO's networks. Override `loss` to change what it minimises.

    Args:
        teacher: A run, a checkpoint, or a function from an observation to an action. The student
            does not read `network.critic_only`: by default a run's parts, if that leaves any.
        lr: The learning rate, before its schedule.
        hidden_sizes: Widths of the hidden layers.
        rollout_steps: Steps that each env takes for one batch.
        minibatch_size: Samples in one gradient step, on each rank.
        epochs: Passes over each batch.
        normalize: What is scaled by running statistics.
        optimizer: The optimiser, and the schedule of its learning rate.
        network: The shape of the network, or your own class.
        compile: `auto` compiles the update where that is safe and pays; true always tries.
    """

    has_all_keys = skips_reset_steps = True
    minibatch_size: int
    trains_critic = False
    _teacher_only: Sequence[str] = ()  # what stands in for an empty `network.critic_only`

    def __init__(
        self,
        *,
        teacher: Any = None,
        lr: float = 1e-3,
        hidden_sizes: Sequence[int] = (64, 64),
        rollout_steps: int = 64,
        minibatch_size: int = 256,
        epochs: int = 4,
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
        check_teacher(teacher)
        self.teacher, self.epochs = teacher, as_count("model.epochs", epochs)
        self.minibatch_size = as_count("model.minibatch_size", minibatch_size)
        check_sequences(self)

    def loss(self, minibatch: Demonstrated) -> Tensors:
        return cloning_loss(self.policy, minibatch)

    def training_step(self, batch: TensorDictBase, batch_idx: int) -> dict[str, Any]:
        labels = self._teacher.label(batch, self.episode_state)
        for columns in self.policy.actions.bounded_columns:  # the env sees no more than this
            labels[..., columns].clamp_(-1, 1)
        self.update_normalizers(batch)
        rollout = Rollout(batch.clone(recurse=False).set("action", labels), self.policy)
        minibatches = [rollout.minibatches(self.minibatch_size) for _ in range(self.epochs)]
        self.optimize(Demonstrated(rollout.observation, rollout.action), torch.cat(minibatches))
        return {"metrics": self.collect_metrics()}

    def planned_updates(self, batches: int, batch_size: int, ranks: int) -> int:
        return batches * self.epochs * math.ceil(batch_size / self.minibatch_size)

    def open_inputs(self, envs: Any) -> None:
        if isinstance(envs.observation_space, Agents):
            raise InputError("Distill is for an env with one agent")
        codec = ObservationCodec(envs.observation_space, ActionCodec(envs.action_space))
        self._teacher = open_teacher(self.teacher, codec, self.network.critic_only)
        self._teacher_only = self._teacher.privileged

    def _resolved_network(self) -> Any:
        settings = super()._resolved_network()
        return replace(settings, critic_only=settings.critic_only or list(self._teacher_only))

    def constructor_arguments(self) -> dict[str, Any]:
        """They name the student's parts, so that it loads where its teacher is not."""
        arguments = super().constructor_arguments()
        if isinstance(network := arguments.get("network", {}), dict) and self._teacher_only:
            arguments["network"] = network | {"critic_only": self._resolved_network().critic_only}
        return arguments

    def begin_fit(self, data: BatchSource, seed: int, past: Past) -> None:
        super().begin_fit(data, seed, past)
        self._teacher.start(self.policy, data, (past.saved or {}).get("teacher"))
        if isinstance(self._teacher, RunTeacher) and not (self.env_steps or self.is_pretrained):
            self._teacher.share_action_range(self.policy)
        codec = self.policy.observations
        names = ", ".join(map(part_name, codec.for_actor.parts))
        hint = " That is every key. To hide one, give --model.network.critic_only=[KEY]."
        log.info(
            f"The student reads {names}.{hint * (len(codec.parts) > 1 and not codec.critic_keys)}"
        )

    def rank_state(self) -> dict[str, Any]:
        return super().rank_state() | {"teacher": self._teacher.checksum}
