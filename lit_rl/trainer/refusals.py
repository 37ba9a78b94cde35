"""Early errors for setups that Lightning would silently ignore, or fail on later."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from lightning import Callback, LightningModule
from lightning.pytorch import callbacks
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden

from lit_rl.data.base import BatchSource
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


def check_setup(trainer: Any, module: LightningModule, stage: str) -> None:
    if stage == "fit" and (torch.is_inference_mode_enabled() or torch.is_autocast_enabled("cpu")):
        raise InputError("Call fit outside inference_mode and autocast. See trainer.precision.")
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


def _check_optimizer_keys(module: Any) -> None:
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


def check_optimizers(trainer: Any, module: Any) -> None:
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
    _check_optimizer_keys(module)
