"""Several ranks from a notebook, where Lightning forks them from the kernel."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch.multiprocessing

from lit_rl.algorithms.base import Algorithm
from lit_rl.errors import InputError, RunError
from lit_rl.policy.policy import Policy
from lit_rl.processes.signals import StopSignals
from lit_rl.runs.checkpoint import read_checkpoint
from lit_rl.runs.folder import Run

if TYPE_CHECKING:
    from lit_rl.training.trainer import Trainer


def fit_in_forks(trainer: "Trainer", model: Algorithm, fit: Callable[[], None]) -> None:
    """Call `fit` in each rank. Then give `model` the policy that they saved, and end alike."""
    launcher: Any = trainer.strategy.launcher

    def as_rank() -> tuple[Path | None, BaseException | None]:
        trainer.strategy._launcher = None  # this is a rank already
        torch.set_num_threads(1)
        trainer.is_forked = True
        ending = None
        try:
            fit()
        except (InputError, RunError, KeyboardInterrupt, SystemExit) as error:
            ending = error
            if isinstance(error, InputError) and not trainer.is_global_zero:
                print(f"error on rank {trainer.global_rank}: {error}", file=sys.stderr, flush=True)
        return trainer.run.dir if hasattr(trainer, "run") else None, ending

    launcher.procs, had_port = [], "MASTER_PORT" in os.environ
    with StopSignals(pass_on=launcher.kill) as signals:
        signals.defer()
        try:
            folder, ending = launcher.launch(as_rank)
        except torch.multiprocessing.ProcessExitedException as error:
            raise RunError(f"A rank has died: {error}. The last checkpoint stands.") from None
        finally:
            if not had_port:  # or every later job from this kernel would want Lightning's one port
                os.environ.pop("MASTER_PORT", None)
    if folder is not None and (run := Run(folder)).last_checkpoint.exists():
        saved = read_checkpoint(run.last_checkpoint)
        model.policy = Policy.from_checkpoint(saved["policy"])
        model.load_progress(saved["training"]["algorithm"])
        model.unfinished_run = run if model.env_steps < trainer.total_steps else None
        trainer.run, trainer.run_dir = run, str(run.dir)
    if ending is not None:
        raise ending
