"""Playing against earlier snapshots of the policy."""

from collections.abc import Sequence
from typing import Any

from lit_rl.callbacks.base import Row, RunCallback
from lit_rl.config_values import whole
from lit_rl.errors import InputError, check_range
from lit_rl.policy.policy import Policy


class SelfPlay(RunCallback):
    """Keeps a pool of snapshots, and hands it to each training env's `set_opponents`.

    An opponent is a function from an observation to a greedy action, or None for the env's own.

    Args:
        every: Add a snapshot at this cadence in env steps. The games in progress then start anew,
            so that a resume can replay them against the pool that it has.
        pool_size: The latest snapshots that are kept.
        keep_default: Whether the env's own opponent stays in the pool, beside them.
    """

    def __init__(
        self, every: int | float = 100_000, pool_size: int = 5, keep_default: bool = True
    ) -> None:
        check_range("SelfPlay's every", every, at_least=1)
        check_range("SelfPlay's pool_size", pool_size, at_least=1, at_most=100)
        self.every, self.pool_size, self.keep_default = whole(every), pool_size, keep_default
        self.pool: list[dict[str, Any]] = []

    @property
    def cadences(self) -> Sequence[int]:
        return [self.every]

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if pl_module.policy.memory_width:
            raise InputError("SelfPlay's opponents share a policy, so it can't have memory")
        try:
            self._set_pool(self.pool)
        except InputError as error:
            raise InputError(f"SelfPlay can't hand over its opponents. {error}") from None

    def state_dict(self) -> dict[str, Any]:
        return {"pool": self.pool}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._set_pool(state_dict["pool"])

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self.clock.crossed(self.every):
            self._set_pool([*self.pool, pl_module.policy.to_checkpoint()])
            trainer.datamodule.start_episodes(self.clock.env_steps)
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)

    def on_row(self, row: Row) -> None:
        row["self_play_pool"] = len(self.pool)

    def _set_pool(self, pool: list[dict[str, Any]]) -> None:
        self.pool = pool[-self.pool_size :]
        opponents: list[Any] = [Policy.from_checkpoint(saved).act for saved in self.pool]
        default = [None] if self.keep_default or not opponents else []
        self.trainer.datamodule.call_envs("set_opponents", default + opponents)
