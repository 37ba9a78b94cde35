"""The start of a fit: opening the envs, building the learner, and restoring both."""

import math
from contextlib import ExitStack
from functools import partial
from os import PathLike
from typing import Any

import torch
from lightning.pytorch.callbacks import WeightAveraging

from lit_rl.algorithms import weights
from lit_rl.data.base import BatchSource
from lit_rl.data.replay.experience import LATEST, device_of_replay
from lit_rl.networks.cost import multiply_adds
from lit_rl.networks.custom import CustomNetwork
from lit_rl.optim.compilation.compiler import Compiler
from lit_rl.optim.compiled_actor import Actor
from lit_rl.optim.rates import Rates
from lit_rl.optim.saving import OptimizerSaver
from lit_rl.optim.update import Update
from lit_rl.policy.fingerprint import module_types
from lit_rl.trainer import refusals, state, task
from lit_rl.trainer.callbacks.base import RunCallback
from lit_rl.trainer.callbacks.counters import Counters
from lit_rl.trainer.callbacks.evaluation import Evaluation
from lit_rl.trainer.compiling import obstacle_to_compiling
from lit_rl.trainer.filling import load_demonstrations, new_experience
from lit_rl.trainer.footprint import check_fits
from lit_rl.trainer.learner import Learner
from lit_rl.trainer.monitors import Monitors
from lit_rl.trainer.runs.changes import Changes, check_ranks_agree
from lit_rl.utils import internals
from lit_rl.utils.errors import InputError
from lit_rl.utils.notices import log
from lit_rl.utils.process_state import standard_defaults
from lit_rl.utils.processes import ranks
from lit_rl.utils.processes.cores import set_threads, useful_threads
from lit_rl.utils.processes.signals import StopSignals
from lit_rl.utils.random_state import callers_generators_kept
from lit_rl.utils.seeding import Stream, spawn_seed
from lit_rl.utils.transfers import CPU

# Changing torch's thread count takes time, so a shorter rollout keeps the update's thread count.
_MIN_STEPS_TO_SWITCH_THREADS = 8
_OF_THE_EPISODES = (*task.OF_THE_ENVS, "data.num_envs", "data.collector")


