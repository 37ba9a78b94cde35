"""Evaluation in a process of its own, while training goes on."""

import math
from typing import Any

from tensordict import TensorDictBase

from lit_rl import ranks
from lit_rl.cadence import crossed
from lit_rl.callbacks.base import LateScore, Row, RunCallback
from lit_rl.errors import InputError, RunError
from lit_rl.notices import log
from lit_rl.policy.evaluation import MAX_ENVS, check_spaces
from lit_rl.policy.scorer import Scorer, eval_columns
from lit_rl.remote.process import Helper, close_all
from lit_rl.training_state import policy_checkpoint


class BackgroundEvaluation(RunCallback):
    """The first rank hands over snapshots. While one is scored, only the newest waits its turn."""

    def __init__(self, every: int, episodes: int, max_steps: int) -> None:
        self.every, self.episodes, self.max_steps = every, episodes, max_steps
        self._helper: Helper | None = None

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        """Open the envs now, so that bad `eval_env_kwargs` stop the run before it starts."""
        self._snapshots: list[dict[str, Any]] = []  # unscored, oldest first
        if trainer.data.has_envs:
            ranks.on_first(self._open_and_check)

    def state_dict(self) -> dict[str, Any]:
        return {"snapshots": self._snapshots}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._snapshots = state_dict["snapshots"]

    def after_batch(self, row: Row, batch: TensorDictBase) -> None:
        trainer, algorithm = self.trainer, self.trainer.algorithm
        trainer.late_scores.clear()
        if not (trainer.is_global_zero and trainer.data.has_envs):
            return
        if (
            crossed(self.every, algorithm.steps_before_batch, algorithm.env_steps)
            or trainer.finished
        ):
            self._snapshots[1:] = []
            self._snapshots.append(policy_checkpoint(trainer))
        while self._snapshots and self._advance(row, wait=trainer.finished):
            pass

    def close(self) -> None:
        if self._helper is not None:
            close_all([self._helper], seconds=1 if self._asked == "score" else 5)
            self._helper = None

    def _open(self) -> Helper:
        trainer, self._asked = self.trainer, "open"
        self._helper = Helper("The evaluation process")
        backend, recipe = trainer.data.eval_envs()
        envs = (backend, recipe.portable()), min(self.episodes, trainer.data.num_envs, MAX_ENVS), 1
        self._helper.send(Scorer, *envs, trainer.seed, range(self.episodes), self.max_steps)
        return self._helper

    def _open_and_check(self) -> None:
        check_spaces(self.trainer.algorithm.policy, self._answer(self._open()))

    def _advance(self, row: Row, wait: bool) -> bool:
        """Take the next step toward scoring the oldest snapshot, unless that means waiting."""
        helper, snapshot = self._helper or self._open(), self._snapshots[0]
        if not self._asked:
            helper.send("play_snapshot", snapshot["policy"])
            self._asked = "score"
        if not (wait or helper.is_ready()):
            return False
        scoring = self._asked == "score"
        try:
            episodes = self._answer(helper)
        except (InputError, RunError) as error:  # no reason to lose the training
            log.warning(f"The evaluation at {snapshot['env_steps']:,} steps failed. {error}")
            self.close()
            del self._snapshots[0]
            return True
        if scoring:
            del self._snapshots[0]
            if snapshot["env_steps"] == row.get("env_steps"):
                row.update(eval_columns(episodes))
            else:
                self.trainer.late_scores.append(LateScore(snapshot, eval_columns(episodes)))
        return True

    def _answer(self, helper: Helper) -> Any:
        self._asked = ""
        result, error = helper.receive(math.inf)
        if error is not None:
            raise error
        return result
