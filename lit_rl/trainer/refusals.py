"""Early errors for setups that Lightning would silently ignore, or fail on later."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from lightning import Callback, LightningModule
from lightning.pytorch import callbacks
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden

from lit_rl.data.base import BatchSource
from lit_rl.data.replay.settings import Replay
from lit_rl.utils.errors import InputError, check_choice
from lit_rl.utils.notices import log

PRECISIONS = ("32-true", "bf16-mixed", "16-mixed")
UNSUITABLE_CALLBACKS: dict[type, str] = {
    callbacks.GradientAccumulationScheduler: "Raise model.minibatch_size or batch_size.",
    callbacks.StochasticWeightAveraging: "Use WeightAveraging.",
    callbacks.BatchSizeFinder: "Try sizes with sweep.",
    callbacks.LearningRateFinder: "Try rates with sweep.",
    callbacks.ModelPruning: "A pruned layer can't be rebuilt from its checkpoint.",
    callbacks.BasePredictionWriter: "There is no prediction loop. Use lit_rl.load.",
    callbacks.SpikeDetection: "A batch has many losses. Non-finite updates are already skipped.",
}
# Lightning calls these only under automatic optimisation.
_UNCALLED_HOOKS = {
    "configure_gradient_clipping": "Set model.optimizer.max_grad_norm, or clip in",
    "optimizer_step": "Use configure_optimizers, or",
    "optimizer_zero_grad": "Use on_before_zero_grad, or",
}


def check_callbacks(given: Iterable[Callback], unsuitable: Mapping[type, str]) -> None:
    for callback in given:
        for kind, instead in unsuitable.items():
            if isinstance(callback, kind):
                name = type(callback).__name__
                raise InputError(f"trainer.callbacks: {name} does not apply here. {instead}")


def check_setup(trainer: Any, module: LightningModule) -> None:
    if not isinstance(trainer.datamodule, BatchSource):
        raise InputError("Give the envs as datamodule=lit_rl.EnvDataModule(env)")
    check_callbacks(trainer.callbacks, UNSUITABLE_CALLBACKS)
    for callback in trainer.callbacks:
        logs = isinstance(callback, callbacks.LearningRateMonitor | callbacks.DeviceStatsMonitor)
        if logs and not trainer.loggers:
            raise InputError(
                f"{type(callback).__name__} needs a logger, and trainer.logger is false"
            )
    check_choice("trainer.precision", trainer.precision, PRECISIONS)
    strategy = trainer.strategy
    is_known = isinstance(strategy, SingleDeviceStrategy | DDPStrategy)
    if not is_known or isinstance(strategy, DeepSpeedStrategy):
        raise InputError(f"trainer.strategy can't be {type(strategy).__name__}. Use ddp.")
    if module.automatic_optimization:
        raise InputError("A batch holds many updates, so automatic_optimization must stay False")
    for hook, instead in _UNCALLED_HOOKS.items():
        if is_overridden(hook, module, LightningModule):
            raise InputError(
                f"Lightning would never call {hook}. {instead} on_before_optimizer_step."
            )


def check_source(module: Any, data: Any) -> None:
    """Refuse data that the algorithm can't learn from."""
    name, is_offline = type(module).__name__, getattr(data, "dataset", None) is not None
    if module.needs_dataset and not is_offline:
        raise InputError(
            f"{name} learns from data.dataset. Set that to the id of a Minari dataset."
        )
    if is_offline and not module.takes_datasets:
        beside = ", or mix it into replay as data.demonstrations" * module.reuses_data
        raise InputError(f"{name} can't learn from data.dataset alone. Use BC or TD7{beside}.")
    if getattr(data, "held_out", 0) and not module.needs_dataset:
        raise InputError(f"data.held_out is for BC, and {name} would only lose those episodes")
    has_demonstrations = getattr(data, "demonstrations", None) is not None
    if has_demonstrations and not module.reuses_data:
        raise InputError(
            f"data.demonstrations go into replay, which {name} has none of. "
            "Clone them with bc_default, and go on from that run with init_from."
        )
    replay = module.replay if module.reuses_data else Replay()
    if replay.demonstration_share != Replay.demonstration_share and not has_demonstrations:
        raise InputError("model.replay.demonstration_share needs data.demonstrations")


def warn_of_unused_keys(module: Any) -> None:
    """Name each key that is set but has no effect."""
    for key, reason in module.unused_keys().items():
        group, name = key.split(".")
        settings = getattr(module, group)
        if getattr(settings, name) != getattr(type(settings), name):
            log.warning(f"model.{key} has no effect {reason}.")


def check_layers(trainer: Any, module: Any) -> None:
    if module.env_steps == 0:  # a run that has begun goes on as it was
        for policy in module.policy.learners:
            policy.learning.check()
    averages = (x for x in trainer.callbacks if isinstance(x, callbacks.WeightAveraging))
    if any(x._use_buffers for x in averages):
        for name in (name for name, x in module.named_buffers() if x.isinf().any()):
            raise InputError(
                f"WeightAveraging would turn the infinities in {name} into NaN. "
                "Give it use_buffers=False."
            )


def check_reset_steps(module: Any, data: BatchSource) -> None:
    if not data.has_reset_steps:
        return
    cause = "These envs spend a step on each reset"
    remedy = "Make them with autoreset_mode SAME_STEP, or give the single env."
    if getattr(module.network, "memory", None):
        raise InputError(
            f"{cause}, which would fall inside a recurrent policy's sequences. {remedy}"
        )
    if not module.skips_reset_steps:
        raise InputError(
            f"{cause}, which {type(module).__name__} would train on. {remedy} "
            "If it takes its samples from Rollout.minibatches, set skips_reset_steps = True in it."
        )


def check_trainer_flags(trainer: Any) -> None:
    """Refuse these flags before Lightning does, since it would advise automatic optimisation."""
    if trainer.gradient_clip_val:
        raise InputError(
            "gradient_clip_val does not apply here. Set model.optimizer.max_grad_norm."
        )
    if trainer.accumulate_grad_batches != 1:
        raise InputError(
            "accumulate_grad_batches does not apply here. Raise model.minibatch_size or batch_size."
        )


def check_optimizer_keys(module: Any) -> None:
    """Refuse `model.optimizer` keys that the user's own `configure_optimizers` would ignore."""
    if module.used_optimizer_keys:
        return
    for key in ("class_path", "init_args", "lr_scheduler"):
        if getattr(module.optimizer, key):
            raise InputError(
                f"Your configure_optimizers ignores model.optimizer.{key}. "
                "Leave out that key, or call super().configure_optimizers()."
            )
    log.info("Optimiser: yours. Rates and eps from the config count only where it reads them.")


def check_optimizers(trainer: Any) -> None:
    for optimizer in trainer.optimizers:
        if isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
            raise InputError(
                f"{type(optimizer).__name__} can't step here: it needs a closure or sparse "
                "gradients. Try Adam or RMSprop."
            )
    if len(trainer.optimizers) > 1 and getattr(trainer.precision_plugin, "scaler", None):
        raise InputError(
            "With fp16, Lightning changes the loss scale between two optimisers' steps. "
            "Use one optimiser with several groups, or bf16-mixed."
        )
