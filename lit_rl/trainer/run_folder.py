"""The plan of a fit with a run folder: a budget in env steps, exact resume and clean stops."""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch.plugins import AsyncCheckpointIO

from lit_rl.algorithms import weights
from lit_rl.data.replay.files import remove_all_but
from lit_rl.policy.checkpoint import CorruptCheckpoint, opened, packed, read_checkpoint
from lit_rl.policy.run_folder import Run, find_checkpoint, planned_steps, record_setup
from lit_rl.policy.scorer import is_eval_column
from lit_rl.trainer import task
from lit_rl.trainer.auto_device import use_cpu_if_faster
from lit_rl.trainer.callbacks.base import Row, RunCallback
from lit_rl.trainer.callbacks.run_logger import RunLogger
from lit_rl.trainer.checkpoint_io import load_with, reads_plain_files
from lit_rl.trainer.elastic import Attempt
from lit_rl.trainer.plan import Plan
from lit_rl.trainer.runs.changes import (
    changed_settings,
    check_resumable,
    check_same_units,
)
from lit_rl.trainer.runs.claim import Claim
from lit_rl.trainer.runs.lightning_callbacks import LightningCallbacks
from lit_rl.trainer.runs.whereabouts import Inside, Whereabouts
from lit_rl.trainer.state import SNAPSHOT_ENTRIES
from lit_rl.trainer.time_budget import TimeBudget
from lit_rl.utils import internals
from lit_rl.utils.errors import InputError
from lit_rl.utils.limits import check_disk
from lit_rl.utils.notices import log
from lit_rl.utils.processes import ranks
from lit_rl.utils.processes.cores import own_cores


