"""The columns that every algorithm's row has: steps, time and recent episodes."""

import time
from collections import deque
from statistics import fmean
from typing import Any

from tensordict import TensorDictBase

from lit_rl.callbacks.base import Row, RunCallback
from lit_rl.errors import InputError
from lit_rl.policy.playing import Episode, mean_info
from lit_rl.processes import ranks

_WINDOW = 100


class Counters(RunCallback):
    def __init__(self) -> None:
        self._episodes = 0
        self._elapsed = 0.0
        self._recent: deque[Episode] = deque(maxlen=_WINDOW)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._clock, self._steps = time.perf_counter(), pl_module.env_steps

    def state_dict(self) -> dict[str, Any]:
        return {"episodes": self._episodes, "elapsed": self._elapsed, "recent": list(self._recent)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._episodes, self._elapsed = state_dict["episodes"], state_dict["elapsed"]
        self._recent = deque((Episode(*item) for item in state_dict["recent"]), _WINDOW)

    def after_batch(self, row: Row, batch: TensorDictBase) -> None:
        trainer, algorithm = self.trainer, self.trainer.algorithm
        ended = [item for rank in ranks.gather(trainer.data.ended_episodes) for item in rank]
        self._recent.extend(episode for _, episode in sorted(ended, key=lambda item: item[0]))
        self._episodes += len(ended)
        if not row:
            return
        before, self._clock = self._clock, time.perf_counter()
        self._elapsed += self._clock - before
        steps, self._steps = algorithm.env_steps - self._steps, algorithm.env_steps
        recent, nan = self._recent, float("nan")
        counters = {
            "env_steps": algorithm.env_steps,
            "elapsed_s": self._elapsed,
            "sps": steps / (self._clock - before),
            "episodes": self._episodes,
            "return_mean": fmean(item.total_reward for item in recent) if recent else nan,
            "length_mean": fmean(item.length for item in recent) if recent else nan,
            "lr": trainer.optimizers[0].param_groups[0]["lr"],
            "updates": algorithm.updates,
            "world_size": trainer.world_size,
        }
        if taken := counters.keys() & row.keys():
            raise InputError(f"{min(taken)} is already a column. Give your term another name.")
        info = mean_info(episode.info for episode in recent)
        merged = counters | row | {f"info/{key}": mean for key, mean in info.items()}
        row.clear()  # so that the counters are the first columns
        row.update(merged)
