"""How much of a wide Box a policy uses. Bounds such as ±100 often stand for none."""

import numpy as np
import torch
from torch import Tensor, nn

from lit_rl.envs.spaces.actions import ActionCodec, BoxAction
from lit_rl.networks.layers import Constant

_LEAST_RADIUS = 10
_NARROWEST = 0.01  # in the env's own unit
_STEP = 4
# Below these values of `size_correlation`, the actions' size is most of the reward, or all of it.
MOSTLY_SIZE, ONLY_SIZE = -0.9, -0.99


def wide_radii(actions: ActionCodec) -> np.ndarray:
    """For each column of an action, r if its bounds are a wide ±r, and otherwise 0."""
    radii = np.zeros(actions.width)
    for part, columns in actions.columns.items():
        if isinstance(part, BoxAction) and not part.whole:
            radii[columns] = part.radius * (part.centre == 0) * (part.radius >= _LEAST_RADIUS)
    return radii


def size_correlation(actions: Tensor, rewards: Tensor) -> float:
    """The rank correlation of rewards [steps] with the size of actions [steps, width], or 0."""
    if len(rewards) < 32 or rewards.min() == rewards.max():
        return 0.0
    both = torch.stack([actions.float().norm(dim=1), rewards.float()])
    order = both.sort().values
    places = torch.searchsorted(order, both) + torch.searchsorted(order, both, right=True)
    return float(torch.corrcoef(places.float())[0, 1].nan_to_num())


class ActionRange(nn.Module):
    """Multiplies the wide columns of the network's actions by a factor, which starts at 1."""

    factor: Tensor
    is_settled: Tensor

    def __init__(self, radii: np.ndarray) -> None:
        super().__init__()
        self.is_wide, self._radius = Constant(torch.tensor(radii > 0)), float(radii.max())
        self.register_buffer("factor", torch.ones(()))
        self.register_buffer("is_settled", torch.zeros(()))

    def forward(self) -> Tensor:
        """Each column's factor."""
        return torch.where(self.is_wide.value, self.factor, 1)

    def narrow(self) -> bool:
        """Take a smaller range. Past the narrowest, size is only a cost, so go back to them all."""
        is_possible = float(self.factor) * self._radius / _STEP >= _NARROWEST
        self.factor.fill_(float(self.factor) / _STEP if is_possible else 1)
        return is_possible
