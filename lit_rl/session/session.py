"""One fit of an algorithm: building it, its bookkeeping at each batch, saving and restoring it."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning import Callback
from lightning.pytorch.callbacks import WeightAveraging

from lit_rl.callbacks.base import Row, RunCallback, publish
from lit_rl.callbacks.counters import Counters
from lit_rl.callbacks.divergence import Divergence
from lit_rl.callbacks.evaluation import Evaluation
from lit_rl.compilation.compiler import Compiler
from lit_rl.data.base import BatchSource
from lit_rl.errors import InputError
from lit_rl.loop import internals
from lit_rl.networks.cost import multiply_adds
from lit_rl.networks.custom import CustomNetwork
from lit_rl.notices import log
from lit_rl.policy.fingerprint import layers_of
from lit_rl.processes import ranks
from lit_rl.processes.cores import set_threads, useful_threads
from lit_rl.processes.signals import StopSignals
from lit_rl.replay.experience import Experience
from lit_rl.runs.checkpoint import packed
from lit_rl.seeding import Stream, spawn_seed
from lit_rl.session import refusals, state, weights
from lit_rl.session.actor import Actor
from lit_rl.session.compiling import obstacle_to_compiling
from lit_rl.session.footprint import check_fits
from lit_rl.session.learner import Learner
from lit_rl.session.monitors import Monitors
from lit_rl.spaces.observations import MASK
from lit_rl.update.averaging import average_over_ranks
from lit_rl.update.rates import Rates
from lit_rl.update.saving import OptimizerSaver
from lit_rl.update.update import Update

# Changing torch's number of threads takes time. For a shorter rollout, acting keeps the update's.
_LEAST_STEPS_FOR_OWN_THREADS = 8


class Session(RunCallback):
    """The first callback. All that must happen is here, and not in hooks of the module.

    A subclass says where the budget, the seed and a checkpoint to resume come from.
    """

    numbers_batches_across_epochs = False
    seed: int
    cores: int
    epoch_steps: int  # env steps in an epoch; 0 for an epoch with each row
    config: dict[str, Any]

    def __init__(self, evaluation: Evaluation | None) -> None:
        self.evaluation, self.signals = evaluation, StopSignals()
        self.stop_signal: int | None = None  # the one that all ranks have agreed to stop for
        self.stopped_early = False
        self.unclaimed_state: dict[str, Any] = {}  # of callbacks that a resume left out
        self._undo: tuple[int, BatchSource] | None = None

    def around(self, others: list[Callback]) -> list[Callback]:
        """The order matters: each callback sees what the earlier ones added to the row."""
        evaluation = [self.evaluation] if self.evaluation else []
        return [self, Counters(), Divergence(), *evaluation, *others, _AfterOthers(self)]

    # For a subclass.

    def plan(self) -> None:
        """Set `seed`, `cores`, `epoch_steps`, `config`, and the clock's budget and cadence."""
        raise NotImplementedError

    def is_finished(self) -> bool:
        raise NotImplementedError

    def checkpoint_to_resume(self, path: Any) -> dict[str, Any] | None:
        raise NotImplementedError

    def replay_folder(self) -> Path | None:
        return None

    def obstacle_to_resuming_episodes(self) -> str | None:
        return None

    # The start.

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        refusals.check_setup(trainer, pl_module)
        internals.install(trainer, self)
        trainer.num_sanity_val_steps = 0  # the evaluation envs are opened and checked instead
        self.module: Learner = pl_module
        self.data: BatchSource = trainer.datamodule
        self._undo = torch.get_num_threads(), self.data
        self._resumed: dict[str, Any] | None = None
        self._row: Row = {}
        self._is_collecting = self.clock.finished = self.stopped_early = False
        self.stop_signal, self._scheduled_epochs = None, trainer.current_epoch
        self.batch_size = self.data.num_envs * self.module.rollout_steps  # of one rank
        self.plan()
        self.data.open(self.seed, trainer.global_rank, self.cores)
        check_fits(self.module, self.data, self.data.num_envs, trainer.num_devices)
        weights.build(self.module, self.data, self.seed)
        self.module.episode_state = self.data.episode_state
        self.monitors = Monitors(trainer, self.clock)
        if isinstance(network := self.module.policy.network, CustomNetwork):
            network.announce()
        if self.evaluation is not None:
            self.evaluation.connect(self.snapshot, self.signals)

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
        absent = {key: states.pop(key) for key in states.keys() - present}
        # Evaluation follows from keys of the config, whose changes are announced.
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
        self._saver, self._rates = OptimizerSaver(pl_module), Rates(pl_module)
        if self.is_finished():
            self.clock.finished = trainer.should_stop = True
            return
        if columns := self.monitors.evaluation_columns():
            if not (self.clock.eval_every and self.data.has_envs and self.evaluation):
                raise InputError(f"{columns[0]} is monitored, but nothing is evaluated")
            self.evaluation.keep_in_step(columns[0])
        self._start_update(pl_module)
        self._start_collecting()

    def restore_optimizers(self, checkpoint: dict[str, Any] | None) -> None:
        if checkpoint is None or self._resumed is None:
            return
        training, self._resumed = checkpoint["training"], None
        if self._saver.restore(checkpoint):
            self._rates.left_at = training["schedulers_left_at"]
        if (columns := training.get("unscheduled_epoch")) is not None:
            self._rates.step_schedulers("epoch", self.clock.epochs, columns.get)
        if training["precision"]:
            self.trainer.precision_plugin.load_state_dict(training["precision"])
        self.trainer.precision_plugin.on_load_checkpoint(checkpoint)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        weights.check_loadable(self.module.policy)
        self._layers: dict[str, str] | None = layers_of(self.module.policy)
        self.module.set_exploration()
        internals.set_logged_step(trainer, self.clock.env_steps)
        if self.module.reuses_data and self.module.learning_starts >= self.clock.total_steps:
            log.warning("Nothing will be learnt: total_steps ends before model.learning_starts.")

    def _start_update(self, pl_module: Any) -> None:
        module, trainer = self.module, self.trainer
        size, updates = module.minibatch_size or self.batch_size, self.planned_length()[1]
        obstacle = obstacle_to_compiling(module, self.data, trainer, updates, size)
        forced = module.compile_mode is True
        module.compiler = Compiler(obstacle, forced, module.device, self.clock, self.signals)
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
        if module.rollout_steps >= _LEAST_STEPS_FOR_OWN_THREADS:
            threads = useful_threads(multiply_adds(module.policy) * data.num_envs, self.cores)
        actor = Actor(module.policy, module.compiler, data.num_envs)
        data.connect(module.policy, actor.for_batch, module.rollout_steps, threads)
        if module.reuses_data and (self._resumed or not hasattr(module, "experience")):
            seed = spawn_seed(self.seed, Stream.REPLAY, data.rank, clock.env_steps)
            buffer = module.replay, module.buffer_size, module.gamma, module.policy.observations
            module.experience = Experience(*buffer, data.stacked_frames, seed)
            clock.filling_since = clock.filling_since if self._resumed else clock.env_steps
        self._is_collecting = True
        if self._resumed is None:
            data.start_episodes(clock.env_steps)
            return
        saved, world_size = self._resumed["training"]["ranks"], self.trainer.world_size
        obstacle = self.obstacle_to_resuming_episodes()
        if obstacle := obstacle or state.restore_episodes(data, saved, world_size, module.device):
            data.start_episodes(clock.env_steps)
        if reason := ranks.first_of(obstacle):
            log.warning(f"This resume is not exact: episodes restart, because {reason}.")
        mine = saved[data.rank] if data.rank < len(saved) else {}
        module.row_tally.load_state_dict(mine.get("tally", {}))
        if module.reuses_data:
            state.restore_replay(module, mine.get("replay"), self.replay_folder())

    # Each batch.

    def batches_in_epoch(self) -> int:
        steps, every = self.clock.env_steps, self.epoch_steps or self.module.steps_per_row
        end = min((steps // every + 1) * every, self.clock.total_steps)
        return max(1, math.ceil((end - steps) / (self.batch_size * self.trainer.world_size)))

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        clock, self._row = self.clock, {}
        self._batch_end = clock.steps_before_batch = clock.env_steps
        masked = self.data.has_envs and MASK in batch and not batch[MASK].all()
        for steps, met_a_mask in ranks.gather((batch.numel(), masked)):
            self._batch_end += steps
            if met_a_mask:
                self.module.policy.masked = True
        self._rates.follow(self.module.lr)
        self._rates.set_factor(self.module.optimizer_settings.lr_factor(clock, self._batch_end))
        self._counts_before = trainer.global_step, clock.attempted_updates
        set_threads(self._update_threads)

    def count_batch(self) -> None:
        """After the other callbacks' `on_train_batch_start`, which see the count before it."""
        self.clock.env_steps = self._batch_end
        internals.set_logged_step(self.trainer, self._batch_end)
        if self._layers is not None:  # a hook may have swapped a layer since they were checked
            weights.check_same_layers(self.module.policy, self._layers)
            self._layers = None

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        module, clock = self.module, self.clock
        steps = trainer.global_step - self._counts_before[0]
        if "loss" in outputs and not (steps or module.reuses_data):
            raise InputError(
                "training_step returned a loss, but took no update. Call self.optimize."
            )
        # Those that the user's code took itself, by Lightning's optimizer.step().
        clock.updates += steps - (clock.attempted_updates - self._counts_before[1])
        module.update_normalizers(batch)
        if steps and trainer.world_size > 1 and module.policy.train_mode:
            average_over_ranks(x for x in pl_module.buffers() if x.is_floating_point())
        module.set_exploration()
        self._row = outputs.setdefault("metrics", {})
        clock.finished = self.is_finished()
        clock.ends_epoch = (
            clock.finished or clock.crossed(self.epoch_steps) or trainer.is_last_batch
        )
        on_cadence = clock.crossed(module.steps_per_row) or clock.crossed(clock.eval_every)
        clock.row_due = bool(self._row) or clock.ends_epoch or on_cadence
        clock.ends_epoch |= clock.row_due and not self.epoch_steps
        clock.epochs += clock.ends_epoch
        if clock.row_due:
            self.on_row(self._row)

    def on_row(self, row: Row) -> None:
        own = dict(row)
        row.clear()  # so that the algorithm's usual columns come first
        row.update(self.module.row_metrics() | own)

    def end_batch(self) -> bool:
        """After every `on_train_batch_end`. Returns whether the epoch ends here."""
        if self.clock.row_due:
            publish(self.trainer, self._row)
        return self.clock.ends_epoch

    def end_epoch(self) -> None:
        """After `on_train_epoch_end`, but before that of the monitoring callbacks."""
        value_of = partial(self.monitors.value_of, row=self._row)
        self._rates.step_schedulers("epoch", self.trainer.current_epoch + 1, value_of)
        self._scheduled_epochs = self.clock.epochs

    def can_monitor(self, callback: Callback) -> bool:
        return self.monitors.is_ready(callback, self._row)

    def between_batches(self) -> None:
        """After all of Lightning's hooks, so that a checkpoint here misses nothing that they do."""
        self.monitors.save_periodic_checkpoints(self._counts_before[0])
        self.agree_on_stopping()
        for callback in self.trainer.callbacks:
            if isinstance(callback, RunCallback):
                callback.after_hooks(self._row)

    def agree_on_stopping(self) -> None:
        trainer = self.trainer
        asked, signals = zip(
            *ranks.gather((trainer.should_stop, self.signals.received)), strict=True
        )
        self.stop_signal = next(filter(None, signals), None)
        trainer.should_stop = any(asked) or any(signals)

    def _step_schedulers(self) -> None:
        step, limit = self.trainer.global_step, self.trainer.max_steps
        if limit == -1 or step < limit:  # the last batch may pass the end of a schedule
            self._rates.step_schedulers("step", step, self.trainer.callback_metrics.get)

    # Saving, and the end.

    def snapshot(self) -> dict[str, Any]:
        return state.snapshot(self.module, self.config)

    def complete_checkpoint(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        checkpoint = state.with_policy(self.module, self.config, checkpoint)
        if "optimizer_states" in checkpoint and hasattr(self, "_saver"):
            checkpoint["callbacks"] = self.unclaimed_state | checkpoint["callbacks"]
            checkpoint["training"] = {
                "clock": self.clock.state_dict(),
                "optimizers": self._saver.describe(),
                "schedulers_left_at": list(self._rates.left_at),
                "precision": self.trainer.precision_plugin.state_dict(),
                "ranks": state.rank_states(self.module, self.data) if self._is_collecting else [],
                "stopped_early": self.stopped_early,
            }
            if self._scheduled_epochs < self.clock.epochs:  # a save at an epoch's last batch
                checkpoint["training"]["unscheduled_epoch"] = self.monitors.scheduler_columns()
        return packed(checkpoint)

    def close(self) -> None:
        if self._undo is None:
            return
        (threads, data), self._undo, self._is_collecting = self._undo, None, False
        set_threads(threads)
        data.close()
        if hasattr(self.module, "experience"):
            self.module.experience.save_to(None)


class _AfterOthers(Callback):
    def __init__(self, session: Session) -> None:
        self._session = session

    def on_train_batch_start(self, *_: Any) -> None:
        self._session.count_batch()

    def on_train_end(self, *_: Any) -> None:
        module = self._session.module
        module.set_exploration()  # WeightAveraging has averaged its buffers too
        clock = module.run_clock
        if clock.finished and clock.env_steps and not (clock.updates or module.reuses_data):
            log.warning("Nothing was learnt: training_step never called self.optimize.")
