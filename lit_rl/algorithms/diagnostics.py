"""The numbers logged about a batch, over all ranks."""

from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_rl.algorithms.rollout import Rollout, select_valid
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.networks.normalizer import global_moments
from lit_rl.networks.readers import Tensors
from lit_rl.policy.policy import Policy
from lit_rl.utils.processes import ranks
from lit_rl.utils.transfers import download

OBSERVATIONS_A_ROW = 128  # sampled per row of metrics; enough to estimate the clipped fraction
_SATURATED = 0.99  # the |action| that counts as at its bound, since tanh never reaches 1


@dataclass
class MeanMetrics:
    """Averages each loss term over all ranks, leaving out skipped updates."""

    sums: dict[str, float] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)

    def add(self, terms: Arrays) -> None:
        taken = np.isfinite(terms["grad_norm"])
        count = int(taken.sum())
        for name, values in terms.items():
            if name != "priority":
                means = values if values.ndim == 1 else values.reshape(len(values), -1).mean(1)
                self.sums[name] = self.sums.get(name, 0.0) + float(means[taken].sum(dtype=float))
                self.counts[name] = self.counts.get(name, 0) + count

    def take(self) -> dict[str, float]:
        """Return the means and reset. A mean is NaN if every update was skipped."""
        means = {name: total / (self.counts[name] or np.nan) for name, total in self.sums.items()}
        self.sums, self.counts = {}, {}
        return ranks.average(means)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sums, self.counts = state.get("sums", {}), state.get("counts", {})


def mean_over_updates(terms: Arrays) -> dict[str, float]:
    tally = MeanMetrics()
    tally.add(terms)
    return tally.take()


def batch_statistics(rollout: Rollout, value: Tensor, advantage: Tensor) -> dict[str, float]:
    """Of the rewards, values and advantages, and the share of the returns' variance explained."""
    samples, action_std = (rollout.reward.flatten(), value, advantage), rollout.action_std
    reward, value, advantage = (select_valid(rollout.real, x) for x in samples)
    columns = torch.stack([reward, value, advantage, value + advantage])
    merged = global_moments(columns.T)
    extremes = torch.stack(ranks.gather_tensor(torch.stack([-columns.amin(1), columns.amax(1)])))
    negated_lows, highs = extremes.amax(0)
    found = {"mean": merged.mean, "variance": merged.variance, "min": -negated_lows, "max": highs}
    found = download(found | ({} if action_std is None else {"action_std": action_std}))
    variance = found["variance"]
    table = {
        "mean": found["mean"].tolist(),
        "std": variance.sqrt().tolist(),
        "min": found["min"].tolist(),
        "max": found["max"].tolist(),
    }
    statistics = {
        f"{name}_{statistic}": numbers[column]
        for column, name in enumerate(["reward", "value", "advantage"])
        for statistic, numbers in table.items()
    }
    if action_std is not None:
        statistics["action_std"] = fmean(ranks.gather_numbers(found["action_std"].item())[0])
    explained = 1 - variance[2] / variance[3]
    return {"explained_variance": explained.item(), "buffer_size": merged.samples, **statistics}


def step_statistics(
    policy: Policy, observations: Tensors, action: Tensor, reward: Tensor
) -> dict[str, float]:
    """The range of recent rewards, and the fractions of saturated actions and clipped inputs."""
    found = {"reward_min": reward.amin(), "reward_max": reward.amax()} if len(reward) else {}
    if spans := policy.actions.bounded_columns:
        bounded = torch.cat([action[:, span] for span in spans], dim=1)
        found["action_saturation"] = (bounded.abs() >= _SATURATED).float().mean()
    if (clipped := policy.normalizers.share_clipped(observations)) is not None:
        found["observations_clipped"] = clipped
    gathered = ranks.gather({name: x.item() for name, x in download(found).items()})
    merge: dict[str, Any] = {"reward_min": min, "reward_max": max}
    return {
        name: merge.get(name, fmean)([rank[name] for rank in gathered if name in rank])
        for name in dict.fromkeys(name for rank in gathered for name in rank)
    }
