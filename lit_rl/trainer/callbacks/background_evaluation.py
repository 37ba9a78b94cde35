"""Evaluation in a process of its own, while training goes on."""

import math
import time
from typing import Any, Literal

from lit_rl.envs.info import KnownKeys
from lit_rl.policy.compatibility import check_spaces
from lit_rl.policy.playing import Episode, envs_to_play
from lit_rl.policy.scorer import Scorer
from lit_rl.trainer.callbacks.base import Row
from lit_rl.trainer.callbacks.evaluation import Evaluation, beside_the_training_envs
from lit_rl.utils.errors import InputError, RunError
from lit_rl.utils.notices import log
from lit_rl.utils.processes import ranks
from lit_rl.utils.processes.helper import Helper, close_all


class BackgroundEvaluation(Evaluation):
    """Rank 0 sends policy snapshots. While one is evaluated, only the newest other is queued."""

    _helper: Helper | None = None  # holds a `Scorer`

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._snapshots: list[dict[str, Any]] = []  # unscored, oldest first
        self._is_retry = self._waits = False

    def wait_for_results(self, column: str) -> None:
        self._waits = True
        log.info(f"Training waits for each evaluation, because {column} is monitored.")

    def state_dict(self) -> dict[str, Any]:
        return {"snapshots": self._snapshots, "info_keys": list(self._info_keys.known)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._snapshots = state_dict["snapshots"]
        self._info_keys = KnownKeys(state_dict["info_keys"])

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        if trainer.is_global_zero and self._snapshots:
            self._collect(outputs["metrics"], wait=False)

    def after_hooks(self, row: Row) -> None:
        if self.trainer.is_global_zero and self.clock.finished:  # EarlyStopping has ended the run
            self._collect(row, wait=True)

    def _open(self) -> None:
        if self.trainer.datamodule.eval_on_training_envs:
            raise InputError(
                "eval_process needs envs of its own. Leave out data.eval_on_training_envs."
            )
        ranks.on_first(self._check_process)

    def _check_process(self) -> None:
        helper = self._start_process()
        with beside_the_training_envs():
            spaces = self._answer(helper)
        check_spaces(self.trainer.lightning_module.policy, spaces)
        helper.send("check_snapshot", _for_scoring(self._snapshot()))
        self._answer(helper)

    def _evaluate(self, saved: dict[str, Any] | None = None) -> tuple[list[Episode], Row]:
        self._checked_at = self.clock.env_steps
        columns: Row = {}
        if self.trainer.is_global_zero:
            self._snapshots[1:] = []
            self._snapshots.append(saved or self._snapshot())
            self._collect(columns, wait=self._waits or self.clock.finished)
        columns, self.failure = ranks.gather((columns, self.failure))[0]
        return [], columns

    def close(self) -> None:
        if self._helper is not None:
            close_all([self._helper], seconds=1 if self._busy_with == "episodes" else 5)
            self._helper = None

    def _start_process(self) -> Helper:
        data = self.trainer.datamodule
        backend, recipe = self._own_envs()
        envs = (backend, recipe.portable())
        num_envs = envs_to_play(self.episodes, data.num_envs, data.is_batched)
        self._busy_with: Literal["start", "episodes"] | None = "start"
        self._helper = helper = Helper("The evaluation process")
        helper.send(Scorer, envs, num_envs, 1, data.seed, range(self.episodes), self.max_steps)
        return helper

    def _poll(self, snapshot: dict[str, Any]) -> list[Episode] | None:
        """The snapshot's episodes, or None if not ready. Pass the same snapshot until they are."""
        helper = self._helper or self._start_process()
        if self._busy_with == "start" and helper.is_ready():
            self._answer(helper)
        if self._busy_with is None:
            calls = self.trainer.datamodule.take_evaluation_calls()
            helper.send("play_snapshot", _for_scoring(snapshot), calls)
            self._busy_with = "episodes"
        return self._answer(helper) if self._busy_with == "episodes" and helper.is_ready() else None

    def _answer(self, helper: Helper) -> Any:
        result, error = helper.receive(math.inf)
        if error is not None:
            raise error
        self._busy_with = None
        return result

    def _collect(self, row: Row, wait: bool) -> None:
        """Take the scores that are ready, or wait for them all, and keep the process busy."""
        while self._snapshots:
            snapshot = self._snapshots[0]
            try:
                episodes = self._poll(snapshot)
            except (InputError, RunError) as error:  # a failed evaluation must not end training
                self._after_failure(error)
                continue
            if episodes is not None:
                self._snapshots, self._is_retry = self._snapshots[1:], False
                columns = self._add_score(snapshot, episodes)
                if snapshot["env_steps"] == self.clock.env_steps:
                    row.update(columns)
            elif not wait:
                return
            elif self._is_overdue():
                self._snapshots = []
                self.close()
            elif self._signals.received:
                if self.clock.finished:
                    log.warning("The last evaluation was cut short. Run it again for that score.")
                    self._snapshots = []
                else:
                    log.warning("A resume won't be exact: a monitor has missed this evaluation.")
                return
            else:
                time.sleep(0.05)

    def _after_failure(self, error: Exception) -> None:
        steps = self._snapshots[0]["env_steps"]
        outcome = "again, and is left out" if self._is_retry else "and is tried once more"
        log.warning(f"The evaluation at {steps:,} steps failed {outcome}. {error}")
        self.close()
        if self._is_retry:
            del self._snapshots[0]
            if self.clock.finished and steps == self.clock.env_steps:
                self.failure = error
        self._is_retry = not self._is_retry


def _for_scoring(snapshot: dict[str, Any]) -> dict[str, Any]:
    return {key: snapshot[key] for key in ("policy", "envs")}
