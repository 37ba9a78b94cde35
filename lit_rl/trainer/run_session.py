"""A session with a run folder: a budget in env steps, exact resume and clean stops."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, Timer
from lightning.pytorch.plugins import AsyncCheckpointIO

from lit_rl.algorithms import weights
from lit_rl.networks.cost import multiply_adds
from lit_rl.policy.checkpoint import CorruptCheckpoint, opened, packed, read_checkpoint
from lit_rl.policy.run_folder import Run, find_checkpoint, record_setup
from lit_rl.policy.scorer import is_eval_column
from lit_rl.trainer import task
from lit_rl.trainer.callbacks.base import Row, RunCallback
from lit_rl.trainer.callbacks.evaluation import Evaluation
from lit_rl.trainer.callbacks.run_logger import RunLogger
from lit_rl.trainer.checkpoint_io import load_with, reads_plain_files
from lit_rl.trainer.devices import is_faster_on_cpu
from lit_rl.trainer.elastic import Attempt
from lit_rl.trainer.rounds import Rounds
from lit_rl.trainer.runs.changes import (
    changed_settings,
    check_resumable,
    check_same_units,
)
from lit_rl.trainer.runs.claim import Claim
from lit_rl.trainer.runs.whereabouts import Inside, Whereabouts
from lit_rl.trainer.session import Session
from lit_rl.trainer.state import SNAPSHOT_ENTRIES
from lit_rl.utils import internals
from lit_rl.utils.errors import InputError
from lit_rl.utils.limits import check_disk
from lit_rl.utils.notices import log
from lit_rl.utils.processes import ranks
from lit_rl.utils.processes.cores import own_cores


@dataclass
class Place:
    """The folder that a run will be written to."""

    folder: str | os.PathLike | None
    name: str = "run"  # the stem of a default folder


class RunSession(Session):
    """Writes nothing until everything that bad input could break has been built.

    Only the first rank touches the run's files. `config` is set before each fit.
    """

    numbers_batches_across_epochs = True

    def __init__(self, evaluation: Evaluation | None, place: Place, logger: RunLogger) -> None:
        super().__init__(evaluation)
        self.place, self._logger, self._claim = place, logger, Claim()
        self.run: Run | None = None
        self._whereabouts: Whereabouts | None = None
        self.is_forked = self.chooses_device = False
        self.attempt: Attempt | None = None  # under torchrun
        self._in_run_folder: list[ModelCheckpoint] = []  # those that were given no folder

    # Starting and resuming.

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            raise InputError("lit_rl.Trainer only fits. Score a run with lit_rl.evaluate.")
        self.run, self._resumed_at = None, None
        self._unscored: dict[str, Any] | None = (
            None  # the end of a run whose last evaluation failed
        )
        super().setup(trainer, pl_module, stage)
        # Only now, because a rank that waits for the others must stay killable.
        self.signals.defer(lambda: self.data.env_globals.is_active)
        model_checkpoints = [x for x in trainer.callbacks if isinstance(x, ModelCheckpoint)]
        self._in_run_folder += [x for x in model_checkpoints if x.dirpath is None]
        if folder := self._chosen_run():
            ours = folder.last_checkpoint.parent.resolve()
            if any(x.dirpath and Path(x.dirpath) == ours for x in model_checkpoints):
                raise InputError(f"ModelCheckpoint can't share {ours}. Give it another dirpath.")
        if not self.data.has_envs:
            self.epoch_steps = 0
        if is_eval_column(name := self.config["best_monitor"] or "") and not self.epoch_steps:
            raise InputError(f"best_monitor is {name}, but nothing is evaluated")

    def plan(self) -> None:
        config, clock = self.config, self.clock
        self.seed = config["seed_everything"]
        available = own_cores()  # on every rank, since this is a collective
        # OpenMP's threads do not survive a fork, and waiting for them would hang.
        self.cores = 1 if self.is_forked else config["threads"] or available
        clock.total_steps = config["total_steps"]
        self.module.is_pretrained = bool(config["init_from"])
        clock.eval_every = self.epoch_steps = config["eval_every"]
        internals.set_progress(self.trainer, clock.attempted_updates, clock.epochs)

    def checkpoint_to_resume(self, path: Any) -> dict[str, Any] | None:
        saved = ranks.on_first(self._last_checkpoint)
        self._use_cpu_if_faster(saved)
        if saved is None:
            self._begin()
            return None
        run = self._chosen_run()
        assert run is not None
        self.note_changes_since(saved)
        self.stopped_early = saved["training"]["stopped_early"] and self._stays_stopped(saved)
        finished = self.stopped_early or saved["env_steps"] >= self.clock.total_steps
        check_resumable(run, task.without_trifles(self.changes), finished)
        self.run, self._resumed_at = run, saved["env_steps"]
        self._adapt_callback_states(saved["callbacks"])
        if finished:
            how = "was stopped early" if self.stopped_early else "is done"
            steps = saved["env_steps"]
            log.info(f"{run.dir} {how}, at {steps:,} steps. Raise total_steps to continue it.")
            if self.epoch_steps and ranks.on_first(lambda: _lacks_last_score(run, steps)):
                self._unscored = saved
            return saved
        log.info(f"Resuming {self.run.dir} at {saved['env_steps']:,} steps.")
        if saved["training"]["hook_failed"]:
            log.warning(
                "This resume may not be exact, because the run was saved after a hook had failed. "
                "The checkpoint before that is the latest step-N.ckpt."
            )
        for key, (old, new) in self.changes.items():
            log.info(f"{key} changes from {old!s:.300} to {new!s:.300}.")
        return saved

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._rounds = Rounds(trainer, self.signals)
        super().on_train_start(trainer, pl_module)
        if is_new := self.run is None:
            self._check_room_for_replay()
            self.run = ranks.on_first(
                lambda: self._claim.create(self._chosen_run(), self.place.name)
            )
            log.info(f"Run folder: {self.run.dir}")
        run = self.run
        assert run is not None
        self.place.folder = self.config["run_dir"] = str(run.dir)
        self._point_callbacks_at(run)
        if self.module.reuses_data:
            self.module.experience.save_to(
                self.replay_folder() if self.module.replay.save else None
            )
        if trainer.is_global_zero:
            self._watched(run)
        if is_new:  # save first, because last.ckpt is what makes the folder resumable
            trainer.save_checkpoint(run.last_checkpoint)
        if self.attempt is not None and trainer.is_global_zero:
            self.attempt.remember_folder(str(run.dir))
        superseded_at = self._resumed_at if self.changes else None
        ranks.on_first(lambda: record_setup(run, self.config, superseded_at))
        if trainer.is_global_zero:
            self._logger.open(run, self.clock.env_steps)

    def replay_folder(self) -> os.PathLike | None:
        if self.run is None:
            return None
        name = self.run.replay_folder(self.trainer.global_rank).relative_to(self.run.dir)
        return Inside(self._watched(self.run), name)

    def on_row(self, row: Row) -> None:
        self._follow_folder()
        super().on_row(row)

    def between_batches(self) -> None:
        self._follow_folder()
        super().between_batches()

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
        self.place.folder = self.config["run_dir"] = str(folder)
        for keeper in self._in_run_folder:
            old, keeper.dirpath = str(keeper.dirpath), os.path.realpath(run.lightning_checkpoints)
            keeper.load_state_dict(_moved(keeper.state_dict(), old, keeper.dirpath))
        if self.trainer.is_global_zero:
            record_setup(run, self.config, None)
            self._logger.follow(run, self.clock.env_steps)

    def _use_cpu_if_faster(self, saved: dict[str, Any] | None) -> None:
        """Apply `accelerator: auto`. The network's size is known only once the envs are open."""
        trainer, module = self.trainer, self.module
        device = trainer.strategy.root_device
        is_free = self.chooses_device and trainer.world_size == 1 and trainer.precision == "32-true"
        if device.type == "cpu" or not is_free or self.data.device.type != "cpu":
            return
        if module.compile_mode == "cuda_graphs" or (module.reuses_data and module.replay.on_device):
            return
        if saved and any(device.type in rank["random"] for rank in saved["training"]["ranks"]):
            return  # a run stays on the device that it has trained on
        if is_faster_on_cpu(
            multiply_adds(module.policy) * (module.minibatch_size or self.batch_size)
        ):
            internals.move_to_cpu(trainer)
            self.data.move_learner_to_cpu()
            log.info(
                "Device: the CPU, which is faster for a network this small with envs on the CPU. "
                "Set trainer.accelerator to gpu to use that."
            )

    def _chosen_run(self) -> Run | None:
        folder = self.place.folder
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

    def _begin(self) -> None:
        steps, source = self.clock.env_steps, self.config["init_from"]
        if self.is_finished():
            raise InputError(f"This model has already taken {steps:,} steps. Raise total_steps.")
        if source and steps:
            raise InputError(f"This model has taken {steps:,} steps. Give init_from a new one.")
        if source:
            saved = ranks.on_first(lambda: read_checkpoint(find_checkpoint(source)))
            weights.start_from(self.module, saved)
            check_same_units(changed_settings(saved["config"], self.config))
            changes = ranks.on_first(lambda: task.changes_between(saved, self.origin()))
            if task.change_of_task(changes, task.OF_THE_ENVS):
                self.meet_another_task()
            log.info(f"Starting from the weights of {source}.")

    def _stays_stopped(self, saved: dict[str, Any]) -> bool:
        """Whether an early stop holds. A larger budget, or removing EarlyStopping, lifts it."""
        states = [saved["callbacks"].get(x.state_key, {}) for x in self._early_stoppers()]
        has_grown = self.clock.total_steps > saved["config"]["total_steps"]
        return not has_grown and any(state.get("stopping_reason") for state in states)

    def _adapt_callback_states(self, states: dict[str, Any]) -> None:
        assert self.run is not None
        for key in [key for key in states if key.startswith(Timer.__name__)]:
            del states[key]  # each launch gets the full `max_time`
        for stopper in self._early_stoppers():
            if state := states.get(stopper.state_key):
                state["patience"] = stopper.patience
                if state["stopping_reason"] and not self.stopped_early:
                    state |= {"wait_count": 0, "stopping_reason": 0, "stopped_epoch": 0}
        self._point_callbacks_at(self.run)
        for keeper in self._in_run_folder:  # it would forget its best model if the folder has moved
            if state := states.get(keeper.state_key):
                states[keeper.state_key] = _moved(state, state["dirpath"], str(keeper.dirpath))

    def _point_callbacks_at(self, run: Run) -> None:
        for keeper in self._in_run_folder:
            keeper.dirpath = os.path.realpath(run.lightning_checkpoints)
        if self.trainer.profiler.dirpath is None:
            self.trainer.profiler.dirpath = str(run.dir)

    def _check_room_for_replay(self) -> None:
        """Check disk space for a new run. A resumed one already occupies much of what it needs."""
        module, trainer = self.module, self.trainer
        if module.reuses_data and module.replay.save:
            records = min(module.buffer_size, self.clock.total_steps // trainer.world_size)
            size = trainer.num_devices * records * module.experience.record_bytes
            remedy = "Lower model.buffer_size, or set model.replay.save to false."
            folder = Path(self.place.folder or ".").expanduser()
            check_disk("The saved replay buffer", size, folder, remedy)

    # Files, through the Trainer's CheckpointIO plugin.

    def is_of_the_task(self, best: dict[str, Any], monitor: str) -> bool:
        keys = task.OF_AN_EVALUATION if is_eval_column(monitor) else task.OF_A_COLUMN
        return not task.change_of_task(task.changes_between(best, self.origin()), keys)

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
        has_replay = is_last and hasattr(self.module, "experience")

        def write() -> None:
            strategy.save_checkpoint(checkpoint, os.fspath(path), storage_options=storage_options)
            if has_replay and isinstance(strategy.checkpoint_io, AsyncCheckpointIO):
                # Wait for the write, since the old checkpoint still needs the old replay files.
                strategy.checkpoint_io.teardown()

        ranks.on_first(write)
        if has_replay and (folder := self.replay_folder()):
            self.module.experience.remove_unused_files(Path(folder))

    # Stopping.

    def is_finished(self) -> bool:
        return self.stopped_early or self.clock.env_steps >= self.clock.total_steps

    def agree_on_stopping(self) -> None:
        super().agree_on_stopping()
        if self.trainer.should_stop and (stoppers := self._early_stoppers()):
            reasons = (
                stopper.stopping_reason_message
                for stopper in stoppers
                if stopper.stopping_reason.value
            )
            if reason := ranks.first_of(next(reasons, None)):
                self.stopped_early = self.clock.finished = True
                log.info(f"EarlyStopping ends the run. {reason.split(' Signaling')[0]}")
        self.trainer.should_stop |= self.clock.finished

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self._unscored is not None:
            self._score_the_end(self._unscored)
        if self.run is not None and not self.is_finished():
            log.info(
                f"Stopped and saved at {self.clock.env_steps:,} steps. "
                f"To go on, run it again with run_dir {self.run.dir}"
            )

    def _score_the_end(self, saved: dict[str, Any]) -> None:
        assert self.evaluation is not None
        assert self.run is not None
        log.info("Its last evaluation is missing, and is played now.")
        if self.data.eval_on_training_envs and (states := saved["training"]["ranks"]):
            self.data.restore_envs(states[0]["data"])
        score = self.evaluation.score_saved({key: saved[key] for key in SNAPSHOT_ENTRIES})
        if self.trainer.is_global_zero and score.columns:
            self._logger.open(self.run, self.clock.env_steps)
            for callback in self.trainer.callbacks:
                if isinstance(callback, RunCallback):
                    callback.on_last_score(score)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.keep_last_whole_batch()
        super().on_exception(trainer, pl_module, exception)

    def close(self) -> None:
        super().close()
        self._logger.close()

    def release(self) -> None:
        """Release the run folder. Call this after the last save, which a plugin may delay."""
        if self._whereabouts is not None:
            self._whereabouts.close()
            self._whereabouts = None
        self._claim.release()

    def _early_stoppers(self) -> list[EarlyStopping]:
        return self.trainer.early_stopping_callbacks


def _lacks_last_score(run: Run, env_steps: int) -> bool:
    with suppress(InputError):  # a table that is unreadable says nothing
        rows = [row for row in run.metrics() if row["env_steps"] == env_steps]
        return bool(rows) and "eval_return_mean" not in rows[-1]
    return False


def _moved(value: Any, old: str, new: str) -> Any:
    """A ModelCheckpoint's state, with its paths in another folder."""
    if isinstance(value, dict):
        return {_moved(key, old, new): _moved(item, old, new) for key, item in value.items()}
    return (
        new + value.removeprefix(old) if isinstance(value, str) and value.startswith(old) else value
    )
