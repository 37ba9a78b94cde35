"""Losses and their diagnostics. Inputs are [minibatch], and results scalars unless stated."""

import torch
from torch import Tensor


def clipped_policy_loss(log_ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """-mean(min(r A, clamp(r, 1 - clip, 1 + clip) A)) (Schulman et al., 2017, equation 7)."""
    ratio = log_ratio.exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage).mean()


def value_loss(
    value: Tensor,
    target: Tensor,
    old_value: Tensor,
    clip: float | None,
    huber_delta: float | None = None,
) -> Tensor:
    """Mean squared error, which grows only linearly for errors beyond `huber_delta`.

    With `clip`, a value gains nothing by moving more than `clip` away from `old_value`.
    """
    error = 2 * huber(value - target, huber_delta)
    if clip is None:
        return error.mean()
    held_back = old_value + (value - old_value).clamp(-clip, clip)
    return torch.maximum(error, 2 * huber(held_back - target, huber_delta)).mean()


def bounds_loss(mean: Tensor) -> Tensor:
    """The squared distance of mean actions [minibatch, width] from the box -1..1.

    Far outside, every sample is clipped to the same action, so no policy gradient leads back.
    """
    return (mean.abs() - 1).clamp(min=0).square().sum(1).mean()


def huber(error: Tensor, delta: float | None) -> Tensor:
    """The Huber loss per sample: e² / 2 where |e| <= delta, then linear. With None, just e² / 2."""
    if delta is None:
        return error.square() / 2
    return torch.nn.functional.huber_loss(error, torch.zeros_like(error), "none", delta)


def quantile_loss(quantiles: Tensor, target: Tensor, huber_delta: float | None) -> Tensor:
    """The quantile Huber loss per sample: the mean of |tau_i - 1(u_ij < 0)| huber(u_ij) / delta.

    Without `huber_delta`, |u_ij| replaces huber(u_ij) / delta.

    Here u_ij = target_j - quantiles_i, both are [minibatch, n], and tau_i = (i + 1/2) / n
    (Dabney et al., 2018, equation 10).
    """
    count = quantiles.shape[1]
    taus = (torch.arange(count, device=quantiles.device)[:, None] + 0.5) / count
    error = target[:, None, :] - quantiles[:, :, None]
    size = error.abs() if huber_delta is None else huber(error, huber_delta) / huber_delta
    return (torch.where(error < 0, 1 - taus, taus) * size).mean((1, 2))


def quantile_loss_about_mean(quantiles: Tensor, target: Tensor) -> Tensor:
    """Per sample, a squared error that sets the mean, plus a quantile loss that only spreads them.

    The mean of n true quantiles misses any outcome that is rarer than 1 in 2n, however large.
    """
    mean = quantiles.mean(1, keepdim=True)
    spread = quantile_loss(quantiles - mean + mean.detach(), target, None)
    return spread + huber(mean[:, 0] - target.mean(1), None)


def ratio_diagnostics(log_ratio: Tensor, clip: float) -> dict[str, Tensor]:
    """How far the policy has moved. mean(r - 1 - log r) estimates KL(old, new) without bias."""
    ratio = log_ratio.exp()
    return {
        "ratio": ratio.mean(),
        "approx_kl": (ratio - 1 - log_ratio).mean(),
        "clip_fraction": ((ratio - 1).abs() > clip).float().mean(),
    }
