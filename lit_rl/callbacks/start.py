"""Starting a run or resuming one. Only the first rank touches the disk."""

from pathlib import Path
from typing import Any

from filelock import BaseFileLock

from lit_rl.callbacks.base import RunCallback
from lit_rl.errors import InputError
from lit_rl.notices import log
from lit_rl.processes import ranks
from lit_rl.runs.changes import Changes, changed_settings, check_resumable, check_same_units, within
from lit_rl.runs.checkpoint import CorruptCheckpoint, read_checkpoint
from lit_rl.runs.folder import Run, find_checkpoint, new_run, record_setup
from lit_rl.runs.lock import lock_run
from lit_rl.runs.state import restore_episodes, restore_learner, restore_rank, start_episodes


class Start(RunCallback):
    """Writes nothing until everything that bad input could break has been built."""

    def __init__(self) -> None:
        self._lock: BaseFileLock | None = None
        self._changes: Changes = {}

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        run, saved = ranks.on_first(self._find_run)
        if saved is None:
            self._begin()
        else:
            trainer.run = run
            self._resume(saved)
        self._resumed_at = None if saved is None else saved["env_steps"]

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._resumed_at is None:
            trainer.run = ranks.on_first(self._create_run)
            log.info(f"Run folder: {trainer.run.dir}")
        trainer.run_dir = trainer.config["run_dir"] = str(trainer.run.dir)
        pl_module.unfinished_run = trainer.run
        # The checkpoint comes first: it is what makes the folder a run that can be resumed.
        if self._resumed_at is None:
            trainer.save_checkpoint(trainer.run.last_checkpoint)
        superseded_at = self._resumed_at if self._changes else None
        ranks.on_first(lambda: record_setup(trainer.run, trainer.config, superseded_at))

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.finished:
            pl_module.unfinished_run = None

    def close(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def _chosen_run(self) -> Run | None:
        folder = self.trainer.run_dir or self.trainer.algorithm.unfinished_run
        return Run(Path(folder).expanduser().absolute()) if folder else None

    def _find_run(self) -> tuple[Run | None, dict[str, Any] | None]:
        run = self._chosen_run()
        if run is None or not run.last_checkpoint.exists():
            return run, None
        self._lock = lock_run(run)
        try:
            saved = read_checkpoint(run.last_checkpoint)
        except CorruptCheckpoint as error:
            remedy = "Copy a numbered checkpoint over it, or start a new run with init_from."
            raise InputError(f"{error}. {remedy}") from None
        if "training" not in saved:
            raise InputError(f"{run.last_checkpoint} holds only a policy. Use it with init_from.")
        return run, saved

    def _create_run(self) -> Run:
        run = self._chosen_run() or new_run(self.trainer.run_name)
        self._lock = lock_run(run)
        for path in (run.config_file, run.metrics_file, *run.last_checkpoint.parent.glob("*.ckpt")):
            if path.exists():
                raise InputError(
                    f"{run.dir} had no checkpoints/last.ckpt to resume from, and a new run would "
                    f"overwrite its {path.name}. Give another run_dir."
                )
        run.last_checkpoint.parent.mkdir(exist_ok=True)
        return run

    def _begin(self) -> None:
        trainer = self.trainer
        if trainer.finished:
            steps = trainer.algorithm.env_steps
            raise InputError(f"This model has already taken {steps:,} steps. Raise total_steps.")
        if (source := trainer.init_from) and trainer.algorithm.env_steps == 0:
            saved = ranks.on_first(lambda: read_checkpoint(find_checkpoint(source)))
            trainer.algorithm.policy.load_weights(saved["policy"], same_spaces=False)
            check_same_units(changed_settings(saved["config"], trainer.config))
            log.info(f"Starting from the weights of {source}.")
        trainer.data.open_collector()
        start_episodes(trainer)

    def _resume(self, saved: dict[str, Any]) -> None:
        trainer, run, steps = self.trainer, self.trainer.run, saved["env_steps"]
        self._changes = changed_settings(saved["config"], trainer.config)
        check_resumable(run, self._changes, finished=steps >= trainer.total_steps)
        restore_learner(trainer, saved)
        if trainer.finished:
            log.info(f"{run.dir} is done, at {steps:,} steps. Raise total_steps to train it on.")
            return
        log.info(f"Resuming {run.dir} at {steps:,} steps.")
        for key, (old, new) in self._changes.items():
            log.info(f"{key} changes from {old} to {new}.")
        trainer.data.open_collector()
        env_keys = ("data.num_envs", "data.env_kwargs", "data.wrappers", "data.collector")
        obstacle = next((f"{key} changed" for key in self._changes if within(key, *env_keys)), None)
        obstacle = obstacle or restore_episodes(trainer, saved)
        if obstacle:
            start_episodes(trainer)
        if reason := ranks.first_of(obstacle):
            log.warning(f"This resume is not exact: episodes restart, because {reason}.")
        restore_rank(trainer, saved)
        meaning = (
            "data.env_kwargs",
            "data.wrappers",
            "data.clip_rewards",
            "data.life_loss_terminals",
        )
        stale = [key for key in self._changes if within(key, *meaning)]
        if stale and trainer.algorithm.reuses_data:
            log.warning(f"The replay buffer still holds steps taken with the old {stale[0]}.")
