"""One fit of an algorithm, in the order in which it happens: set-up, each batch, and the end."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from lightning import Callback
from lightning.pytorch.callbacks import WeightAveraging

from lit_rl.algorithms import weights
from lit_rl.algorithms.base import Algorithm
from lit_rl.algorithms.refusals import check_source, warn_of_unused_keys
from lit_rl.data.base import BatchSource
from lit_rl.networks.cost import multiply_adds
from lit_rl.networks.custom import CustomNetwork
from lit_rl.optim.averaging import average_over_ranks
from lit_rl.optim.compilation.compiler import Compiler
from lit_rl.optim.compiled_actor import Actor
from lit_rl.optim.rates import Rates
from lit_rl.optim.update import Update
from lit_rl.policy.fingerprint import module_types
from lit_rl.trainer import refusals
from lit_rl.trainer.callbacks.base import Row, RunCallback, publish
from lit_rl.trainer.callbacks.counters import Counters
from lit_rl.trainer.callbacks.divergence import Divergence
from lit_rl.trainer.callbacks.evaluation import Evaluation
from lit_rl.trainer.callbacks.observations import ObservationNotices
from lit_rl.trainer.compiling import fallback_reason
from lit_rl.trainer.monitors import Monitors
from lit_rl.trainer.plan import Plan
from lit_rl.trainer.runs.changes import check_ranks_agree
from lit_rl.trainer.state import RunState
from lit_rl.utils import internals
from lit_rl.utils.errors import InputError, first_line
from lit_rl.utils.notices import log
from lit_rl.utils.process_state import standard_defaults
from lit_rl.utils.processes import ranks
from lit_rl.utils.processes.cores import set_threads, useful_threads
from lit_rl.utils.processes.signals import StopSignals
from lit_rl.utils.random_state import callers_generators_kept

# Changing torch's thread count takes time, so a shorter rollout keeps the update's thread count.
_MIN_STEPS_TO_SWITCH_THREADS = 8


class Session(RunCallback):
    """The first callback. Required work is here, since a subclass may override module hooks."""

    rates: Rates  # known from `on_fit_start`

    def __init__(self, plan: Plan, evaluation: Evaluation | None) -> None:
        self.plan, self.evaluation, plan.session = plan, evaluation, self
        self.signals, self.counters, self.state = StopSignals(), Counters(), RunState(self)
        self.stop_signal: int | None = None  # the one that all ranks have agreed to stop for
        self.hook_failed = False  # if so, that hook may be half done, and later ones did not run
        self.is_collecting = self._is_between_updates = False
        self._undo = ExitStack()

    def around(self, others: list[Callback]) -> list[Callback]:
        """The order matters: each callback sees what the earlier ones added to the row."""
        evaluation = [self.evaluation] if self.evaluation else []
        last = ObservationNotices(), _AfterOthers(self)
        return [self, self.plan, self.counters, Divergence(), *evaluation, *others, *last]

    # Setting up. Lightning restores a checkpoint between `setup` and `on_fit_start`.

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self.plan.trainer, self.plan.clock = trainer, self.clock
        self.module: Algorithm = pl_module
        self.data: BatchSource = trainer.datamodule
        self._row: Row = {}
        self._awaiting: Iterator[RunCallback] = iter(())  # those whose `after_hooks` is still due
        self._is_between_updates = self._evaluation_failed = self._wants_to_stop = False
        self.is_collecting = self.hook_failed = self.clock.finished = False
        self.stop_signal, self.scheduled_epochs = None, trainer.current_epoch
        internals.install(trainer, self, self.state)
        refusals.check_setup(trainer, pl_module, stage)
        trainer.num_sanity_val_steps = 0  # the evaluation envs are opened and checked instead

        module, data, plan, device = self.module, self.data, self.plan, trainer.strategy.root_device
        self._undo = undo = ExitStack()
        undo.callback(module.end_fit)
        undo.callback(data.close)
        undo.callback(set_threads, torch.get_num_threads())
        steps = module.steps_per_env_in_batch(data.num_envs)
        self.batch_size = data.num_envs * steps  # of one rank
        plan.begin()
        check_ranks_agree(ranks.gather(plan.config))
        undo.enter_context(callers_generators_kept(device))
        check_source(module, data)
        data.info_keys, data.needs_rewards = module.all_info_keys, module.trains_critic
        data.open(plan.seed, trainer.global_rank, plan.cores, device)
        data.polls.questions["stop"] = self._stop_request
        self.state.begin()
        if torch.get_default_dtype() != torch.float32:
            module.float()  # for layers that its constructor made
        # The envs keep the global defaults that the user's script set.
        undo.enter_context(standard_defaults())
        module.build_for_fit(data, plan.seed, trainer.num_devices)
        module.is_fitting = True
        self.monitors = Monitors(trainer, self.clock)
        if isinstance(network := module.policy.learners[0].network, CustomNetwork):
            network.announce()
        if self.evaluation is not None:
            self.evaluation.connect(self.state.snapshot, self.signals)

    def planned_length(self) -> tuple[float, float]:
        """The epochs and the updates of the whole run."""
        if math.isinf(total := self.clock.total_steps):
            return math.inf, math.inf
        world_size = self.trainer.world_size
        batches = math.ceil(total / (self.batch_size * world_size))
        epochs = min(batches, math.ceil(total / self._epoch_steps))
        return epochs, self.module.planned_updates(batches, self.batch_size, world_size)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        module, data = self.module, self.data
        refusals.check_optimizers(trainer, module)
        warn_of_unused_keys(module)
        refusals.check_layers(trainer, module)
        self.state.note_optimizers()
        self.rates = Rates(module)
        if data.has_reset_steps:  # autoreset steps don't count, so the run outlasts its plan
            epochs, updates = self.planned_length()
            self.rates.last_counts = {"epoch": epochs - 1, "step": updates - 1}
        if self.plan.is_finished():
            self.clock.finished = trainer.should_stop = True
            return
        # A run that began with such wrappers has no other way to go on.
        if data.has_envs and (self.state.resumed is None or self.state.has_other_envs):
            data.envs.check_statistics()
        if columns := self.monitors.evaluation_columns():
            if not (self.clock.eval_every and data.has_envs and self.evaluation):
                raise InputError(f"{columns[0]} is monitored, but nothing is evaluated")
            self.evaluation.wait_for_results(columns[0])
        self._start_update(module)
        self._start_collecting()

    def _start_update(self, pl_module: Any) -> None:
        module, trainer = self.module, self.trainer
        size, updates = module.minibatch_size or self.batch_size, self.planned_length()[1]
        if any(x.startswith(("model.", "data.", "trainer.precision")) for x in self.state.changes):
            self.clock.traces = {}  # or the new settings would count as a change in mid-run
        reason = fallback_reason(module, self.data, trainer, updates, size)
        padded = {k: x for y in module.policy.learners for k, x in y.observations.padded.items()}
        module.compiler = Compiler(
            reason, module.compile_mode, module.device, self.clock, self.signals, padded
        )
        groups = {x["name"]: list(x["params"]) for x in module.parameter_groups()}
        module.update = Update(
            pl_module, groups, module.target_pairs(), module.compiler, self.clock
        )
        self._update_threads = useful_threads(multiply_adds(module.policy) * size, self.plan.cores)
        # Lightning's "step" is an update, and one of our batches holds many.
        if self.rates.steps_with_updates:
            module.update.after_each.append(self._step_schedulers)
        for callback in trainer.callbacks:
            if isinstance(callback, WeightAveraging):
                average = partial(callback.on_train_batch_end, trainer, pl_module, {}, None, 0)
                module.update.after_each.append(average)

    def _start_collecting(self) -> None:
        module, data, threads = self.module, self.data, self._update_threads
        if (steps := self.batch_size // data.num_envs) >= _MIN_STEPS_TO_SWITCH_THREADS:
            threads = useful_threads(multiply_adds(module.policy) * data.num_envs, self.plan.cores)
        self.state.restore_envs()
        actor = Actor(module.policy, module.compiler, data.num_envs, steps)
        data.connect(module.policy, actor.for_batch, steps, threads)
        data.open_demonstrations()
        past = self.state.past()
        self.is_collecting = True
        self.state.start_episodes()
        module.begin_fit(data, self.plan.seed, past)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        weights.check_loadable(self.module.policy)
        self._layers: dict[str, str] | None = module_types(self.module.policy)
        self.module.set_exploration()
        internals.set_logged_step(trainer, self.clock.env_steps)
        if (steps := self.data.steps_in_a_pass) > self.clock.total_steps:
            log.warning(
                f"total_steps ends before the dataset's {steps:,} steps have been read once."
            )

    # Each batch. It has just been collected, and `training_step` follows `count_batch`.

    def batches_in_epoch(self) -> int:
        end = min(self.clock.next_multiple(self._epoch_steps), self.clock.total_steps)
        steps = end - self.clock.env_steps
        return max(1, math.ceil(steps / (self.batch_size * self.trainer.world_size)))

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        clock, self._row = self.clock, {}
        clock.steps_before_batch = clock.env_steps
        self._batch_end = clock.env_steps + self.data.steps_in_batch
        if self.data.met_a_mask:
            self.module.policy.masked = True
        self.rates.follow(self.module.lr)
        self.rates.set_factor(self.module.optimizer.lr_factor(clock, self._batch_end))
        self._counts_before = trainer.global_step, clock.attempted_updates
        set_threads(self._update_threads)

    def count_batch(self) -> None:
        """Count the batch's env steps, after other callbacks saw the old count at batch start."""
        self._is_between_updates = False
        self.data.keep_batch()
        self.clock.env_steps = self._batch_end
        internals.set_logged_step(self.trainer, self._batch_end)
        if self._layers is not None:  # a hook may have swapped a layer since they were checked
            weights.check_same_layers(self.module.policy, self._layers)
            self._layers = None

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        module, clock, epoch_steps = self.module, self.clock, self.plan.epoch_steps
        steps = trainer.global_step - self._counts_before[0]
        if "loss" in outputs and not (steps or module.is_off_policy):
            raise InputError(
                "training_step returned a loss, but took no update. Call self.optimize."
            )
        # Add the steps that the user's code took itself, through Lightning's optimizer.step().
        clock.updates += steps - (clock.attempted_updates - self._counts_before[1])
        if steps and trainer.world_size > 1 and module.policy.train_mode:
            average_over_ranks(x for x in module.buffers() if x.is_floating_point())
        module.finish_batch(batch)
        self._row = outputs.setdefault("metrics", {})
        self.plan.after_update()
        clock.finished = self.plan.is_finished()
        clock.ends_epoch = clock.finished or clock.crossed(epoch_steps) or trainer.is_last_batch
        is_due = clock.crossed(module.log_interval) or clock.crossed(clock.eval_every)
        clock.is_log_due = bool(self._row) or clock.ends_epoch or is_due
        clock.ends_epoch |= clock.is_log_due and not epoch_steps
        clock.epochs += clock.ends_epoch
        if clock.is_log_due:
            self.on_log(self._row)
        self._awaiting = (x for x in trainer.callbacks if isinstance(x, RunCallback))
        self._is_between_updates = True

    def on_log(self, row: Row) -> None:
        own = dict(row)
        row.clear()  # so that the algorithm's usual columns come first
        row.update(self.module.collect_metrics() | own)

    def end_batch(self) -> bool:
        """Runs after every `on_train_batch_end`. Returns whether the epoch ends here."""
        self.plan.before_batch_ends(self._row)
        if self.clock.is_log_due:
            publish(self.trainer, self._row)
        return self.clock.ends_epoch

    def end_epoch(self) -> None:
        """Runs after the other `on_train_epoch_end` hooks, but before the monitoring callbacks'."""
        value_of = partial(self.monitors.value_of, row=self._row)
        self.rates.step_schedulers("epoch", self.trainer.current_epoch + 1, value_of)
        self.scheduled_epochs = self.clock.epochs

    def between_batches(self) -> None:
        """Runs after all of Lightning's hooks, so that a checkpoint here includes their effects."""
        self.monitors.save_periodic_checkpoints(self._counts_before[0])
        self.agree_on_stopping()
        for callback in self._awaiting:
            callback.after_hooks(self._row)
        if self.evaluation is not None and self.evaluation.failure is not None:
            if self.clock.finished:
                log.warning(
                    "The run is done, but its last evaluation failed. Run it again for that."
                )
            self._evaluation_failed = True
            raise self.evaluation.failure

    def can_monitor(self, callback: Callback) -> bool:
        return self.monitors.is_ready(callback, self._row)

    @property
    def numbers_batches_across_epochs(self) -> bool:
        return self.plan.has_run_folder

    @property
    def _epoch_steps(self) -> int:
        return self.plan.epoch_steps or self.module.log_interval

    def _step_schedulers(self) -> None:
        step, limit = self.trainer.global_step, self.trainer.max_steps
        if limit == -1 or step < limit:  # the last batch may pass the end of a schedule
            self.rates.step_schedulers("step", step, self.trainer.callback_metrics.get)

    # Stopping.

    def postpone_stop(self) -> None:
        """Hold a stop from an epoch's start until its first batch, where ranks agree and save."""
        self._wants_to_stop |= self.trainer.should_stop
        self.trainer.should_stop = False

    def agree_on_stopping(self) -> None:
        self._wants_to_stop |= self.trainer.should_stop
        wishes = self.data.polls.answers("stop", now=self.clock.is_log_due)
        self.stop_signal = next((int(wish) for wish in wishes if wish > 0), None)
        self.trainer.should_stop = any(wishes)

    def _stop_request(self) -> int:
        """The number of a signal, -1 if a callback has asked, or else 0."""
        return self.signals.received or -(self._wants_to_stop or self.trainer.should_stop)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        is_whole = self._is_between_updates and self.is_collecting and not trainer.validating
        if is_whole and self.plan.has_run_folder:
            self._keep_last_whole_batch()
        self.close()

    def _keep_last_whole_batch(self) -> None:
        """After an error between two updates, save the run, if every rank knows of the error."""
        envs_failed = self._evaluation_failed or self.data.has_failed
        if self.trainer.world_size > 1 and not envs_failed:
            return
        self.data.rewind()
        self.hook_failed = not envs_failed
        with suppress(Exception):  # the first error is the one to report
            for callback in self._awaiting:
                callback.after_hooks(self._row)
        try:
            for callback in self.trainer.callbacks:
                if isinstance(callback, RunCallback):
                    callback.before_failure()
        except Exception as error:
            log.warning(f"The last whole batch could not be saved. {first_line(error)}")

    def close(self) -> None:
        self.is_collecting = False
        self._undo.close()


class _AfterOthers(Callback):
    def __init__(self, session: Session) -> None:
        self._session = session

    def on_train_batch_start(self, *_: Any) -> None:
        self._session.count_batch()

    def on_train_end(self, *_: Any) -> None:
        module = self._session.module
        module.set_exploration()  # WeightAveraging has averaged its buffers too
        clock = module.run_clock
        if not (clock.finished and clock.env_steps) or clock.attempted_updates:
            return
        if clock.has_time_limit:
            log.warning("Nothing was learnt: the minutes ended before the first update.")
        elif not module.is_off_policy:
            log.warning("Nothing was learnt: training_step never called self.optimize.")
