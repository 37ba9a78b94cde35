"""Several ranks from a notebook, where Lightning forks them from the kernel."""

import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning
import torch.multiprocessing

from lit_rl.algorithms.base import Algorithm
from lit_rl.policy.run_folder import Run
from lit_rl.trainer.run_folder import RunFolder
from lit_rl.utils import internals
from lit_rl.utils.errors import InputError, RunError
from lit_rl.utils.processes.signals import StopSignals

_REMEDY = "Restart the kernel and make this fit the first, or run it as a script."


def fit_in_forks(
    trainer: lightning.Trainer, place: RunFolder, model: Algorithm, fit: Callable[[], None]
) -> None:
    """Call `fit` in each rank. Then load their checkpoint into `model`, and raise their error."""
    launcher: Any = trainer.strategy.launcher
    if trainer.strategy.accelerator.name() != "cpu" and torch.cuda.is_initialized():  # type: ignore[union-attr]
        raise InputError(
            "This process has used CUDA, as an earlier fit and precision auto do, so it can't "
            f"fork ranks for GPUs. {_REMEDY}"
        )

    def as_rank() -> tuple[Path | None, bool, BaseException | None]:
        internals.forget_launcher(trainer)
        torch.set_num_threads(1)
        place.is_forked = True
        ending = None
        try:
            fit()
        except (InputError, RunError, KeyboardInterrupt, SystemExit) as error:
            ending = error
            if isinstance(error, InputError) and not trainer.is_global_zero:
                print(f"error on rank {trainer.global_rank}: {error}", file=sys.stderr, flush=True)
        except RuntimeError as error:
            if not re.search("fork-based multiprocessing|CUDA in forked subprocess", str(error)):
                raise
            cause = "On a machine with a GPU, torch can't fork ranks after training or using CUDA."
            ending = InputError(f"{cause} {_REMEDY}")
        return place.run.dir if place.run else None, model.run_clock.finished, ending

    launcher.procs, had_port = [], "MASTER_PORT" in os.environ
    with StopSignals(pass_on=launcher.kill) as signals:
        signals.defer()
        try:
            folder, model.run_clock.finished, ending = launcher.launch(as_rank)
        except torch.multiprocessing.ProcessExitedException as error:
            raise RunError(f"A rank has died: {error}. The last checkpoint stands.") from None
        finally:
            if not had_port:  # or all later jobs from this kernel would compete for one port
                os.environ.pop("MASTER_PORT", None)
    place.trainer = trainer
    if folder is not None and (saved := place.read(Run(folder).last_checkpoint)):
        model.load_state_dict(saved["state_dict"], strict=False)
        model.run_clock.load_state_dict(saved["training"]["clock"])
        model.policy.masked = saved["policy"]["masked"]
        place.run = place.folder = Run(folder)
    if ending is not None:
        raise ending
