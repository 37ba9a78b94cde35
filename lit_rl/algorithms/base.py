"""What the trainer and its callbacks need from an algorithm."""

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from lightning import LightningModule
from tensordict import TensorDictBase

from lit_rl.algorithms.actor import Actor
from lit_rl.algorithms.compiler import Compile, Compiler
from lit_rl.algorithms.footprint import check_network_fits, multiply_adds
from lit_rl.algorithms.settings import NormalizeObservations, Optimizer
from lit_rl.algorithms.update import Update
from lit_rl.cadence import crossed
from lit_rl.config_values import as_data, path_of
from lit_rl.errors import InputError, check_range
from lit_rl.networks.readers import Tensors
from lit_rl.networks.settings import NetworkSettings
from lit_rl.policy.compatibility import check_spaces
from lit_rl.policy.policy import Policy
from lit_rl.processes import ranks
from lit_rl.processes.cores import set_threads, torch_threads, useful_threads
from lit_rl.runs.folder import Run
from lit_rl.seeding import Stream, spawn_seed
from lit_rl.spaces.observations import MASK
from lit_rl.spaces.parts import Arrays

if TYPE_CHECKING:
    from lit_rl.training.trainer import Trainer


class WeightGroup(NamedTuple):
    """Weights with a learning rate and clipping of their own: in effect, a separate Adam."""

    weights: list[torch.nn.Parameter]
    lr: float


