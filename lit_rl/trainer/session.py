"""One fit of an algorithm: its bookkeeping at each batch, and saving it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from lightning import Callback

from lit_rl.algorithms import weights
from lit_rl.optim.averaging import average_over_ranks
from lit_rl.policy.checkpoint import packed
from lit_rl.trainer import state
from lit_rl.trainer.callbacks.base import Row, RunCallback, publish
from lit_rl.trainer.callbacks.divergence import Divergence
from lit_rl.trainer.callbacks.observations import ObservationNotices
from lit_rl.trainer.rounds import Rounds
from lit_rl.trainer.start import SessionStart
from lit_rl.utils import internals
from lit_rl.utils.errors import InputError, first_line
from lit_rl.utils.notices import log
from lit_rl.utils.processes.cores import set_threads


class Session(SessionStart):
    """The first callback. Required work is here, since a subclass may override module hooks."""

    _rounds: Rounds | None = None  # set by a subclass whose runs end on env steps alone
    _is_between_updates = False  # false while the module learns from a batch
    hook_failed = False  # if so, that hook may be half done, and later ones did not run

    def around(self, others: list[Callback]) -> list[Callback]:
        """The order matters: each callback sees what the earlier ones added to the row."""
        evaluation = [self.evaluation] if self.evaluation else []
        last = ObservationNotices(), _AfterOthers(self)
        return [self, self._counters, Divergence(), *evaluation, *others, *last]

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._row: Row = {}
        self._awaiting: Iterator[RunCallback] = iter(())  # those whose `after_hooks` is still due
        self._is_between_updates = self._evaluation_failed = self.hook_failed = False
        internals.install(trainer, self)
        super().setup(trainer, pl_module, stage)
        self._wants_to_stop, self.data.polls.questions["stop"] = False, self._stop_request

    # Each batch.

    def batches_in_epoch(self) -> int:
        steps, every = self.clock.env_steps, self.epoch_steps or self.module.steps_per_row
        end = min(self.clock.next_multiple(every), self.clock.total_steps)
        return max(1, math.ceil((end - steps) / (self.batch_size * self.trainer.world_size)))

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        clock, self._row = self.clock, {}
        clock.steps_before_batch = clock.env_steps
        self._batch_end = clock.env_steps + self.data.steps_in_batch
        if self.data.met_a_mask:
            self.module.policy.masked = True
        self._rates.follow(self.module.lr)
        self._rates.set_factor(self.module.optimizer.lr_factor(clock, self._batch_end))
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
        module, clock = self.module, self.clock
        if not module.compiler.are_modules_unchanged:  # `Rounds` counts all its updates at the end
            module.count_updates()
        steps = trainer.global_step - self._counts_before[0]
        if "loss" in outputs and not (steps or module.reuses_data):
            raise InputError(
                "training_step returned a loss, but took no update. Call self.optimize."
            )
        # Add the steps that the user's code took itself, through Lightning's optimizer.step().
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
        self._awaiting = (x for x in trainer.callbacks if isinstance(x, RunCallback))
        self._is_between_updates = True

    def on_row(self, row: Row) -> None:
        own = dict(row)
        row.clear()  # so that the algorithm's usual columns come first
        row.update(self.module.row_metrics() | own)

    def end_batch(self) -> bool:
        """Runs after every `on_train_batch_end`. Returns whether the epoch ends here."""
        if self.clock.row_due:
            publish(self.trainer, self._row)
        return self.clock.ends_epoch

    def end_epoch(self) -> None:
        """Runs after the other `on_train_epoch_end` hooks, but before the monitoring callbacks'."""
        value_of = partial(self.monitors.value_of, row=self._row)
        self._rates.step_schedulers("epoch", self.trainer.current_epoch + 1, value_of)
        self._scheduled_epochs = self.clock.epochs

    def can_monitor(self, callback: Callback) -> bool:
        return self.monitors.is_ready(callback, self._row)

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

    @property
    def cadences(self) -> Sequence[int]:
        return self.module.steps_per_row, self.epoch_steps, self.clock.eval_every

    def take_rounds(self) -> None:
        """Learn from the batches that follow, for as long as no hook needs them."""
        if self.evaluation is not None:
            self.evaluation.scores.clear()  # the callbacks have already seen them
        if self._rounds is not None and self._rounds.take(self._learn_from):
            self.between_batches()

    def _learn_from(self, batch: Any) -> None:
        trainer, module = self.trainer, self.module
        self.on_train_batch_start(trainer, module, batch, 0)
        self.count_batch()
        with trainer.precision_plugin.train_step_context():
            outputs = module.training_step(batch, 0)
        self.on_train_batch_end(trainer, module, outputs, batch, 0)
        assert not self.clock.row_due
        self._counters.note(self.data.summary)

    def postpone_stop(self) -> None:
        """Hold a stop from an epoch's start until its first batch, where ranks agree and save."""
        self._wants_to_stop |= self.trainer.should_stop
        self.trainer.should_stop = False

    def agree_on_stopping(self) -> None:
        self._wants_to_stop |= self.trainer.should_stop
        wishes = self.data.polls.answers("stop", now=self.clock.row_due)
        self.stop_signal = next((int(wish) for wish in wishes if wish > 0), None)
        self.trainer.should_stop = any(wishes)

    def _stop_request(self) -> int:
        """The number of a signal, -1 if a callback has asked, or else 0."""
        return self.signals.received or -(self._wants_to_stop or self.trainer.should_stop)

    # Saving, and the end.

    def complete_checkpoint(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        self.fingerprints |= self.data.fingerprints()  # in place, since the buffer has them too
        checkpoint = state.with_policy(self.module, self.origin(), checkpoint)
        if "optimizer_states" in checkpoint and hasattr(self, "_saver"):
            checkpoint["callbacks"] = self.unclaimed_state | checkpoint["callbacks"]
            checkpoint["training"] = {
                "clock": self.clock.state_dict(),
                "optimizers": self._saver.describe(),
                "changed_settings": self.module.changed_settings,
                "followed_lr": self._rates.last_lr,
                "schedulers_left_at": list(self._rates.left_at),
                "precision": self.trainer.precision_plugin.state_dict(),
                "ranks": state.rank_states(self.module, self.data, self._is_collecting),
                "stopped_early": self.stopped_early,
                "hook_failed": self.hook_failed,
            }
            if self._scheduled_epochs < self.clock.epochs:  # a save at an epoch's last batch
                checkpoint["training"]["unscheduled_epoch"] = self.monitors.scheduler_columns()
        return packed(checkpoint)

    def keep_last_whole_batch(self) -> None:
        """After an error, save the last complete batch.

        The error must have come between two updates, and be known to every rank.
        """
        if not (self._is_between_updates and self._is_collecting) or self.trainer.validating:
            return
        trainer = self.trainer
        envs_failed = self._evaluation_failed or self.data.has_failed
        if trainer.world_size > 1 and not envs_failed:
            return
        self.data.rewind()
        self.hook_failed = not envs_failed
        with suppress(Exception):  # the first error is the one to report
            for callback in self._awaiting:
                callback.after_hooks(self._row)
        try:
            for callback in trainer.callbacks:
                if isinstance(callback, RunCallback):
                    callback.before_failure()
        except Exception as error:
            log.warning(f"The last whole batch could not be saved. {first_line(error)}")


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
