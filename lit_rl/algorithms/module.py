"""What an algorithm changes in LightningModule: meeting a Trainer, logging, loading and copying."""

import os
from collections.abc import Mapping
from typing import Any, Self

import lightning
import torch
from lightning import LightningModule
from torch import Tensor

from lit_rl.algorithms import weights
from lit_rl.optim.compilation.graph import is_being_traced


class RLModule(LightningModule):
    """A LightningModule whose layers depend on an env, and whose logs count env steps."""

    _fit_only: tuple[str, ...] = ("update", "compiler")

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        # The names logged since the last row, each True if it waits for the end of the epoch.
        self.logged_names: dict[str, bool] = {}
        self.register_state_dict_post_hook(weights.add_blueprint)
        self.register_load_state_dict_pre_hook(weights.drop_blueprint)

    @property
    def trainer(self) -> lightning.Trainer:
        return super().trainer

    @trainer.setter
    def trainer(self, trainer: lightning.Trainer | None) -> None:
        # Not in `configure_callbacks` or `setup`, which a subclass may override without super().
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if trainer is not None:
            # The one upward import: Lightning's own Trainer has no other way to get a session.
            from lit_rl.trainer.lightning_plan import attach

            attach(trainer)

    def validation_step(self, batch: dict[str, Tensor], batch_idx: int) -> Any:
        """The batch has the `returns` and `lengths` of this rank's evaluation episodes."""

    def log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        """Adds a column to the next row. Lightning itself would log it against its own step."""
        if is_being_traced(value):
            raise RuntimeError("a graph can't call self.log; return the term from the loss")
        if self._trainer is None or self.trainer.state.fn != "fit":
            return super().log(name, value, *args, **kwargs)
        is_hidden, kwargs["logger"] = kwargs.get("logger") is False, False
        super().log(name, value, *args, **kwargs)
        if is_hidden:
            return None
        on_epoch, on_step = kwargs.get("on_epoch"), kwargs.get("on_step")
        waits = bool(on_epoch) and on_step is False and not self.trainer.validating
        self.logged_names |= {name: waits, f"{name}_step": False, f"{name}_epoch": True}
        return None

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | os.PathLike[str],
        map_location: Any = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        **keys: Any,
    ) -> Self:
        """The module in a checkpoint or run folder, on the CPU. `keys` replace its arguments."""
        module = weights.load_module(cls, checkpoint_path, keys, strict is not False)
        return module.to(map_location) if isinstance(map_location, str | torch.device) else module

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """If the policy is not built yet, build it first from the spaces in the checkpoint."""
        if not hasattr(self, "policy") and state_dict.get(weights.BLUEPRINT):
            weights.build_from(self, state_dict[weights.BLUEPRINT])
        return super().load_state_dict(state_dict, strict, assign)

    def __getstate__(self) -> dict[str, Any]:
        """Copies, such as WeightAveraging's, leave out compiled graphs and the replay buffer."""
        return {k: x for k, x in super().__getstate__().items() if k not in self._fit_only}
