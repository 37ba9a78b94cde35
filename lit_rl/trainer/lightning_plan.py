"""The plan of a fit under Lightning's Trainer, whose limits count updates, batches and epochs."""

import math
import os
from bisect import bisect_left
from functools import partial
from typing import Any

import torch

from lit_rl.policy.checkpoint import opened
from lit_rl.trainer.callbacks.base import Row, RunCallback
from lit_rl.trainer.callbacks.evaluation import Evaluation
from lit_rl.trainer.callbacks.health import HealthChecks
from lit_rl.trainer.callbacks.logs import Logs
from lit_rl.trainer.checkpoint_io import load_with
from lit_rl.trainer.plan import Plan
from lit_rl.trainer.refusals import check_trainer_flags
from lit_rl.trainer.session import Session
from lit_rl.utils import internals
from lit_rl.utils.config_values import as_data
from lit_rl.utils.errors import InputError
from lit_rl.utils.limits import check_memory
from lit_rl.utils.processes import ranks
from lit_rl.utils.processes.cores import own_cores


def attach(trainer: Any) -> None:
    """Give a Trainer the callbacks that an algorithm needs, unless it has them."""
    check_trainer_flags(trainer)
    internals.keep_one_node_on_loopback(trainer)
    if any(isinstance(callback, Session) for callback in trainer.callbacks):
        return
    evaluation = next((x for x in trainer.callbacks if isinstance(x, Evaluation)), Evaluation())
    others = [callback for callback in trainer.callbacks if callback is not evaluation]
    plan = LightningPlan()
    trainer.callbacks = Session(plan, evaluation).around(
        [*others, Logs(lambda: plan.config), HealthChecks(lambda: plan.config)]
    )


class LightningPlan(Plan):
    def begin(self) -> None:
        trainer, evaluation = self.trainer, self.session.evaluation
        given = os.environ.get("PL_GLOBAL_SEED")  # by `lightning.seed_everything`
        self.seed = ranks.gather(int(given or torch.randint(2**31, ())))[0]
        # OpenMP's threads do not survive a fork, and waiting for them would hang.
        is_forked = getattr(trainer.strategy.launcher, "is_interactive_compatible", False)
        self.cores = 1 if is_forked else own_cores()

        limit = trainer.limit_train_batches
        interval = getattr(trainer, "val_check_interval", None)  # missing if it is a duration
        if interval is None or any(isinstance(x, float) and x != 1 for x in (limit, interval)):
            raise InputError(
                "The batches have no end, so limit_train_batches and val_check_interval "
                "must be whole numbers of them"
            )
        self._all_ranks_batch = batch = self.session.batch_size * trainer.world_size
        counts = [x for x in (limit, interval) if isinstance(x, int) and x]
        self.epoch_steps = counts[0] * batch if counts else max(evaluation.every, batch)
        every = self.epoch_steps * (trainer.check_val_every_n_epoch or 1)
        every = interval * batch if isinstance(interval, int) else every
        self.clock.eval_every = every if trainer.limit_val_batches else 0
        self.clock.epochs = trainer.current_epoch
        self._set_budget()
        self.config = as_data(
            {
                "seed_everything": self.seed,
                "eval_every": self.clock.eval_every,
                "eval_episodes": evaluation.episodes,
                "eval_max_steps": evaluation.max_steps,
                "eval_scenarios": evaluation.scenarios,
                "model": self.session.module.settings(),
                "data": self.session.data.settings(),
            }
        )

    def checkpoint_to_resume(self, path: Any) -> dict[str, Any] | None:
        if path is None:
            return None
        saved = opened(load_with(self.trainer.strategy.checkpoint_io, path), path)
        self.seed = self.config["seed_everything"] = saved["config"]["seed_everything"]
        self.session.data.seed, state = self.seed, self.session.state
        state.changes = state.changes_since(saved)
        return saved

    def after_restoring(self) -> None:
        self._set_budget()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        module = pl_module
        if module.is_off_policy and module.replay.save and trainer.checkpoint_callbacks:
            records = min(module.buffer_size * trainer.world_size, self.clock.total_steps)
            # Each rank has its own buffer, those of all ranks, and their copy in the file.
            size = 3 * trainer.num_devices * records * module.replay_buffer.record_bytes
            remedy = (
                "Use lit_rl.Trainer, which keeps it in files, or set model.replay.save to false."
            )
            check_memory("Saving the replay buffer in a checkpoint", size, remedy)

    def is_finished(self) -> bool:
        out_of_updates = 0 <= self.trainer.max_steps <= self.trainer.global_step
        return out_of_updates or self.clock.env_steps >= self._end_of_epochs

    def before_batch_ends(self, row: Row) -> None:
        """End the epoch on a stop, so that it is evaluated and saved, as Lightning users expect."""
        clock = self.clock
        self.session.agree_on_stopping()
        if self.trainer.should_stop and not clock.ends_epoch:
            clock.finished = clock.ends_epoch = True
            clock.epochs += 1
            late = [self.session.evaluation] if clock.is_log_due else self.trainer.callbacks
            clock.is_log_due = True
            for callback in late:
                if isinstance(callback, RunCallback):
                    callback.on_log(row)
        if clock.is_log_due:  # a batch may take more or fewer updates than were planned
            clock.total_steps = min(self._end_of_epochs, self._end_of_updates())

    def _set_budget(self) -> None:
        """Schedules run in env steps, so work out at which one Lightning's limits will end."""
        trainer, self._end_of_epochs = self.trainer, math.inf
        if trainer.max_epochs not in (None, -1):
            left = trainer.max_epochs - trainer.current_epoch
            self._end_of_epochs = (
                self.clock.env_steps // self.epoch_steps + left
            ) * self.epoch_steps
        self.clock.total_steps = min(self._end_of_epochs, self._end_of_updates())

    def _end_of_updates(self) -> float:
        trainer = self.trainer
        if trainer.max_steps == -1:
            return math.inf
        planned = partial(
            self.session.module.planned_updates,
            batch_size=self.session.batch_size,
            ranks=trainer.world_size,
        )
        so_far = planned(self.clock.env_steps // self._all_ranks_batch)
        batches = bisect_left(
            range(2**40), so_far + trainer.max_steps - trainer.global_step, key=planned
        )
        return max(1, batches) * self._all_ranks_batch
