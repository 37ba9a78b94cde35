"""Every use of Lightning's private API. tests/loop/test_internals.py names any that has moved.

Lightning's words keep their meaning: a step is an update, a batch is a collected batch, an epoch
is the stretch between two evaluations, and validation is evaluation. Its loops can't end an epoch
on a count of env steps or count a compiled step, so a few of their methods are replaced here.
"""

import atexit
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, partial
from typing import Any, Protocol

import torch
import torch.distributed as dist
from lightning import Callback
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ModelCheckpoint
from lightning.pytorch.core.optimizer import _configure_optimizers, _validate_optimizers_attached
from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.plugins.io.wrapper import _WrappingCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers import multiprocessing as forking
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer import trainer as trainer_module
from lightning.pytorch.trainer.connectors.accelerator_connector import _set_torch_flags
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import Tensor
from torch.distributed.constants import default_pg_timeout
from torch.optim import Optimizer

from lit_rl.utils.errors import InputError
from lit_rl.utils.processes import ranks
from lit_rl.utils.processes.launcher import torchrun_hosts_the_store
from lit_rl.utils.processes.loopback import loopback_interface, loopback_store


class Driver(Protocol):
    """What the loops ask of the session."""

    @property
    def numbers_batches_across_epochs(self) -> bool: ...
    def batches_in_epoch(self) -> int: ...
    def planned_length(self) -> tuple[float, float]: ...
    def postpone_stop(self) -> None: ...
    def end_batch(self) -> bool: ...
    def end_epoch(self) -> None: ...
    def between_batches(self) -> None: ...
    def can_monitor(self, callback: Callback) -> bool: ...


class Keeper(Protocol):
    """What saving and restoring ask of it."""

    def checkpoint_to_resume(self, path: Any) -> dict[str, Any] | None: ...
    def restore_module(self, checkpoint: dict[str, Any]) -> None: ...
    def restore_optimizers(self) -> None: ...
    def complete_checkpoint(self, checkpoint: dict[str, Any]) -> dict[str, Any]: ...


def install(trainer: Any, driver: Driver, keeper: Keeper) -> None:
    """Replace the loops' classes in place, since they already hold the settings and data."""
    for part, kind, its_driver in (
        (trainer.fit_loop, _Epochs, driver),
        (trainer.fit_loop.epoch_loop, _Batches, driver),
        (trainer._checkpoint_connector, _Checkpoints, keeper),
    ):
        part.__class__, part.driver = kind, its_driver
    trainer.strategy.setup_optimizers = partial(_setup_optimizers, driver)


class _Epochs(_FitLoop):
    driver: Driver

    def on_advance_start(self) -> None:
        self.max_batches = self.driver.batches_in_epoch()  # only progress bars read it
        super().on_advance_start()
        self.driver.postpone_stop()

    def _warn_if_modules_in_eval_mode(self) -> None:
        """Skip the warning, because the policy is in eval mode on purpose."""

    def on_advance_end(self) -> None:
        batches: Any = self.epoch_loop.batch_progress.current
        if batches.processed > batches.completed:
            raise InputError(
                "on_train_batch_start can't skip a collected batch by returning -1. "
                "Return early from training_step, or set trainer.should_stop."
            )
        is_whole = self.epoch_loop.batch_progress.is_last_batch
        # `end_epoch` must run once, before the monitoring callbacks save their checkpoints.
        # Lightning calls those callbacks last.
        end_epoch = cache(self.driver.end_epoch)

        def is_ready(callback: Callback) -> bool:
            if is_whole:
                end_epoch()
            return is_whole and self.driver.can_monitor(callback)

        with _monitors_only_if(self.trainer, "on_train_epoch_end", is_ready):
            super().on_advance_end()
        if is_whole:
            end_epoch()
            self.driver.between_batches()


class _Batches(_TrainingEpochLoop):
    driver: Driver

    @property
    def batch_idx(self) -> int:
        across_epochs = self.driver.numbers_batches_across_epochs
        return self.total_batch_idx if across_epochs else super().batch_idx

    def on_advance_end(self, data_fetcher: Any) -> None:
        self.batch_progress.is_last_batch = self.driver.end_batch()
        logged_step = self._batches_that_stepped
        super().on_advance_end(data_fetcher)
        self._batches_that_stepped = logged_step
        if not self.batch_progress.is_last_batch:
            self.driver.between_batches()

    def _num_ready_batches_reached(self) -> bool:
        return self.batch_progress.is_last_batch

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        """Never. `validate` runs earlier, so that `on_train_batch_end` sees the scores."""
        return False


