"""Whether an env hides state: do earlier observations help to predict what a step brings?"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from lit_rl.networks.layers import linear, mlp
from lit_rl.utils.processes.cores import torch_threads

_LAGS = 6
_AHEAD = 4  # steps; over several, what is hidden stands out from the noise of a sensor
_BLOCK = 25  # steps; every fourth block is held out
_WIDTH = 64
_UPDATES, _UPDATES_PER_SCORE, _MINIBATCH = 400, 50, 128
_OUTLIER = 3  # standard deviations; a rare event must not decide the result


class Gains(NamedTuple):
    """The shares of the variance that only a model which sees the past explains."""

    reward: float
    observation: float  # of its change over a few steps, as a mean over the features that change


def gains_from_history(
    observation: Tensor, action: Tensor, reward: Tensor, following: Tensor, is_first: Tensor
) -> Gains:
    """Fit one small model to the present and one to the past too, and score both on held-out steps.

    Each argument has a row for each of one env's consecutive steps. The result is a difference of
    errors and not their ratio, because the past also corrects a model that is merely too small.
    """
    ahead = _ahead(is_first)
    present = _standardized(torch.cat([observation, action[ahead].flatten(1)], 1))
    past = _standardized(_past(observation, is_first))
    change = following[ahead[:, -1]] - observation
    targets = _standardized(torch.cat([reward[:, None], change[:, change.std(0) > 0]], 1))
    is_held_out = torch.arange(len(targets)) // _BLOCK % 4 == 3
    with torch.random.fork_rng(devices=[]), torch_threads(1), torch.enable_grad():
        without, with_past = (
            _least_errors(inputs, targets, is_held_out)
            for inputs in (present, torch.cat([present, past], 1))
        )
    gains = without - with_past
    return Gains(float(gains[0]), float(gains[1:].mean().nan_to_num()))


def _ahead(is_first: Tensor) -> Tensor:
    """The rows [steps, _AHEAD] of each step and those that follow it, up to its episode's last."""
    episode = is_first.cumsum(0)
    last = torch.searchsorted(episode, episode, right=True) - 1
    return torch.minimum(torch.arange(len(episode))[:, None] + torch.arange(_AHEAD), last[:, None])


def _past(observation: Tensor, is_first: Tensor) -> Tensor:
    """How each observation differs from the last few, and its episode's first and mean so far."""
    steps = torch.arange(len(observation))
    start = (steps * is_first).cummax(0).values
    earlier = [observation[torch.maximum(steps - lag, start)] for lag in range(1, _LAGS + 1)]
    sums = observation.cumsum(0)
    mean = (sums - sums[start] + observation[start]) / (steps - start + 1)[:, None]
    return torch.cat([*(observation - x for x in earlier), observation[start], mean], 1)


def _standardized(columns: Tensor) -> Tensor:
    for _ in range(2):
        std = columns.std(0)
        varies = std > 1e-9 * columns.abs().amax(0)
        columns = torch.where(varies, (columns - columns.mean(0)) / std, 0).clamp(
            -_OUTLIER, _OUTLIER
        )
    return columns.float()


def _least_errors(inputs: Tensor, targets: Tensor, is_held_out: Tensor) -> Tensor:
    """Each target's lowest squared error on the held-out rows, in the course of a fit."""
    torch.manual_seed(0)
    body = mlp([inputs.shape[1], _WIDTH, _WIDTH], nn.ReLU)
    model = nn.Sequential(body, linear(_WIDTH, targets.shape[1], 0.1))
    nn.init.normal_(body[0].weight, std=0.3 * inputs.shape[1] ** -0.5)  # type: ignore[arg-type]
    optimizer = torch.optim.Adam(model.parameters(), 5e-3, fused=True)
    # The reward is one target among many, but counts for as much as all the others.
    weights = torch.full([targets.shape[1]], 1 / targets.shape[1]).index_fill(0, torch.tensor(0), 1)
    rows, least = (~is_held_out).nonzero()[:, 0], targets[is_held_out].square().mean(0)
    for update in range(1, _UPDATES + 1):
        drawn = rows[torch.randint(len(rows), [_MINIBATCH])]
        optimizer.zero_grad()
        ((model(inputs[drawn]) - targets[drawn]).square().mean(0) @ weights).backward()
        optimizer.step()
        if update % _UPDATES_PER_SCORE == 0:
            errors = (model(inputs[is_held_out]).detach() - targets[is_held_out]).square()
            least = torch.minimum(least, errors.mean(0))
    return least
