"""The columns that every algorithm's row has: steps, time and recent episodes."""

import time
from collections import deque
from statistics import fmean
from typing import Any

import numpy as np

from lit_rl.callbacks.base import Row, RunCallback, publish
from lit_rl.envs.info import KnownKeys, info_columns
from lit_rl.errors import InputError
from lit_rl.limits import RECENT_EPISODES
from lit_rl.policy.playing import Episode, mean_info
from lit_rl.processes import ranks


class Counters(RunCallback):
    def __init__(self) -> None:
        self._episodes = 0
        self._failures: int | None = None
        self._elapsed = 0.0
        self._recent: deque[Episode] = deque(maxlen=RECENT_EPISODES)
        self._info_keys = KnownKeys([])
        self._unshared: list[tuple[int, Any]] = []  # this rank's summaries, by their env steps

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._unshared = []
        if self.clock.env_steps == 0:  # the Trainer may have fitted another model
            self.load_state_dict({"episodes": 0, "elapsed": 0.0, "recent": []})

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._time, self._steps = time.perf_counter(), self.clock.env_steps

    def state_dict(self) -> dict[str, Any]:
        self._share()
        counts = {"episodes": self._episodes, "elapsed": self._elapsed, "failures": self._failures}
        recent = [tuple(episode) for episode in self._recent]
        return counts | {"recent": recent, "info_keys": list(self._info_keys.known)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._episodes, self._elapsed = state_dict["episodes"], state_dict["elapsed"]
        self._failures = state_dict.get("failures")
        self._recent = deque((Episode(*item) for item in state_dict["recent"]), RECENT_EPISODES)
        self._info_keys = KnownKeys(state_dict.get("info_keys", []))

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.note(trainer.datamodule.summary)
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)

    def note(self, summary: Any) -> None:
        """Call this once for each batch."""
        self._unshared.append((self.clock.env_steps, summary))

    def _share(self) -> None:
        """Gather every rank's episodes. All ranks call this together, for a row or a checkpoint."""
        mine, self._unshared = self._unshared, []
        summaries = [x for rank in ranks.gather(mine) for x in rank] if mine else []
        ended = [((steps, time), x) for steps, each in summaries for time, x in each.episodes]
        for _, episode in sorted(ended, key=lambda item: item[0]):
            self._recent.append(episode._replace(info=self._info_keys.admitted(episode.info)))
        for _, summary in summaries:
            self._episodes += summary.ended
            if summary.failed_envs is not None:
                self._failures = (self._failures or 0) + summary.failed_envs

    def on_row(self, row: Row) -> None:
        self._share()
        trainer, clock = self.trainer, self.clock
        before, self._time = self._time, time.perf_counter()
        self._elapsed += self._time - before
        steps, self._steps = clock.env_steps - self._steps, clock.env_steps
        recent, nan = self._recent, float("nan")
        returns = [item.total_reward for item in recent]
        counters = {
            "env_steps": clock.env_steps,
            "elapsed_s": self._elapsed,
            "sps": steps / (self._time - before),
            "episodes": self._episodes,
            "return_mean": fmean(returns) if recent else nan,
            "length_mean": fmean(item.length for item in recent) if recent else nan,
            "lr": float(trainer.optimizers[0].param_groups[0]["lr"]),
            "updates": clock.updates,
            "world_size": trainer.world_size,
        }
        if taken := counters.keys() & row.keys():
            raise InputError(f"{min(taken)} is already a column. Give your term another name.")
        info = mean_info(episode.info for episode in recent)
        merged = counters | row | info_columns(info)
        merged.setdefault("return_std", float(np.std(returns)) if recent else nan)
        merged["skipped_updates"] = clock.skipped_updates
        if self._failures is not None:
            merged["env_failures"] = self._failures
        if scaler := getattr(trainer.precision_plugin, "scaler", None):
            merged["loss_scale"] = scaler.get_scale()
        row.clear()  # so that the counters are the first columns
        row.update(merged)
        publish(trainer, row)
