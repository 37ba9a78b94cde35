"""Evaluation during training, on envs of its own."""

from collections.abc import Callable
from statistics import fmean
from typing import Any

from tensordict import TensorDictBase

from lit_rl import ranks
from lit_rl.cadence import crossed
from lit_rl.callbacks.base import Row, RunCallback
from lit_rl.cores import torch_threads
from lit_rl.envs.batch import EnvBatch
from lit_rl.policy.evaluation import MAX_ENVS, check_spaces, play, summarize
from lit_rl.random_state import globals_kept, seed_globals
from lit_rl.seeding import Stream, spawn_seed

_SECONDS_AFTER_SIGNAL = 10


class Evaluation(RunCallback):
    """Plays the same seeds each time, shared out among the ranks, and adds `eval_` columns."""

    def __init__(self, every: int, episodes: int, max_steps: int) -> None:
        self.every, self.episodes, self.max_steps = every, episodes, max_steps
        self._envs: EnvBatch | None = None

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        """Open the envs now, so that bad `eval_env_kwargs` stop the run before it starts."""
        self._checked_at = pl_module.env_steps
        if not trainer.data.has_envs:
            return
        mine = range(trainer.global_rank, self.episodes, trainer.world_size)
        self._seeds = [spawn_seed(trainer.seed, Stream.EVALUATION, episode) for episode in mine]
        with globals_kept(pl_module.device):
            seed_globals(spawn_seed(trainer.seed, Stream.CONSTRUCTION, trainer.global_rank))
            count = max(1, min(len(mine), trainer.data.num_envs, MAX_ENVS))
            self._envs = envs = trainer.data.open_eval_envs(count)
        check_spaces(pl_module.policy, envs)

    def state_dict(self) -> dict[str, Any]:
        return {"checked_at": self._checked_at}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._checked_at = state_dict["checked_at"]

    def after_batch(self, row: Row, batch: TensorDictBase) -> None:
        trainer, algorithm = self.trainer, self.trainer.algorithm
        if not row:
            return
        due = crossed(self.every, self._checked_at, algorithm.env_steps)
        if self._envs is None or not (due or trainer.finished):
            self._checked_at = algorithm.env_steps
            return
        # An env may draw on the global generators, and training must not feel that.
        with (
            globals_kept(algorithm.device),
            torch_threads(algorithm.threads_for(self._envs.num_envs)),
        ):
            seed_globals(spawn_seed(trainer.seed, Stream.EVALUATION))
            mine = play(algorithm.policy, self._envs, self._seeds, self.max_steps, self._give_up())
        episodes = [episode for rank in ranks.gather(mine) for episode in rank]
        if len(episodes) < self.episodes:
            return  # it stays due, for the first batch after the resume
        result = summarize(episodes)
        self._checked_at = algorithm.env_steps
        row.update(
            eval_return_mean=result["return_mean"],
            eval_return_std=result["return_std"],
            eval_return_min=min(result["returns"]),
            eval_return_max=max(result["returns"]),
            eval_length_mean=fmean(result["lengths"]),
        )
        row.update({f"eval_info/{key}": mean for key, mean in result["info"].items()})

    def close(self) -> None:
        if self._envs is not None:
            self._envs.close()
            self._envs = None

    def _give_up(self) -> Callable[[], bool]:
        """After a signal, a slow evaluation must not use up the time that saving needs."""
        signals, last = self.trainer.signals, self.trainer.finished
        return lambda: not last and signals.seconds_pending() > _SECONDS_AFTER_SIGNAL
