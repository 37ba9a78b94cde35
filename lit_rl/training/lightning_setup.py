"""Fitting Lightning's Trainer to reinforcement learning: its arguments, and its chatter."""

import logging
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import callbacks as lightning_callbacks

from lit_rl.errors import InputError, suggestion
from lit_rl.training.devices import choose_devices, choose_precision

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
)
REPLACED = {
    "max_steps": "total_steps",
    "max_epochs": "total_steps",
    "gradient_clip_val": "model.optimizer.max_grad_norm",
    "accumulate_grad_batches": "model.minibatch_size",
    "val_check_interval": "eval_every",
    "default_root_dir": "run_dir",
}
_UNSUITABLE_CALLBACKS = {
    lightning_callbacks.Checkpoint: "Use checkpoint_every and keep_every.",
    lightning_callbacks.ProgressBar: "Progress is already shown, in env steps.",
    lightning_callbacks.LearningRateMonitor: "The learning rate is already logged.",
    lightning_callbacks.EarlyStopping: "It acts between epochs; set trainer.should_stop instead.",
}
_FIXED = {
    "max_epochs": -1,
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "enable_progress_bar": False,
    "enable_autolog_hparams": False,
    "use_distributed_sampler": False,
    "log_every_n_steps": sys.maxsize,  # rows reach the loggers by env step, through a callback
}


def lightning_arguments(given: Mapping[str, Any], own: Iterable[str]) -> dict[str, Any]:
    """Arguments for Lightning's constructor, from the user's. `own` are our Trainer's keys."""
    for name in given:
        if name in REPLACED:
            raise InputError(f"trainer.{name} does not apply here. Use {REPLACED[name]}.")
        if name not in SUPPORTED:
            raise InputError(f"Unknown key trainer.{name}.{suggestion(name, [*SUPPORTED, *own])}")
    logger, callbacks = given.get("logger"), given.get("callbacks") or []
    callbacks = list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]
    for callback in callbacks:
        for kind, instead in _UNSUITABLE_CALLBACKS.items():
            if isinstance(callback, kind):
                raise InputError(
                    f"trainer.callbacks: {type(callback).__name__} does not apply here. {instead}"
                )
    arguments = {**given, **choose_devices(given)}
    if arguments.get("strategy") == "ddp" and (hasattr(sys, "ps1") or sys.flags.interactive):
        arguments["strategy"] = "ddp_notebook"  # there is no script for the ranks to run
    if arguments.get("precision") == "auto":
        arguments["precision"] = choose_precision(arguments.get("accelerator", "auto"))
    return {
        **arguments,
        **_FIXED,
        "logger": False if logger in (None, True) else logger,
        "callbacks": callbacks,
    }


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide its banners, and its warnings about choices that we make on purpose."""
    loggers = [logging.getLogger(f"lightning.{part}") for part in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            for expected in (
                ".*in eval mode",
                ".*LeafSpec",
                ".*logging interval",
                "GPU available",
                ".*length.* is zero",
            ):
                warnings.filterwarnings("ignore", expected)
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
