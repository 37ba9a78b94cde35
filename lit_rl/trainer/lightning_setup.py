"""Adapting Lightning's Trainer to reinforcement learning: its arguments and its messages."""

import logging
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import callbacks as lightning_callbacks

from lit_rl.trainer.callbacks.evaluation import Evaluation
from lit_rl.trainer.devices import choose_devices, choose_precision, is_interactive
from lit_rl.trainer.refusals import UNSUITABLE_CALLBACKS, check_callbacks
from lit_rl.trainer.slurm import slurm_arguments
from lit_rl.utils.errors import InputError, suggestion
from lit_rl.utils.sb3_names import sb3_hint

# Lightning's other arguments count epochs or act on automatic optimisation, and would be ignored.
SUPPORTED = (
    "accelerator",
    "devices",
    "num_nodes",
    "strategy",
    "precision",
    "logger",
    "callbacks",
    "plugins",
    "enable_progress_bar",
    "deterministic",
    "benchmark",
    "detect_anomaly",
    "profiler",
    "max_time",
)
REPLACED = {
    "max_steps": "total_steps",
    "max_epochs": "total_steps",
    "gradient_clip_val": "model.optimizer.max_grad_norm",
    "accumulate_grad_batches": "model.minibatch_size",
    "val_check_interval": "eval_every",
    "default_root_dir": "run_dir",
}
_UNSUITABLE_CALLBACKS = UNSUITABLE_CALLBACKS | {
    lightning_callbacks.ProgressBar: "Progress is already shown, in env steps.",
    lightning_callbacks.OnExceptionCheckpoint: "A run goes on from its own last.ckpt.",
    Evaluation: "Use eval_every, eval_episodes and eval_max_steps.",
}
_BANNER_LOGGERS = (
    "pytorch.utilities.rank_zero",
    "pytorch.accelerators.cuda",
    "fabric.utilities.rank_zero",
    "fabric.utilities.distributed",
)
_BANNERS = re.compile(
    r"GPU available|TPU available|Tip:|Using .*Precision|Initializing distributed|LOCAL_RANK"
    r"|distributed_backend=|`Trainer.fit` stopped|static graph|current_model_state"
)
_FIXED = {
    "max_epochs": -1,
    "enable_checkpointing": True,  # ours counts as one, so Lightning adds none
    "enable_model_summary": False,
    "enable_progress_bar": False,
    "enable_autolog_hparams": False,
    "use_distributed_sampler": False,
    "log_every_n_steps": 1,
}


def lightning_arguments(given: Mapping[str, Any], own: Iterable[str]) -> dict[str, Any]:
    """Arguments for Lightning's constructor, from the user's. `own` are our Trainer's keys."""
    for name in given:
        if name in REPLACED:
            raise InputError(f"trainer.{name} does not apply here. Use {REPLACED[name]}.")
        if name not in SUPPORTED:
            hint = sb3_hint(name, is_off_policy=False) or suggestion(name, [*SUPPORTED, *own])
            raise InputError(f"Unknown key trainer.{name}.{hint}")
    logger, callbacks = given.get("logger"), _as_list(given.get("callbacks") or [])
    check_callbacks(callbacks, _UNSUITABLE_CALLBACKS)
    if given.get("max_time") and any(isinstance(x, lightning_callbacks.Timer) for x in callbacks):
        raise InputError("Give trainer.max_time or a Timer, not both")
    slurm = slurm_arguments(_as_list(given.get("plugins") or []))
    arguments = {**given, **slurm, **choose_devices({**given, **slurm}, "num_nodes" in slurm)}
    if arguments.get("strategy") == "ddp" and is_interactive():
        arguments["strategy"] = "ddp_notebook"  # there is no script for the ranks to run
    if arguments.get("precision") == "auto":
        arguments["precision"] = choose_precision(arguments.get("accelerator", "auto"))
    return {
        **arguments,
        **_FIXED,
        "logger": [] if logger in (None, True, False) else _as_list(logger),
        "callbacks": callbacks,
    }


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide its banners, and its warnings about choices that we make on purpose."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return not _BANNERS.search(record.getMessage())

    loggers = [logging.getLogger(f"lightning.{name}") for name in _BANNER_LOGGERS]
    for logger in loggers:
        logger.addFilter(is_wanted)
    try:
        with warnings.catch_warnings():
            for expected in (
                ".*LeafSpec",
                "GPU available",
                "Using ModelCheckpoint with manual optimization",
                "Checkpoint directory .* is not empty",
            ):
                warnings.filterwarnings("ignore", expected)
            yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_wanted)
