"""The base of every algorithm: a LightningModule with a policy and a way to optimise a loss."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from lightning.pytorch.callbacks import BaseFinetuning
from tensordict import TensorDictBase
from torch import Tensor

from lit_rl.algorithms import changes, refusals, weights
from lit_rl.algorithms.agent_groups import build_policies, idle_parameter_groups
from lit_rl.algorithms.arguments import KeepsArguments, declares_all_keys, keys_of
from lit_rl.algorithms.diagnostics import OBSERVATIONS_A_ROW, MeanMetrics, step_statistics
from lit_rl.algorithms.footprint import check_fits
from lit_rl.algorithms.module import RLModule
from lit_rl.algorithms.rollout import raw_observations, real_steps, select_valid
from lit_rl.algorithms.settings import NormalizeObservations
from lit_rl.data.base import BatchSource
from lit_rl.envs.spaces.agents import Agents
from lit_rl.networks.memory import NEXT_MEMORY
from lit_rl.networks.observation_encoder import ObservationEncoder
from lit_rl.networks.readers import Tensors
from lit_rl.networks.settings import ActorCriticSettings, NetworkSettings
from lit_rl.optim.compilation.compiler import Compile, Compiler
from lit_rl.optim.layout import MAIN
from lit_rl.optim.settings import Optimizer
from lit_rl.optim.terms import Terms
from lit_rl.optim.update import Update
from lit_rl.policy.compatibility import saved_layouts
from lit_rl.policy.policy import Policy
from lit_rl.utils.clock import Clock
from lit_rl.utils.config_values import as_count, as_group
from lit_rl.utils.errors import InputError, check_choice, check_range
from lit_rl.utils.transfers import CPU, upload
from lit_rl.utils.trees import tree_leaves

# The methods that run between two of a batch's calls to `optimize`.
_AROUND_UPDATES = ("training_step", "optimize", "improve", "estimate", "learn")


class Past(NamedTuple):
    """What an earlier launch or fit has left for this one."""

    saved: dict[str, Any] | None = None  # on a resume, this rank's `rank_state`, or {} if it is new
    keeps_steps: bool = False  # whether the steps that were stored are still of the task
    folder: PathLike | None = None  # where they were saved


class Algorithm(RLModule, KeepsArguments):
    """An on-policy algorithm. A subclass writes `training_step` and `loss`.

    `training_step` gets one collected batch, turns it into samples and passes them to `optimize`.
    It may return `{"metrics": {...}}`, with further columns for the batch's row. Lightning's other
    hooks are empty here, so an override need not call `super()`.

    Args:
        lr: The learning rate, before its schedule.
        gamma: The discount.
        hidden_sizes: Widths of the hidden layers.
        rollout_steps: Steps that each env takes for one batch.
        normalize: What is scaled by running statistics.
        optimizer: The optimiser, and the schedule of its learning rate.
        network: The shape of the network, or your own class.
        compile: `auto` compiles the update where that is safe and pays; true always tries.
    """

    has_all_keys = True
    default_network: ClassVar[type | None] = None  # used where `network.class_path` is not set
    skips_reset_steps = False  # whether it leaves autoreset steps out of the loss
    supports_multi_agent = False  # whether it supports multi-agent envs
    takes_datasets = needs_dataset = False  # whether it can, or must, learn from `data.dataset`
    trains_critic = True  # if not, a run that starts from its weights first warms up a critic
    is_offline = False  # whether this fit learns from a dataset alone
    is_pretrained = False  # set by `init_from`
    is_fitting = False  # from when a fit has read the settings, to its end
    is_off_policy = False
    needs_sequences = False  # whether it samples them from replay even without memory
    info_keys: Sequence[str] = ()  # the numbers of `info` that it wants for each step
    log_interval = 1  # env steps between two rows of metrics
    minibatch_size: int | None = None  # for estimates of cost; None for a whole batch
    used_optimizer_keys = False  # whether our `configure_optimizers` has run
    policy: Any  # a `Policy` or, with many agents, `Policies`
    built_from: Sequence[Mapping[str, Any]] = ()  # descriptions of the policies that it loads
    update: Update
    compiler: Compiler
    updating: frozenset[str]  # the parameter groups that the current update steps
    episode_state: Tensors  # per-rank state of the episodes in progress; cleared on a restart

    def __init__(
        self,
        *,
        lr: float = 3e-4,
        gamma: float = 0.99,
        hidden_sizes: Sequence[int] = (64, 64),
        rollout_steps: int = 128,
        normalize: NormalizeObservations = NormalizeObservations(),
        optimizer: Optimizer = Optimizer(),
        network: ActorCriticSettings = ActorCriticSettings(),
        compile: Compile = "auto",
    ) -> None:
        super().__init__()
        check_range("model.lr", lr, above=0)
        check_range("model.gamma", gamma, at_least=0, at_most=1)
        rollout_steps = as_count("model.rollout_steps", rollout_steps)
        for size in hidden_sizes:
            check_range("model.hidden_sizes", size, at_least=1, at_most=16_384)
        check_choice("model.compile", compile, (True, False, "auto", "cuda_graphs"))
        self.lr, self.gamma, self.hidden_sizes = lr, gamma, hidden_sizes
        self.rollout_steps, self.compile_mode = rollout_steps, compile
        self.normalize: Any = as_group("normalize", NormalizeObservations, normalize)
        self.optimizer: Any = as_group("optimizer", Optimizer, optimizer)
        self.network: Any = as_group("network", ActorCriticSettings, network, NetworkSettings)
        self.run_clock, self.mean_metrics = Clock(), MeanMetrics()
        self._uncounted: list[Terms] = []
        self._step_statistics: dict[str, float] = {}
        self.normalized_at = 0  # the env step of the normalisers' last update
        # By key, the configured and the present value of each setting that changed in mid-run.
        self.changed_settings: dict[str, list[Any]] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        is_built = "policy" in vars(self).get("_modules", ())
        if changes.is_setting(self, name):
            if is_built or (isinstance(value, dict) and name in vars(self)):
                return changes.assign(self, name, value)
        elif self.is_fitting and declares_all_keys(type(self)):  # a subclass may read any other
            changes.refuse_misplaced(self, name)
        return super().__setattr__(name, value)

    @property
    def env_steps(self) -> int:
        """Summed over ranks. In `training_step`, they include its batch."""
        return self.run_clock.env_steps

    @property
    def updates(self) -> int:
        return self.run_clock.updates

    @property
    def skipped_updates(self) -> int:
        return self.run_clock.skipped_updates

    @property
    def all_info_keys(self) -> list[str]:
        """A subclass's `info_keys`, and those that the settings need."""
        return sorted({*self.info_keys, *self._limited_keys()})

    def _limited_keys(self) -> Collection[str]:
        return ()

    # What a subclass writes.

    def loss(self, minibatch: Any) -> Tensors:
        """Tensors to log, by name. The one named `loss` is minimised."""
        raise InputError(f"{type(self).__name__} needs a method loss(self, minibatch)")

    def build_modules(self) -> None:
        """Make any layers whose sizes depend on the env. `policy` exists by now."""

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Parameter groups besides "main", in torch's format and each with a `name`.

        Each is clipped by its own norm, may have its own `lr`, and can be stepped alone.
        """
        return []

    def planned_updates(self, batches: int, batch_size: int, ranks: int) -> int:
        """The updates that a run of this many batches takes. `batch_size` is one rank's."""
        return batches

    # What a subclass calls.

    def optimize(
        self,
        samples: Any,
        minibatches: Tensor | None = None,
        *,
        loss: Callable[[Any], Tensors] | None = None,
        groups: Collection[str] | None = None,
    ) -> Mapping[str, np.ndarray]:
        """Take an update on each minibatch, and log the mean of each term of the loss.

        Args:
            samples: A dict, named tuple or TensorDict of tensors with one row a sample.
            minibatches: Indices into them [updates, size]; by default one update on them all.
            loss: A method to minimise in place of `loss`.
            groups: The names of the parameter groups to step; by default all.

        Returns:
            Each term of the loss, and `grad_norm`, as an array with one row an update. On a
            device, reading one waits for the updates.
        """
        if minibatches is None:
            minibatches = torch.arange(len(tree_leaves(samples)[0]), device=self.device)[None]
        minibatches = upload(minibatches, self.device)
        names = [groups] if isinstance(groups, str) else groups
        if names is None:
            names = self.update.group_names - idle_parameter_groups(self.policy)
        self.updating = frozenset(names)
        limit, taus = self.optimizer.max_grad_norm, self._taus(len(minibatches))
        with self.policy.learning():
            try:
                terms = self.update.steps(
                    loss or self.loss, samples, minibatches, limit, taus, self.updating
                )
            except KeyError as error:
                if error.args != (NEXT_MEMORY,):
                    raise
                raise InputError("In a loss, call network.with_memory on an observation") from error
        self._uncounted.append(terms)
        if terms.table.is_cpu:
            self.count_updates()
        return terms

    def update_normalizers(self, batch: TensorDictBase) -> None:
        """Update the normalisers, once per batch. By default this runs after `training_step`."""
        if self.normalized_at != self.env_steps:
            self.normalized_at = self.env_steps
            # Measure while the normalisers still have the statistics that the update used.
            is_first = self.policy.normalizers.is_new
            if not (self.is_off_policy or is_first):
                self._step_statistics = self._measure(batch)
            policy = self.policy.current
            wants_examples = self.run_clock.has_doubled or not policy.examples
            if policy.normalizers or wants_examples:
                real = real_steps(batch)
                seen = {key: select_valid(real, x) for key, x in raw_observations(batch).items()}
            if policy.normalizers:
                policy.normalizers.update(seen, self.episode_state, self._shares_statistics())
            if wants_examples:
                policy.keep_examples(seen)
            if is_first and not self.is_off_policy:
                self._step_statistics = self._measure(batch)

    def make_encoder(self) -> ObservationEncoder:
        """A new module that turns a normalised observation into features [batch, its `width`]."""
        codec, encoders = self.policy.observations, self.network.encoders
        return ObservationEncoder(codec, encoders, self.normalize.observations)

    # What the session calls, in this order. It also calls `planned_updates` and `settings`.

    def steps_per_env_in_batch(self, num_envs: int) -> int:
        """The length of a batch."""
        return self.rollout_steps

    def build_for_fit(self, data: BatchSource, seed: int, copies: int = 1) -> None:
        """Refuse what can't work on these open envs, and make the networks for their spaces."""
        self.is_offline, self.episode_state = data.is_offline, data.episode_state
        self.open_inputs(data)
        check_fits(self, data, data.num_envs, copies)
        weights.build(self, data, seed)
        refusals.check_built(self, data)

    def begin_fit(self, data: BatchSource, seed: int, past: Past) -> None:
        """Get ready for the first batch of a fit. All ranks call this together."""
        declared = keys_of(type(self))[0]  # type: ignore[arg-type]
        self.update.is_interleaved |= any(
            getattr(type(self), name, None) is not getattr(declared, name, None)
            for name in _AROUND_UPDATES
        )
        self.mean_metrics.load_state_dict((past.saved or {}).get("tally", {}))
        self._keep_normalizers_on(self.device if self.compiler.uses_cuda_graphs else data.device)

    def finish_batch(self, batch: TensorDictBase) -> None:
        """Do what must follow `training_step`, whoever wrote that."""
        self.count_updates()
        self.update_normalizers(batch)
        self.set_exploration()

    def collect_metrics(self) -> dict[str, float]:
        """The algorithm's columns for a row, over all ranks."""
        self.count_updates()
        return self.take_step_statistics() | self.mean_metrics.take()

    def rank_state(self) -> dict[str, Any]:
        """What differs between ranks, and so is not in `state_dict`. `begin_fit` gets it."""
        return {"tally": self.mean_metrics.state_dict(), "replay": None}

    def end_fit(self) -> None:
        """Called however the fit ends."""
        self.is_fitting = False
        if hasattr(self, "policy"):  # Lightning moves the rest of the module back
            self._keep_normalizers_on(CPU)

    # The rest is for the package's own algorithms.

    def open_inputs(self, envs: Any) -> None:
        """Open the files and functions that the settings name. Loading a checkpoint never does."""

    def _resolved_network(self) -> Any:
        """The group `network`, with what it leaves to the algorithm filled in."""
        if not isinstance(network := self.network, NetworkSettings):
            raise InputError("self.network holds settings. Keep a layer under another name.")
        if network.class_path is None and self.default_network is not None:
            return replace(network, class_path=self.default_network)
        return network

    def build_policy(self, observation_space: Space, action_space: Space) -> Any:
        network, normalize = self._resolved_network(), self.normalize
        scaling = normalize.observations, normalize.clip, normalize.min_std

        def build(observed: Space, actions: Space, settings: NetworkSettings) -> Policy:
            layouts = saved_layouts(self.built_from, observed)
            return Policy(observed, actions, self.hidden_sizes, settings, *scaling, layouts)

        if not isinstance(observation_space, Agents):
            return build(observation_space, action_space, network)
        if not self.supports_multi_agent:
            raise InputError(
                f"The env has many agents, which {type(self).__name__} can't train. "
                "Use PPO, or a subclass of it that changes only the loss."
            )
        return build_policies(observation_space, network, build)

    def build_extras(self) -> None:
        """Apart from `build_modules`, which a subclass overrides without calling its base's."""

    def target_pairs(self) -> list[tuple[Tensor, Tensor]]:
        """The (target, source) pairs of tensors for Polyak updates, in the order of updating."""
        return []

    def set_exploration(self) -> dict[str, float]:
        """Set the exploration parameters for the current `env_steps`, and return those to log."""
        return {}

    def unused_keys(self) -> dict[str, str]:
        """The `GROUP.KEY` settings that the others leave without effect, each with the reason."""
        unused: dict[str, str] = {}
        if getattr(self.network, "memory", True) is None:
            unused["network.memory_size"] = "without model.network.memory"
        if getattr(getattr(self, "exploration", None), "bonus", None) == 0:
            unused["exploration.bonus_steps"] = "without model.exploration.bonus"
        if refusals.sequence_length(self) == 1:
            unused["network.sequence_length"] = "without a network that has memory"
        objective = getattr(self, "objective", None)
        finals = (getattr(objective, f"final_{x}", None) for x in ("clip", "entropy_coef"))
        if self.optimizer.final_lr_factor == 1 and all(x is None for x in finals):
            keys = "optimizer.decay", "optimizer.decay_steps"
            unused |= dict.fromkeys(keys, "while model.optimizer.final_lr_factor is 1")
        if hasattr(self, "policy"):  # the spaces are known
            learners, settings = self.policy.learners, vars(self.network)
            has_candidates = any(x.observations.has_candidates for x in learners)
            if "log_std_init" in settings and not any(x.actions.continuous for x in learners):
                unused["network.log_std_init"] = "without Box actions"
            if "candidate_width" in settings and not has_candidates:
                unused["network.candidate_width"] = "unless the observation has legal_actions"
        return unused

    def count_updates(self) -> None:
        """Count the latest updates and tally their loss terms. This synchronises with a GPU."""
        rounds, self._uncounted = self._uncounted, []
        Terms.download_all(rounds)
        for terms in rounds:
            self.update.count_skipped(terms.arrays())
            self.mean_metrics.add(terms.arrays())

    def configure_optimizers(self) -> Any:
        groups = [group | {"params": list(group["params"])} for group in self.parameter_groups()]
        apart = {weight for group in groups for weight in group["params"]}
        apart |= {target for target, _ in self.target_pairs()}
        others = [weight for weight in self.parameters() if weight not in apart]
        groups.insert(0, {"params": others, "name": MAIN} if groups else {"params": others})
        # Include frozen weights, which may be unfrozen later. BaseFinetuning adds those itself.
        if any(isinstance(x, BaseFinetuning) for x in self.trainer.callbacks):  # type: ignore[attr-defined]
            groups = [x | {"params": [y for y in x["params"] if y.requires_grad]} for x in groups]
        self.used_optimizer_keys = True
        # Fused Adam unscales fp16 gradients inside its step, so hooks would see them scaled.
        may_fuse = self.trainer.precision != "16-mixed" or self.compile_mode == "cuda_graphs"
        return self.optimizer.build([x for x in groups if x["params"]], self.lr, may_fuse)

    def _keep_normalizers_on(self, device: torch.device) -> None:
        for policy in self.policy.learners:
            policy.normalizers.keep_on(device)

    def take_step_statistics(self) -> dict[str, float]:
        statistics, self._step_statistics = self._step_statistics, {}
        return statistics

    def _measure(self, batch: TensorDictBase) -> dict[str, float]:
        real, stride = real_steps(batch), math.ceil(batch.numel() / OBSERVATIONS_A_ROW)
        observations = {key: item[::stride] for key, item in raw_observations(batch).items()}
        action, reward = batch["action"].flatten(0, 1), batch["next", "reward"].flatten()
        return step_statistics(self.policy, observations, action, select_valid(real, reward))

    def _shares_statistics(self) -> bool:
        """Whether the ranks merge their normalisers' statistics at this batch."""
        return True

    def _taus(self, updates: int) -> list[float]:
        return [0.0] * updates
