"""Evaluation in a process of its own, while training goes on."""

import math
import time
from typing import Any

from tensordict import TensorDictBase

from lit_rl.cadence import crossed
from lit_rl.callbacks.base import LateScore, Row, RunCallback
from lit_rl.errors import InputError, RunError
from lit_rl.notices import log
from lit_rl.policy.compatibility import check_spaces
from lit_rl.policy.playing import Episode, envs_to_play
from lit_rl.policy.scorer import Scorer, eval_columns
from lit_rl.processes import ranks
from lit_rl.processes.helper import Helper, close_all
from lit_rl.runs.state import policy_checkpoint


class BackgroundEvaluation(RunCallback):
    """The first rank hands over snapshots. While one is scored, only the newest waits its turn."""

    def __init__(self, every: int, episodes: int, max_steps: int) -> None:
        self.every, self.episodes, self.max_steps = every, episodes, max_steps
        self._process: _ScoringProcess | None = None
        self._snapshots: list[dict[str, Any]] = []  # unscored, oldest first
        self._is_retry = False

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        """Open the envs now, so that bad `eval_env_kwargs` stop the run before it starts."""
        self._snapshots = []
        if trainer.data.has_envs:
            ranks.on_first(lambda: check_spaces(pl_module.policy, self._started().answer()))

    def state_dict(self) -> dict[str, Any]:
        return {"snapshots": self._snapshots}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._snapshots = state_dict["snapshots"]

    def after_batch(self, row: Row, batch: TensorDictBase) -> None:
        trainer, algorithm = self.trainer, self.trainer.algorithm
        trainer.late_scores.clear()
        if not (trainer.is_global_zero and trainer.data.has_envs):
            return
        due = crossed(self.every, algorithm.steps_before_batch, algorithm.env_steps)
        if due or trainer.finished:
            self._snapshots[1:] = []
            self._snapshots.append(policy_checkpoint(trainer))
        self._collect(row)
        while self._snapshots and trainer.finished:
            if trainer.signals.received:
                log.warning("The last evaluation was cut short. Score last.ckpt with evaluate.")
                break
            time.sleep(0.05)
            self._collect(row)

    def close(self) -> None:
        if self._process is not None:
            self._process.close()
            self._process = None

    def _started(self) -> "_ScoringProcess":
        if self._process is None:
            trainer, (backend, recipe) = self.trainer, self.trainer.data.eval_envs()
            count = envs_to_play(self.episodes, trainer.data.num_envs)
            envs = (backend, recipe.portable()), count, 1
            self._process = _ScoringProcess(
                *envs, trainer.seed, range(self.episodes), self.max_steps
            )
        return self._process

    def _collect(self, row: Row) -> None:
        """Take the scores that are ready, and keep the process busy."""
        while self._snapshots:
            snapshot = self._snapshots[0]
            try:
                episodes = self._started().poll(snapshot["policy"])
            except (InputError, RunError) as error:  # no reason to lose the training
                self._after_failure(error)
                continue
            if episodes is None:
                return
            self._snapshots, self._is_retry = self._snapshots[1:], False
            if snapshot["env_steps"] == row.get("env_steps"):
                row.update(eval_columns(episodes))
            else:
                score = LateScore(snapshot["env_steps"], eval_columns(episodes), snapshot)
                self.trainer.late_scores.append(score)

    def _after_failure(self, error: Exception) -> None:
        steps = self._snapshots[0]["env_steps"]
        outcome = "again, and is left out" if self._is_retry else "and is tried once more"
        log.warning(f"The evaluation at {steps:,} steps failed {outcome}. {error}")
        self.close()
        if self._is_retry:
            del self._snapshots[0]
        self._is_retry = not self._is_retry


class _ScoringProcess:
    """A `Scorer` in a helper process, made with these arguments."""

    def __init__(self, *arguments: Any) -> None:
        self._helper = Helper("The evaluation process")
        self._is_open = self._is_scoring = False
        self._helper.send(Scorer, *arguments)

    def poll(self, policy: dict[str, Any]) -> list[Episode] | None:
        """The policy's episodes, or None for now. Ask about the same policy until they come."""
        if not self._is_open and self._helper.is_ready():
            self.answer()
        if self._is_open and not self._is_scoring:
            self._helper.send("play_snapshot", policy)
            self._is_scoring = True
        return self.answer() if self._is_scoring and self._helper.is_ready() else None

    def answer(self) -> Any:
        result, error = self._helper.receive(math.inf)
        if error is not None:
            raise error
        self._is_open, self._is_scoring = True, False
        return result

    def close(self) -> None:
        close_all([self._helper], seconds=1 if self._is_scoring else 5)