class Algorithm(LightningModule):
    """Owns a policy, its optimiser and the step counters.

    One `training_step` is one collected batch, and returns `{"metrics": row}`. An empty row is
    not logged. A subclass keeps each constructor argument in an attribute of the same name.
    """

    trainer: "Trainer"  # type: ignore[override]
    reuses_data = False  # whether it goes on learning from earlier batches
    loss_methods: tuple[str, ...] = ("loss",)  # those that a compiled step holds
    policy: Policy
    update: Update
    minibatch_size: int
    normalize: NormalizeObservations
    optimizer: Optimizer
    network: NetworkSettings

    def __init__(
        self,
        lr: float,
        gamma: float,
        hidden_sizes: Sequence[int],
        rollout_steps: int,
        compile: Compile,
    ) -> None:
        super().__init__()
        check_range("model.lr", lr, above=0)
        check_range("model.gamma", gamma, at_least=0, at_most=1)
        check_range("model.rollout_steps", rollout_steps, at_least=1)
        for size in hidden_sizes:
            check_range("model.hidden_sizes", size, at_least=1, at_most=16_384)
        self.automatic_optimization = False
        self.lr, self.gamma, self.hidden_sizes = lr, gamma, hidden_sizes
        self.rollout_steps, self.compile_mode = rollout_steps, compile
        self.env_steps = self.steps_before_batch = 0  # summed over ranks
        self.updates = self.skipped_updates = 0
        self.eager_because: str | None = None  # why compiling was passed over; a resume keeps it
        self.unfinished_run: Run | None = None  # where another Trainer takes this model up again
        self.episode_state: Tensors = {}  # this rank's; dropped when its episodes restart

    def build_policy(self, observation_space: Space, action_space: Space) -> Policy:
        scaling = self.normalize.observations, self.normalize.clip
        return Policy(observation_space, action_space, self.hidden_sizes, self.network, *scaling)

    def loss(self, minibatch: Any) -> Tensors:
        """Scalars to log. The one named `loss` is minimised."""
        raise NotImplementedError

    def planned_updates(self) -> float:
        """About how many gradient steps the budget holds. By default, one a batch."""
        batch_size = self.trainer.world_size * self.trainer.data.num_envs * self.rollout_steps
        return self.trainer.total_steps / batch_size

    def separate_groups(self) -> list[WeightGroup]:
        """Weights that are not stepped and clipped together with the rest."""
        return []

    def target_weights(self) -> dict[torch.nn.Parameter, torch.nn.Parameter]:
        """For each weight that has one, its lagging copy."""
        return {}

    def weight_groups(self) -> list[WeightGroup]:
        """All other weights, at `lr`, and then the separate groups."""
        groups = self.separate_groups()
        taken = {weight for group in groups for weight in group.weights}
        others = [item for item in self.parameters() if item.requires_grad and item not in taken]
        return [WeightGroup(others, self.lr), *groups]

    def settings(self) -> dict[str, Any]:
        """The `model` section of the run's config."""
        values = vars(self) | {"compile": self.compile_mode}
        kinds = [kind for kind in type(self).__mro__ if issubclass(kind, Algorithm)]
        names = [name for kind in kinds for name in inspect.signature(kind).parameters]
        path = path_of(self)
        return {
            "class_path": f"lit_rl.{type(self).__name__}" if path.startswith("lit_rl.") else path,
            "init_args": as_data({name: values[name] for name in names if name in values}),
        }

    def progress(self) -> dict[str, Any]:
        """What a checkpoint keeps, beside the weights."""
        names = ("env_steps", "updates", "skipped_updates", "eager_because")
        return {name: getattr(self, name) for name in names}

    def load_progress(self, saved: dict[str, Any]) -> None:
        for name in self.progress():
            if name not in saved:
                raise InputError(f"The checkpoint has no {name}. Start a new run with init_from.")
            setattr(self, name, saved[name])

    def rank_state(self) -> dict[str, Any]:
        """What a checkpoint keeps of each rank, and what outlasts a restart of its episodes."""
        return {}

    def load_rank_state(self, saved: dict[str, Any] | None) -> None:
        """All ranks call this together. One that is new to the run gets None."""

    def after_last_checkpoint(self) -> None:
        """Called once a new `last.ckpt` is safely on disk."""

    def close(self) -> None:
        """Release what is held. Called however the fit ends."""

    def row_is_due(self, every: int) -> bool:
        """At this cadence in env steps, with each evaluation, and at the end."""
        steps, trainer = (self.steps_before_batch, self.env_steps), self.trainer
        return crossed(every, *steps) or crossed(trainer.eval_every, *steps) or trainer.finished

    def non_finite_weight(self) -> str | None:
        return next(
            (n for n, weight in self.named_parameters() if not weight.isfinite().all()), None
        )

    def check_memory(self, envs: Any, num_envs: int, copies: int = 1) -> int:
        """Refuse settings that can't fit on this machine, or else return the bytes a rank needs."""
        return check_network_fits(self, envs, num_envs, copies)

    def setup(self, stage: str) -> None:
        data = self.trainer.data
        spaces = data.observation_space, data.action_space
        self.check_memory(data, data.num_envs, self.trainer.num_devices)
        if hasattr(self, "policy"):  # fitted before: carry on
            check_spaces(self.policy, data)
            return
        with torch.random.fork_rng(devices=[]), torch_threads(1):
            torch.manual_seed(spawn_seed(self.trainer.seed, Stream.WEIGHTS))
            self.policy = self.build_policy(*spaces).eval()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # Fused Adam unscales fp16 gradients inside its step, which is too late for clipping.
        fused = self.trainer.precision != "16-mixed" or None
        groups = [{"params": weights, "lr": lr} for weights, lr in self.weight_groups()]
        return torch.optim.Adam(groups, eps=self.optimizer.eps, fused=fused)

    def on_fit_start(self) -> None:
        self.compiler, self.update = Compiler(self), Update(self)
        self._actor = Actor(self.policy, self.compiler, self.trainer.data.num_envs)

    def actor(self, observations: Arrays) -> Callable[[Arrays], np.ndarray]:
        """The function that chooses one batch's actions, given its first observations."""
        return self._actor.for_batch(observations)

    def on_train_batch_start(self, batch: TensorDictBase, batch_idx: int) -> None:
        first_step = self.steps_before_batch = self.env_steps
        masked = self.trainer.data.has_envs and MASK in batch and not batch[MASK].all()
        for steps, met_a_mask in ranks.gather((batch.numel(), masked)):
            self.env_steps += steps
            self.policy.masked |= met_a_mask
        factor = self.optimizer.lr_factor(first_step, self.env_steps, self.trainer.total_steps)
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor
        set_threads(self.threads_for(self.minibatch_size))

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.update.clip_gradients()  # Lightning has unscaled them by now

    def log(self, *args: Any, **kwargs: Any) -> None:
        """Adds to the batch's row. Lightning itself would log it against optimiser steps."""
        kwargs["logger"] = False
        super().log(*args, **kwargs)

    def threads_for(self, samples: int) -> int:
        """Torch threads that pay for a forward pass over this many samples."""
        return useful_threads(self.work_a_sample * samples, self.trainer.cores)

    @cached_property
    def work_a_sample(self) -> int:
        return multiply_adds(self.policy)