class RunFolder(Plan):
    """Writes nothing until everything that bad input could break has been built.

    Only the first rank touches the run's files. `config` is set before each fit.
    """

    has_run_folder = True

    def __init__(
        self, folder: str | os.PathLike | None, logger: RunLogger, time: TimeBudget
    ) -> None:
        self.folder, self._logger, self.time = folder, logger, time
        self.name = "run"  # the stem of a default folder
        self.run: Run | None = None
        self._claim, self._lightning = Claim(), LightningCallbacks()
        self._whereabouts: Whereabouts | None = None
        self.is_forked = self.chooses_device = False
        self.attempt: Attempt | None = None  # under torchrun

    # Starting and resuming.

    def begin(self) -> None:
        if self.trainer.state.fn != "fit":
            raise InputError("lit_rl.Trainer only fits. Score a run with lit_rl.evaluate.")
        config, clock = self.config, self.clock
        self.run, self._resumed_at, self.stopped_early = None, None, False
        # The end of a run whose last evaluation failed.
        self._unscored: dict[str, Any] | None = None
        self.seed = config["seed_everything"]
        available = own_cores()  # on every rank, since this is a collective
        # OpenMP's threads do not survive a fork, and waiting for them would hang.
        self.cores = 1 if self.is_forked else config["threads"] or available
        self.time.begin(clock, planned_steps(config))
        self.session.module.is_pretrained |= bool(config["init_from"])
        clock.eval_every = self.epoch_steps = config["eval_every"]
        internals.set_progress(self.trainer, clock.attempted_updates, clock.epochs)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # Only now, because a rank that waits for the others must stay killable.
        self.session.signals.defer(lambda: self.session.data.env_globals.is_active)
        self._lightning.connect(trainer, self._chosen_run())
        if not self.session.data.has_envs:
            self.epoch_steps = 0
        if is_eval_column(name := self.config["best_monitor"] or "") and not self.epoch_steps:
            raise InputError(f"best_monitor is {name}, but nothing is evaluated")

    def checkpoint_to_resume(self, path: Any) -> dict[str, Any] | None:
        saved = ranks.on_first(self._last_checkpoint)
        if self.chooses_device:
            use_cpu_if_faster(self.session, saved)
        if saved is None:
            self._start_new_run()
            return None
        run = self._chosen_run()
        assert run is not None
        changes = self.session.state.changes = self.session.state.changes_since(saved)
        has_grown = self.clock.total_steps > planned_steps(saved["config"])
        has_grown |= (self.config["minutes"] or math.inf) > (saved["config"]["minutes"] or math.inf)
        if self.time.is_spent(saved["training"]["clock"]):
            self.clock.total_steps = saved["env_steps"]
        self.stopped_early = not has_grown and self._lightning.stays_stopped(saved)
        finished = self.stopped_early or saved["env_steps"] >= self.clock.total_steps
        check_resumable(run, task.without_trifles(changes), finished)
        self.run, self._resumed_at = run, saved["env_steps"]
        self._lightning.adapt_states(saved["callbacks"], run, self.stopped_early)
        if finished:
            how = "was stopped early" if self.stopped_early else "is done"
            steps = saved["env_steps"]
            used = f" and {saved['training']['clock']['seconds'] / 60:.1f} minutes"
            used, budget = (used, "minutes") if self.config["minutes"] else ("", "total_steps")
            log.info(f"{run.dir} {how}, at {steps:,} steps{used}. Raise {budget} to continue it.")
            if self.epoch_steps and ranks.on_first(lambda: _lacks_last_score(run, steps)):
                self._unscored = saved
            return saved
        log.info(f"Resuming {self.run.dir} at {saved['env_steps']:,} steps.")
        if saved["training"]["hook_failed"]:
            log.warning(
                "This resume may not be exact, because the run was saved after a hook had failed. "
                "The checkpoint before that is the latest step-N.ckpt."
            )
        for key, (old, new) in changes.items():
            log.info(f"{key} changes from {old!s:.300} to {new!s:.300}.")
        return saved

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if is_new := self.run is None:
            self._check_room_for_replay()
            self.run = ranks.on_first(lambda: self._claim.create(self._chosen_run(), self.name))
            log.info(f"Run folder: {self.run.dir}")
        run = self.run
        assert run is not None
        self.folder = self.config["run_dir"] = str(run.dir)
        self._lightning.point_at(run)
        if (module := self.session.module).is_off_policy and module.replay_buffer is not None:
            module.replay_buffer.save_to(self.replay_folder())
        if trainer.is_global_zero:
            self._watched(run)
        if is_new:  # save first, because last.ckpt is what makes the folder resumable
            trainer.save_checkpoint(run.last_checkpoint)
        if self.attempt is not None and trainer.is_global_zero:
            self.attempt.remember_folder(str(run.dir))
        superseded_at = self._resumed_at if self.session.state.changes else None
        ranks.on_first(lambda: record_setup(run, self.config, superseded_at))
        if trainer.is_global_zero:
            self._logger.open(run, self.clock.env_steps)

    def replay_folder(self) -> os.PathLike | None:
        if self.run is None:
            return None
        name = self.run.replay_folder(self.trainer.global_rank).relative_to(self.run.dir)
        return Inside(self._watched(self.run), name)

    def on_log(self, row: Row) -> None:
        self._follow_folder()

    def after_hooks(self, row: Row) -> None:
        self._follow_folder()
        if self.trainer.should_stop and (reason := self._lightning.reason_to_stop()):
            self.stopped_early = self.clock.finished = True
            log.info(f"EarlyStopping ends the run. {reason}")
        self.trainer.should_stop |= self.clock.finished

    def _watched(self, run: Run) -> Whereabouts:
        self._whereabouts = self._whereabouts or Whereabouts(run.dir)
        return self._whereabouts

    def _follow_folder(self) -> None:
        """If the folder has been moved, write to its new place from now on."""
        if self._whereabouts is None or self.run is None:
            return
        if (folder := self._whereabouts.now()) == self.run.dir:
            return
        log.info(f"The run folder has moved to {folder}.")
        self.run = run = Run(folder)
        self.folder = self.config["run_dir"] = str(folder)
        self._lightning.follow(run)
        if self.trainer.is_global_zero:
            record_setup(run, self.config, None)
            self._logger.follow(run, self.clock.env_steps)

    def _chosen_run(self) -> Run | None:
        folder = self.folder
        return Run(Path(folder).expanduser().absolute()) if folder else None

    def _last_checkpoint(self) -> dict[str, Any] | None:
        if (run := self._chosen_run()) is None or not run.dir.is_dir():
            return None
        if run.last_checkpoint.exists():
            self._claim.hold(run)
        try:
            saved = self.read(run.last_checkpoint)
        except CorruptCheckpoint as error:
            remedy = "Copy a numbered checkpoint over it, or start a new run with init_from."
            raise InputError(f"{error}. {remedy}") from None
        if saved is not None:
            self._claim.hold(run)
            if "training" not in saved:
                raise InputError(
                    f"{run.last_checkpoint} holds only a policy. Use it with init_from."
                )
        return saved

    def _start_new_run(self) -> None:
        steps, source = self.clock.env_steps, self.config["init_from"]
        if self.is_finished():
            raise InputError(f"This model has already taken {steps:,} steps. Raise total_steps.")
        self.clock.seconds = self.clock.starting_seconds = (
            0.0  # a model may have been fitted before
        )
        if source and steps:
            raise InputError(f"This model has taken {steps:,} steps. Give init_from a new one.")
        if source:
            saved = ranks.on_first(lambda: read_checkpoint(find_checkpoint(source)))
            weights.start_from(self.session.module, saved)
            check_same_units(changed_settings(saved["config"], self.config))
            if task.change_of_task(self.session.state.changes_since(saved), task.OF_THE_ENVS):
                self.session.state.meet_another_task()
            log.info(f"Starting from the weights of {source}.")

    def _check_room_for_replay(self) -> None:
        """Check disk space for a new run. A resumed one already occupies much of what it needs."""
        module, trainer = self.session.module, self.trainer
        if module.is_off_policy and module.replay.save:
            records = int(min(module.buffer_size, self.clock.total_steps / trainer.world_size))
            size = trainer.num_devices * records * module.replay_buffer.record_bytes
            remedy = "Lower model.buffer_size, or set model.replay.save to false."
            folder = Path(self.folder or ".").expanduser()
            check_disk("The saved replay buffer", size, folder, remedy)

    # Files, through the Trainer's CheckpointIO plugin.

    def read(self, path: Path) -> dict[str, Any] | None:
        plugin = self.trainer.strategy.checkpoint_io
        if reads_plain_files(plugin) and not path.exists():
            return None
        try:
            return opened(load_with(plugin, path), path)
        except FileNotFoundError:  # a plugin may keep its files anywhere
            return None

    def write(self, path: Path, contents: dict[str, Any]) -> None:
        self.trainer.strategy.save_checkpoint(packed(contents), str(path))

    def save(self, path: Any, weights_only: bool | None, storage_options: Any) -> None:
        strategy, before = self.trainer.strategy, self.run
        self._follow_folder()
        if before and self.run and before != self.run and Path(path).is_relative_to(before.dir):
            path = self.run.dir / Path(path).relative_to(before.dir)
        self._logger.sync()
        checkpoint = internals.dump_checkpoint(self.trainer, weights_only)
        is_last = self.run is not None and Path(path) == self.run.last_checkpoint
        is_whole = is_last and "training" in checkpoint
        replay = is_whole and checkpoint["training"]["ranks"][self.trainer.global_rank]["replay"]

        def write() -> None:
            strategy.save_checkpoint(checkpoint, os.fspath(path), storage_options=storage_options)
            if replay and isinstance(strategy.checkpoint_io, AsyncCheckpointIO):
                # Wait for the write, since the old checkpoint still needs the old replay files.
                strategy.checkpoint_io.teardown()

        ranks.on_first(write)
        if replay and (folder := self.replay_folder()):
            remove_all_but(Path(folder), replay["files"])

    # Stopping.

    def after_update(self) -> None:
        self.time.follow()

    def is_finished(self) -> bool:
        return self.stopped_early or self.clock.env_steps >= self.clock.total_steps

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self._unscored is not None:
            self._score_the_end(self._unscored)
        if self.run is not None and not self.is_finished():
            log.info(
                f"Stopped and saved at {self.clock.env_steps:,} steps. "
                f"To go on, run it again with run_dir {self.run.dir}"
            )

    def _score_the_end(self, saved: dict[str, Any]) -> None:
        assert self.run is not None
        log.info("Its last evaluation is missing, and is played now.")
        if self.session.data.eval_on_training_envs and (states := saved["training"]["ranks"]):
            self.session.data.restore_envs(states[0]["data"])
        score = self.session.evaluation.score_saved({key: saved[key] for key in SNAPSHOT_ENTRIES})
        if self.trainer.is_global_zero and score.columns:
            self._logger.open(self.run, self.clock.env_steps)
            for callback in self.trainer.callbacks:
                if isinstance(callback, RunCallback):
                    callback.on_last_score(score)

    def close(self) -> None:
        self._logger.close()

    def release(self) -> None:
        """Release the run folder. Call this after the last save, which a plugin may delay."""
        if self._whereabouts is not None:
            self._whereabouts.close()
            self._whereabouts = None
        self._claim.release()


def _lacks_last_score(run: Run, env_steps: int) -> bool:
    with suppress(InputError):  # a table that is unreadable says nothing
        rows = [row for row in run.metrics() if row["env_steps"] == env_steps]
        return bool(rows) and "eval_return_mean" not in rows[-1]
    return False
