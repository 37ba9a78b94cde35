"""Evaluation during training, on envs of its own."""

from collections.abc import Callable
from typing import Any

from tensordict import TensorDictBase

from lit_rl.cadence import crossed
from lit_rl.callbacks.base import Row, RunCallback
from lit_rl.policy.compatibility import check_spaces
from lit_rl.policy.playing import envs_to_play
from lit_rl.policy.scorer import Scorer, eval_columns
from lit_rl.processes import ranks
from lit_rl.processes.cores import torch_threads
from lit_rl.random_state import globals_kept

_SECONDS_AFTER_SIGNAL = 10


class Evaluation(RunCallback):
    """Plays the same seeds each time, shared out among the ranks, and adds `eval_` columns."""

    def __init__(self, every: int, episodes: int, max_steps: int) -> None:
        self.every, self.episodes, self.max_steps = every, episodes, max_steps
        self._scorer: Scorer | None = None

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        """Open the envs now, so that bad `eval_env_kwargs` stop the run before it starts."""
        self._checked_at = pl_module.env_steps
        if not trainer.data.has_envs:
            return
        mine = range(trainer.global_rank, self.episodes, trainer.world_size)
        self._num_envs = envs_to_play(len(mine), trainer.data.num_envs)
        envs = trainer.data.eval_envs(), self._num_envs, trainer.cores
        with globals_kept(pl_module.device):
            self._scorer = Scorer(*envs, trainer.seed, mine, self.max_steps)
        check_spaces(pl_module.policy, self._scorer.describe())

    def state_dict(self) -> dict[str, Any]:
        return {"checked_at": self._checked_at}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._checked_at = state_dict["checked_at"]

    def after_batch(self, row: Row, batch: TensorDictBase) -> None:
        trainer, algorithm = self.trainer, self.trainer.algorithm
        if not row:
            return
        due = crossed(self.every, self._checked_at, algorithm.env_steps)
        if self._scorer is None or not (due or trainer.finished):
            self._checked_at = algorithm.env_steps
            return
        with globals_kept(algorithm.device), torch_threads(algorithm.threads_for(self._num_envs)):
            mine = self._scorer.play(algorithm.policy, self._give_up())
        episodes = [episode for rank in ranks.gather(mine) for episode in rank]
        if len(episodes) == self.episodes:  # or it stays due, for the first row after the resume
            self._checked_at = algorithm.env_steps
            row.update(eval_columns(episodes))

    def close(self) -> None:
        if self._scorer is not None:
            self._scorer.close()
            self._scorer = None

    def _give_up(self) -> Callable[[], bool]:
        """After a signal, a slow evaluation must not use up the time that saving needs."""
        signals, last = self.trainer.signals, self.trainer.finished
        return lambda: not last and signals.seconds_pending() > _SECONDS_AFTER_SIGNAL