class _Checkpoints(_CheckpointConnector):
    driver: Keeper

    def resume_start(self, checkpoint_path: Any = None, weights_only: bool | None = None) -> None:
        self._ckpt_path = checkpoint_path
        self._loaded_checkpoint = self.driver.checkpoint_to_resume(checkpoint_path) or {}

    def restore_model(self) -> None:
        if checkpoint := self._loaded_checkpoint:
            call._call_lightning_module_hook(self.trainer, "on_load_checkpoint", checkpoint)
            self.driver.restore_module(checkpoint)

    def restore_training_state(self) -> None:
        self.driver.restore_optimizers()

    def dump_checkpoint(self, weights_only: bool | None = None) -> dict[str, Any]:
        return self.driver.complete_checkpoint(super().dump_checkpoint(bool(weights_only)))


def _setup_optimizers(driver: Driver, trainer: Any) -> None:
    """Replace Lightning's version, which drops a scheduler's `monitor` in manual optimisation."""
    loop, (epochs, updates) = trainer.fit_loop, driver.planned_length()
    loop.setup_data()
    before = loop.max_epochs, loop.max_batches
    if math.isfinite(updates) and trainer.max_steps == -1:
        # Schedulers are sized by `max_epochs` and by `estimated_stepping_batches`, their product.
        loop.max_epochs, loop.max_batches = int(epochs), math.ceil(updates / epochs)
    configured = call._call_lightning_module_hook(trainer, "configure_optimizers")
    loop.max_epochs, loop.max_batches = before
    optimizers, schedulers, monitor = _configure_optimizers(configured)
    entries = [x if isinstance(x, dict) else {"scheduler": x} for x in schedulers]
    configs = [LRSchedulerConfig(**{"monitor": monitor} | entry) for entry in entries]
    _validate_optimizers_attached(optimizers, configs)
    for optimizer in optimizers:
        # A scheduler can't see a compiled step, and would warn that the optimiser never stepped.
        optimizer._opt_called = True
    trainer.strategy.optimizers, trainer.strategy.lr_scheduler_configs = optimizers, configs


@contextmanager
def _monitors_only_if(trainer: Any, hook: str, ready: Callable[[Callback], bool]) -> Iterator[None]:
    def guarded(callback: Callback, method: Callable[..., None], *arguments: Any) -> None:
        if ready(callback):
            method(*arguments)

    monitors = [x for x in trainer.callbacks if isinstance(x, EarlyStopping | Checkpoint)]
    for callback in monitors:
        setattr(callback, hook, partial(guarded, callback, getattr(callback, hook)))
    try:
        yield
    finally:
        for callback in monitors:
            delattr(callback, hook)


def validate(trainer: Any) -> None:
    """Run the validation loop and its hooks now, from within `on_train_batch_end`."""
    loop, connector = trainer.fit_loop.epoch_loop, trainer._logger_connector
    first_iteration, trainer.validating = connector._first_loop_iter, True
    with _monitors_only_if(trainer, "on_validation_end", loop.driver.can_monitor):
        loop.val_loop.run()
    trainer.training, connector._first_loop_iter = True, first_iteration


def step_optimizers(
    trainer: Any, optimizers: Sequence[Optimizer], clip: Callable[[Optimizer], None]
) -> None:
    """Step all optimisers, and count that as one `global_step`.

    `clip` runs once, after `on_before_optimizer_step` has run for every optimiser.
    """

    def before_step(_: Any, optimizer: Optimizer) -> None:
        if optimizer is optimizers[0]:
            for each in optimizers:
                call_hooks(trainer, "on_before_optimizer_step", each)
            clip(optimizer)

    plugin = trainer.precision_plugin
    plugin._after_closure = before_step
    try:
        with trainer.profiler.profile("optimizer_step"):
            for optimizer in optimizers:
                trainer.strategy.optimizer_step(optimizer, lambda: None)
    finally:
        del plugin._after_closure
    count_steps(trainer, 1)


def backward_without_hooks(trainer: Any, loss: Tensor) -> None:
    trainer.strategy.pre_backward(loss)
    loss.backward()
    trainer.strategy.post_backward(loss)


def call_hooks(trainer: Any, name: str, *arguments: Any) -> None:
    call._call_callback_hooks(trainer, name, *arguments)
    call._call_lightning_module_hook(trainer, name, *arguments)


def count_steps(trainer: Any, count: int) -> None:
    """Advance `global_step`."""
    trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_by(count)


def set_progress(trainer: Any, steps: int, epochs: int) -> None:
    """Set `global_step` and `current_epoch`, as at the start of an epoch."""
    loop = trainer.fit_loop
    loop.epoch_loop.batch_progress.reset()
    for progress, count in (
        (loop.epoch_loop.manual_optimization.optim_step_progress, steps),
        (loop.epoch_progress, epochs),
    ):
        progress.reset()
        progress.increment_by(count)


