"""Opening the run folder, once everything that bad input could break has been built."""

from pathlib import Path
from typing import Any

from lit_rl.callbacks.base import RunCallback
from lit_rl.errors import InputError
from lit_rl.notices import log
from lit_rl.random_state import seed_globals
from lit_rl.runs.folder import Run, new_run, record_setup
from lit_rl.seeding import Stream, spawn_seed


class Start(RunCallback):
    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        seed_globals(
            spawn_seed(trainer.seed, Stream.RANK, trainer.global_rank, pl_module.env_steps)
        )
        trainer.data.start_collector()
        chosen = trainer.run_dir and Run(Path(trainer.run_dir).expanduser().absolute())
        trainer.run = run = chosen or new_run(trainer.run_name)
        if run.config_file.exists():
            raise InputError(f"{run.dir} already holds a run")
        run.last_checkpoint.parent.mkdir(parents=True)
        trainer.config["run_dir"] = str(run.dir)
        record_setup(run, trainer.config)
        log.info(f"Run folder: {run.dir}")
