"""The columns that every algorithm's row has: steps, time and recent episodes."""

import time
from collections import deque
from typing import Any, Self

from lit_rl.envs.info import KnownKeys, info_columns, sums, with_sums
from lit_rl.trainer.callbacks.base import Row, RunCallback, publish
from lit_rl.utils.errors import InputError
from lit_rl.utils.limits import RECENT_EPISODES
from lit_rl.utils.processes import ranks
from lit_rl.utils.totals import LENGTH, RETURN, Totals, by_key, merged

_FEWEST_EPISODES = 10  # fewer say too little of their own noise


class Counters(RunCallback):
    """Means are over whole batches, since the episodes that end last may all be of a few envs."""

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self.episodes, self._elapsed = 0, 0.0
        self._failures: int | None = None
        self._recent: deque[dict[str, Totals]] = deque()  # of each batch in which episodes ended
        self._info_keys = KnownKeys([])
        self._unshared: list[tuple[int, Any]] = []  # this rank's, by their env steps
        self.totals: dict[str, Totals] = {}  # by the column that is their mean in the latest row

    @classmethod
    def of(cls, trainer: Any) -> Self:
        return next(x for x in trainer.callbacks if isinstance(x, cls))

    def covers_only(self, since: int) -> bool:
        """Whether the latest means are of enough episodes, all begun after `since` had ended."""
        count, under_way = self.totals["return_mean"].episodes, self._envs if since else 0
        return count >= _FEWEST_EPISODES and self.episodes - count >= since + under_way

    @property
    def _envs(self) -> int:
        return self.trainer.datamodule.num_envs * self.trainer.world_size

    @property
    def window(self) -> int:
        """The fewest episodes over which a mean is taken, once so many have ended."""
        return max(RECENT_EPISODES, self._envs)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._unshared = []
        if self.clock.env_steps == 0:  # the Trainer may have fitted another model
            self._start()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._time, self._steps = time.perf_counter(), self.clock.env_steps

    def state_dict(self) -> dict[str, Any]:
        self._share()
        counts = {"episodes": self.episodes, "elapsed": self._elapsed, "failures": self._failures}
        recent = [{key: tuple(x) for key, x in batch.items()} for batch in self._recent]
        return counts | {"recent": recent, "info_keys": list(self._info_keys.known)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.episodes, self._elapsed = state_dict["episodes"], state_dict["elapsed"]
        self._failures, self._info_keys = state_dict["failures"], KnownKeys(state_dict["info_keys"])
        self._recent = deque({k: Totals(*x) for k, x in y.items()} for y in state_dict["recent"])

    def forget_episodes(self) -> None:
        self._recent.clear()

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._unshared.append((self.clock.env_steps, trainer.datamodule.summary))
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)

    def _share(self) -> None:
        """Gather every rank's episodes. All ranks call this together, for a row or a checkpoint."""
        mine, self._unshared = self._unshared, []
        summaries = [x for rank in ranks.gather(mine) for x in rank] if mine else []
        batches = by_key({steps: x.totals} for steps, x in summaries if x.totals)
        for steps in sorted(batches):
            totals = merged(batches[steps])
            self.episodes += totals[RETURN].episodes
            own = {key: totals.pop(key) for key in (RETURN, LENGTH)}
            self._recent.append(own | self._info_keys.admitted(totals))
        count = sum(batch[RETURN].episodes for batch in self._recent)
        while self._recent and (count := count - self._recent[0][RETURN].episodes) >= self.window:
            self._recent.popleft()
        for _, summary in summaries:
            self.clock.longest_episode = max(self.clock.longest_episode, summary.longest)
            if summary.failed_envs is not None:
                self._failures = (self._failures or 0) + summary.failed_envs

    def on_log(self, row: Row) -> None:
        self._share()
        trainer, clock = self.trainer, self.clock
        before, self._time = self._time, time.perf_counter()
        self._elapsed += self._time - before
        steps, self._steps = clock.env_steps - self._steps, clock.env_steps
        recent = merged(self._recent)
        returns, lengths = recent.pop(RETURN, Totals()), recent.pop(LENGTH, Totals())
        # An episode that never had a key has a sum of 0.
        summed = {k: x.with_zeros(returns.episodes) for k, x in sums(recent).items()}
        info = info_columns(recent | with_sums({}, summed))
        self.totals = {"return_mean": returns, "length_mean": lengths} | info
        counters = {
            "env_steps": clock.env_steps,
            "elapsed_s": self._elapsed,
            "sps": steps / (self._time - before),
            "episodes": self.episodes,
            "return_mean": returns.mean,
            "length_mean": lengths.mean,
            "lr": float(trainer.optimizers[0].param_groups[0]["lr"]),
            "updates": clock.updates,
            "world_size": trainer.world_size,
        }
        if taken := counters.keys() & row.keys():
            raise InputError(f"{min(taken)} is already a column. Give your term another name.")
        whole = counters | row | {name: x.mean for name, x in info.items()}
        whole.setdefault("return_std", returns.std)
        whole["skipped_updates"] = clock.skipped_updates
        if self._failures is not None:
            whole["env_failures"] = self._failures
        if scaler := getattr(trainer.precision_plugin, "scaler", None):
            whole["loss_scale"] = scaler.get_scale()
        row.clear()  # so that the counters are the first columns
        row.update(whole)
        publish(trainer, row)