def set_logged_step(trainer: Any, step: int) -> None:
    """Set the step at which callbacks such as LearningRateMonitor log."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


def detects_anomalies(trainer: Any) -> bool:
    return trainer._detect_anomaly


def triggers_of(callback: ModelCheckpoint) -> tuple[int, float]:
    """Return the callback's save interval in steps and in seconds: 0 and infinity if unset."""
    interval = callback._train_time_interval
    return callback._every_n_train_steps, interval.total_seconds() if interval else math.inf


def save_with(callback: ModelCheckpoint, trainer: Any) -> None:
    if not callback._should_skip_saving_checkpoint(trainer):
        candidates = callback._monitor_candidates(trainer)
        callback._save_topk_checkpoint(trainer, candidates)
        callback._save_last_checkpoint(trainer, candidates)


def dump_checkpoint(trainer: Any, weights_only: bool | None) -> dict[str, Any]:
    return trainer._checkpoint_connector.dump_checkpoint(weights_only)


def leave_signals_alone(trainer: Any) -> None:
    trainer._signal_connector.register_signal_handlers = lambda: None


def set_default_checkpoint_io(trainer: Any, default: CheckpointIO) -> None:
    """Use `default` unless the user gave a plugin. A wrapper such as AsyncCheckpointIO wraps it."""
    given = trainer.strategy._checkpoint_io
    if given is None:
        trainer.strategy.checkpoint_io = default
    elif isinstance(given, _WrappingCheckpointIO) and given.checkpoint_io is None:
        given.checkpoint_io = default


def process_group_settings(trainer: Any) -> tuple[str | None, timedelta]:
    """Return DDP's process group backend and timeout. The backend is None without DDP."""
    strategy = trainer.strategy
    if not isinstance(strategy, DDPStrategy):
        return None, default_pg_timeout
    return strategy._get_process_group_backend(), strategy._timeout or default_pg_timeout


def keep_one_node_on_loopback(trainer: Any) -> None:
    """Call this before the ranks connect. Lightning's process group would listen on the network."""
    if isinstance(trainer.strategy, DDPStrategy) and trainer.num_nodes == 1:
        trainer.strategy.setup_distributed = partial(_setup_on_loopback, trainer)  # type: ignore[method-assign]


def _setup_on_loopback(trainer: Any) -> None:
    strategy = trainer.strategy
    strategy.set_world_ranks()
    with loopback_interface():
        if not (dist.is_initialized() or torchrun_hosts_the_store()):
            backend, timeout = process_group_settings(trainer)
            rank, size, device = strategy.global_rank, strategy.world_size, strategy.root_device
            dist.init_process_group(
                backend,
                store=loopback_store(strategy.cluster_environment.main_port, rank, size, timeout),
                rank=rank,
                world_size=size,
                timeout=timeout,
                device_id=None if device.type == "cpu" else device,
            )
            atexit.register(ranks.disband)
        type(strategy).setup_distributed(strategy)


def set_torch_flags(deterministic: Any, benchmark: bool | None) -> None:
    """Set the process-wide flags that Lightning's constructor does."""
    _set_torch_flags(deterministic=deterministic, benchmark=benchmark)


def ddp_is_customized(trainer: Any) -> bool:
    """Whether DDP has a communication hook or an option, and so may do more than average."""
    options = getattr(trainer.strategy, "_ddp_kwargs", {}).keys() - {"find_unused_parameters"}
    return bool(options or vars(trainer.strategy.model).get("_comm_hooks"))


def spawns(trainer: Any) -> bool:
    return getattr(trainer.strategy, "_start_method", None) == "spawn"


def move_to_cpu(trainer: Any) -> None:
    """Switch a single-rank trainer to the CPU. Call this before the module moves to its device."""
    trainer.strategy._root_device = torch.device("cpu")
    trainer.strategy.accelerator = CPUAccelerator()


@contextmanager
def cuda_left_alone(trainer: Any) -> Iterator[None]:
    """Keep Lightning from initialising CUDA to save RNG state on a CPU run, which blocks forks."""
    before = trainer_module.isolate_rng, forking._check_bad_cuda_fork

    def isolate_rng() -> Any:
        return before[0](include_cuda=trainer.strategy.root_device.type == "cuda")

    trainer_module.isolate_rng = isolate_rng  # type: ignore[assignment]
    forking._check_bad_cuda_fork = lambda: None  # `fit_in_forks` checks this, for GPU runs only
    try:
        yield
    finally:
        trainer_module.isolate_rng, forking._check_bad_cuda_fork = before


def forget_launcher(trainer: Any) -> None:
    """Keep a process that is already a rank from launching more ranks."""
    trainer.strategy._launcher = None
