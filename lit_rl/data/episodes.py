"""The returns and lengths of episodes, which run on from one batch into the next."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from tensordict import TensorDictBase

from lit_rl.policy.playing import Episode
from lit_rl.utils.totals import LENGTH, RETURN, Totals, by_key


class Summary(NamedTuple):
    """A summary of one rank's batch, on the CPU."""

    steps: int
    masked: bool  # whether an action was masked out
    totals: dict[str, Totals]  # over the episodes that ended, if any did
    longest: int  # the steps of the longest of those,
    running: int  # and of the longest that goes on
    failed_envs: int | None = None  # if envs that fail are restarted


def totals_of(episodes: Iterable[Episode]) -> dict[str, Totals]:
    numbers = ({RETURN: x.total_reward, LENGTH: x.length} | x.info for x in episodes)
    return {key: Totals.of(values) for key, values in by_key(numbers).items()}


@dataclass
class EpisodeTracker:
    returns: np.ndarray  # [envs], so far
    lengths: np.ndarray

    def copy(self) -> "EpisodeTracker":
        return EpisodeTracker(self.returns.copy(), self.lengths.copy())

    def ended_in(self, outcomes: TensorDictBase) -> list[Episode]:
        """The episodes that end in a batch's `next`, but for those that a failure cut short."""
        reward, done = outcomes["reward"].numpy()[..., 0], outcomes["done"].numpy()[..., 0]
        if not np.count_nonzero(done):
            self.returns += reward.sum(1, dtype=float)
            self.lengths += done.shape[1]
            return []
        info = {k: x.numpy() for k, x in outcomes.get("info", {}).items()}
        failed = outcomes["failed"].numpy()[..., 0] if "failed" in outcomes else np.zeros_like(done)
        ended, starts = [], np.zeros(len(done), int)
        for env, step in zip(*(axis.tolist() for axis in done.nonzero()), strict=True):
            rewards = reward[env, starts[env] : step + 1]
            total = float(self.returns[env] + rewards.sum(dtype=float))
            numbers = {k: float(x[env, step]) for k, x in info.items()}
            known = {key: x for key, x in numbers.items() if not math.isnan(x)}
            if not failed[env, step]:  # with negative rewards, a crash would look like progress
                ended.append(Episode(total, int(self.lengths[env]) + len(rewards), known))
            self.returns[env], self.lengths[env], starts[env] = 0, 0, step + 1
        goes_on = np.arange(done.shape[1]) >= starts[:, None]
        self.returns += reward.sum(1, dtype=float, where=goes_on)
        self.lengths += done.shape[1] - starts
        return ended
