"""Sums along time. Tensors are [envs, steps]."""

import torch
from torch import Tensor


def running_sums(values: Tensor, decay: Tensor) -> Tensor:
    """y[t] = values[t] + decay[t] * y[t - 1], from y[-1] = 0.

    Each pass doubles the span that an entry covers, so T steps take log2(T) tensor operations.
    """
    sums, decay = values.clone(), decay.to(values.dtype, copy=True)
    span = 1
    while span < values.shape[1]:
        sums[:, span:] += decay[:, span:] * sums[:, :-span]
        decay[:, span:] = decay[:, span:] * decay[:, :-span]
        span *= 2
    return sums


def episode_sums(
    values: Tensor, done: Tensor, carried: Tensor, gamma: float
) -> tuple[Tensor, Tensor]:
    """y[t] = values[t] + gamma * y[t - 1], starting afresh after each step that is `done`.

    `carried` [envs] holds the sums of the episodes in progress. Returns y and the next `carried`.
    """
    continues = torch.cat([done.new_ones(len(done), 2), ~done[:, :-1]], dim=1)
    decay = gamma * continues.to(values.dtype)
    sums = running_sums(torch.cat([carried[:, None], values], dim=1), decay)[:, 1:]
    return sums, sums[:, -1] * ~done[:, -1]


def generalized_advantages(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    done: Tensor,
    gamma: float,
    gae_lambda: float,
) -> Tensor:
    """GAE (Schulman et al., 2016): A[t] = delta[t] + gamma * lambda * A[t + 1].

    Only a `terminated` step has no future, so a time-out bootstraps from `next_value`, the value
    of the episode's final observation. The sum stops at every `done` step, of either kind.
    """
    delta = reward + gamma * torch.where(terminated, 0.0, next_value) - value
    decay = gamma * gae_lambda * (~done).to(delta.dtype)
    return running_sums(delta.flip(1), decay.flip(1)).flip(1)