class SessionStart(RunCallback):
    """The first half of `Session`: what it builds or restores before training, and releases after.

    A subclass says where the budget, the seed and a checkpoint to resume come from.
    """

    numbers_batches_across_epochs = False
    seed: int
    cores: int
    epoch_steps: int  # env steps in an epoch; 0 to end an epoch at each logged row
    config: dict[str, Any]

    def __init__(self, evaluation: Evaluation | None) -> None:
        self.evaluation, self.signals = evaluation, StopSignals()
        self.stop_signal: int | None = None  # the one that all ranks have agreed to stop for
        self.stopped_early = False
        self.unclaimed_state: dict[str, Any] = {}  # of callbacks that a resume left out
        self._undo, self._counters = ExitStack(), Counters()

    # For a subclass.

    def plan(self) -> None:
        """Set `seed`, `cores`, `epoch_steps`, `config`, the step budget and the eval interval."""
        raise NotImplementedError

    def is_finished(self) -> bool:
        raise NotImplementedError

    def checkpoint_to_resume(self, path: Any) -> dict[str, Any] | None:
        raise NotImplementedError

    def replay_folder(self) -> PathLike | None:
        return None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        refusals.check_setup(trainer, pl_module)
        if stage == "fit" and (
            torch.is_inference_mode_enabled() or torch.is_autocast_enabled("cpu")
        ):
            raise InputError("Call fit outside inference_mode and autocast. See trainer.precision.")
        trainer.num_sanity_val_steps = 0  # the evaluation envs are opened and checked instead
        self.module: Learner = pl_module
        self.data: BatchSource = trainer.datamodule
        self._undo = undo = ExitStack()
        undo.callback(self._close_data)
        undo.callback(set_threads, torch.get_num_threads())
        self._resumed: dict[str, Any] | None = None
        self._is_collecting = self.clock.finished = self.stopped_early = False
        self.stop_signal, self._scheduled_epochs = None, trainer.current_epoch
        self.batch_size = self.data.num_envs * self.module.rollout_steps  # of one rank
        self.plan()
        check_ranks_agree(ranks.gather(self.config))
        undo.enter_context(callers_generators_kept(trainer.strategy.root_device))
        refusals.check_source(self.module, self.data)
        self.module.is_offline = self.data.is_offline
        self.data.open(self.seed, trainer.global_rank, self.cores, trainer.strategy.root_device)
        self.fingerprints = self.data.fingerprints()
        self.changes: Changes = {}  # since the checkpoint that is resumed
        if torch.get_default_dtype() != torch.float32:
            pl_module.float()  # for layers that its constructor made
        # The envs keep the global defaults that the user's script set.
        undo.enter_context(standard_defaults())
        refusals.check_reset_steps(self.module, self.data)
        check_fits(self.module, self.data, self.data.num_envs, trainer.num_devices)
        weights.build(self.module, self.data, self.seed)
        self.module.is_fitting = True
        undo.callback(setattr, self.module, "is_fitting", False)
        self.module.episode_state = self.data.episode_state
        self.monitors = Monitors(trainer, self.clock)
        if isinstance(network := self.module.policy.learners[0].network, CustomNetwork):
            network.announce()
        if self.evaluation is not None:
            self.evaluation.connect(self.snapshot, self.signals)

    def origin(self) -> dict[str, Any]:
        """The entries of a checkpoint that say which run and task it is of."""
        return {"config": self.config, "fingerprints": self.fingerprints}

    def note_changes_since(self, origin: dict[str, Any]) -> None:
        """All ranks take the first one's, since only its config is saved."""
        self.changes = ranks.on_first(lambda: task.changes_between(origin, self.origin()))

    def meet_another_task(self) -> None:
        """Forget the returns of the old one, which would mislead the means and the scales."""
        self._counters.forget_episodes()
        for policy in self.module.policy.learners:
            policy.reward_scale.expect_another_task()

    def restore_module(self, checkpoint: dict[str, Any]) -> None:
        weights.restore(self.module, checkpoint)
        if self.trainer.state.fn != "fit":
            return
        if "training" not in checkpoint:
            raise InputError("That checkpoint holds only weights. Use load_from_checkpoint.")
        self._resumed = checkpoint
        self.clock.load_state_dict(checkpoint["training"]["clock"])
        internals.set_progress(self.trainer, checkpoint["global_step"], self.clock.epochs)
        self._scheduled_epochs = self.clock.epochs
        present, states = {x.state_key for x in self.trainer.callbacks}, checkpoint["callbacks"]
        if task.change_of_task(self.changes, task.OF_THE_ENVS):
            states.pop("HealthChecks", None)  # they would compare returns across the change
        absent = {key: states.pop(key) for key in states.keys() - present}
        # Evaluation is set by config keys, whose changes are already reported.
        self.unclaimed_state = {k: x for k, x in absent.items() if not k.endswith("Evaluation")}
        for key in self.unclaimed_state if not self.is_finished() else []:
            log.warning(f"{key} is not among the callbacks this time. Its state is kept.")

    def planned_length(self) -> tuple[float, float]:
        """The epochs and the updates of the whole run."""
        if math.isinf(total := self.clock.total_steps):
            return math.inf, math.inf
        world_size = self.trainer.world_size
        batches = math.ceil(total / (self.batch_size * world_size))
        epochs = min(batches, math.ceil(total / (self.epoch_steps or self.module.steps_per_row)))
        return epochs, self.module.planned_updates(batches, self.batch_size, world_size)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        refusals.check_optimizers(trainer)
        refusals.check_optimizer_keys(pl_module)
        refusals.warn_of_unused_keys(pl_module)
        refusals.check_layers(trainer, pl_module)
        self._saver, self._rates = OptimizerSaver(pl_module), Rates(pl_module)
        if self.data.has_reset_steps:  # autoreset steps don't count, so the run outlasts its plan
            epochs, updates = self.planned_length()
            self._rates.last_counts = {"epoch": epochs - 1, "step": updates - 1}
        if self.is_finished():
            self.clock.finished = trainer.should_stop = True
            return
        # A run that began with such wrappers has no other way to go on.
        if self.data.has_envs and (
            self._resumed is None or task.change_of_task(self.changes, task.OF_THE_ENVS)
        ):
            self.data.envs.check_statistics()
        if columns := self.monitors.evaluation_columns():
            if not (self.clock.eval_every and self.data.has_envs and self.evaluation):
                raise InputError(f"{columns[0]} is monitored, but nothing is evaluated")
            self.evaluation.wait_for_results(columns[0])
        self._start_update(pl_module)
        self._start_collecting()

    def restore_optimizers(self, checkpoint: dict[str, Any] | None) -> None:
        if checkpoint is None or self._resumed is None:
            return
        training, self._resumed = checkpoint["training"], None
        if self._saver.restore(checkpoint):
            self._rates.left_at = training["schedulers_left_at"]
        self.module.restore_changes(training["changed_settings"])
        if "lr" in self.module.changed_settings.keys() & training["changed_settings"].keys():
            self._rates.last_lr = training["followed_lr"]
        if (columns := training.get("unscheduled_epoch")) is not None:
            self._rates.step_schedulers("epoch", self.clock.epochs, columns.get)
        if training["precision"]:
            self.trainer.precision_plugin.load_state_dict(training["precision"])
        self.trainer.precision_plugin.on_load_checkpoint(checkpoint)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        weights.check_loadable(self.module.policy)
        self._layers: dict[str, str] | None = module_types(self.module.policy)
        self.module.set_exploration()
        internals.set_logged_step(trainer, self.clock.env_steps)
        if self.module.reuses_data and self.module.learning_starts >= self.clock.total_steps:
            log.warning("Nothing will be learnt: total_steps ends before model.learning_starts.")
        if (steps := self.data.steps_in_a_pass) > self.clock.total_steps:
            log.warning(
                f"total_steps ends before the dataset's {steps:,} steps have been read once."
            )

    def _start_update(self, pl_module: Any) -> None:
        module, trainer = self.module, self.trainer
        size, updates = module.minibatch_size or self.batch_size, self.planned_length()[1]
        obstacle = obstacle_to_compiling(module, self.data, trainer, updates, size)
        padded = {k: x for y in module.policy.learners for k, x in y.observations.padded.items()}
        module.compiler = Compiler(
            obstacle, module.compile_mode, module.device, self.clock, self.signals, padded
        )
        groups = {x["name"]: list(x["params"]) for x in module.parameter_groups()}
        module.update = Update(
            pl_module, groups, module.target_pairs(), module.compiler, self.clock
        )
        self._update_threads = useful_threads(multiply_adds(module.policy) * size, self.cores)
        # Lightning's "step" is an update, and one of our batches holds many.
        if self._rates.steps_with_updates:
            module.update.after_each.append(self._step_schedulers)
        for callback in trainer.callbacks:
            if isinstance(callback, WeightAveraging):
                average = partial(callback.on_train_batch_end, trainer, pl_module, {}, None, 0)
                module.update.after_each.append(average)

    def _start_collecting(self) -> None:
        module, data, clock = self.module, self.data, self.clock
        threads = self._update_threads
        if module.rollout_steps >= _MIN_STEPS_TO_SWITCH_THREADS:
            threads = useful_threads(multiply_adds(module.policy) * data.num_envs, self.cores)
        saved = self._resumed["training"]["ranks"] if self._resumed else []
        if saved and saved[0]["data"] is not None:
            data.restore_envs(saved[data.rank % len(saved)]["data"])
        replay_device = (
            device_of_replay(module.replay, data.device, module.device)
            if module.reuses_data
            else CPU
        )
        is_uploaded_raw = replay_device.type != "cpu" or module.compiler.uses_cuda_graphs
        for policy in module.policy.learners:
            policy.normalizers.keep_on(module.device if is_uploaded_raw else data.device)
        actor = Actor(module.policy, module.compiler, data.num_envs)
        data.connect(module.policy, actor.for_batch, module.rollout_steps, threads)
        keeps_replay = module.reuses_data and self._start_replay(replay_device)
        self._is_collecting = True
        if self._resumed is None:
            data.start_episodes(clock.env_steps)
            return
        if task.change_of_task(self.changes, task.OF_THE_ENVS):
            self.meet_another_task()
        changed = (f"{key} changed" for key in self.changes if key.startswith(_OF_THE_EPISODES))
        world_size, obstacle = self.trainer.world_size, next(changed, None)
        if obstacle := obstacle or state.restore_episodes(data, saved, world_size, module.device):
            data.start_episodes(clock.env_steps)
        if reason := ranks.first_of(obstacle):
            log.warning(f"This resume is not exact: episodes restart, because {reason}.")
        mine = saved[data.rank] if data.rank < len(saved) else {}
        module.row_tally.load_state_dict(mine.get("tally", {}))
        if keeps_replay:
            state.restore_replay(module, mine.get("replay"), self.replay_folder())
        else:
            data.episode_state.pop(LATEST, None)

    def _start_replay(self, device: torch.device) -> bool:
        """Give the module a buffer and its demonstrations. Return whether earlier steps stay."""
        module, data, clock = self.module, self.data, self.clock
        earlier = self._resumed
        if earlier is None and hasattr(module, "experience"):  # from an earlier fit of this model
            self.note_changes_since(earlier := module.experience.origin)
        shown = data.open_demonstrations()
        self.fingerprints = data.fingerprints()
        keeps = earlier is not None and task.keeps_replay(
            earlier, self.origin(), self.changes, data.keep_replay
        )
        if self._resumed or not keeps:
            seed = spawn_seed(self.seed, Stream.REPLAY, data.rank, clock.env_steps)
            module.experience = new_experience(module, data, seed, device)
        if not keeps:
            clock.filling_since = clock.env_steps
        module.experience.origin = self.origin()
        load_demonstrations(module, data, shown, self._resumed is None and clock.env_steps == 0)
        return keeps

    def _step_schedulers(self) -> None:
        step, limit = self.trainer.global_step, self.trainer.max_steps
        if limit == -1 or step < limit:  # the last batch may pass the end of a schedule
            self._rates.step_schedulers("step", step, self.trainer.callback_metrics.get)

    def snapshot(self) -> dict[str, Any]:
        return state.snapshot(self.module, self.origin())

    def close(self) -> None:
        self._is_collecting = False
        self._undo.close()

    def _close_data(self) -> None:
        self.data.close()
        if hasattr(self.module, "policy"):  # Lightning moves the rest of the module back
            for policy in self.module.policy.learners:
                policy.normalizers.keep_on(CPU)
        if hasattr(self.module, "experience"):
            self.module.experience.save_to(None)
