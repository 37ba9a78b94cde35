"""Q-values of an action that has several choices."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lit_rl.envs.spaces.observations import MASK
from lit_rl.networks.distributions import ILLEGAL, explored
from lit_rl.networks.layers import Constant
from lit_rl.networks.readers import Tensors

_MOST_COMBINATIONS = 128  # of the choices in one branch


class Branches(nn.Module):
    """Neighbouring choices form a branch, which has a value for each of their combinations.

    An action's value is the mean over the branches (Tavakoli et al., 2018). So with one branch it
    can be any function of the choices, and with more it is additive between them.

    A network gives `outputs` values: one for each option of each choice, and then one for each
    combination. A combination's value is the mean of its own and its options', so what is learnt
    about an option carries over to the combinations that have not been tried.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        groups: list[list[int]] = [[0]]
        for choice in range(1, len(sizes)):
            if math.prod(sizes[x] for x in (*groups[-1], choice)) > _MOST_COMBINATIONS:
                groups.append([])
            groups[-1].append(choice)
        counts = [math.prod(sizes[x] for x in group) for group in groups]
        starts = [0, *accumulate([*sizes, *counts])]
        self.options, self.outputs = sum(sizes), starts[-1]
        places, widest = torch.arange(max(counts)), max(map(len, groups))
        members, branch_of, strides = [], [], []
        for branch, (group, count) in enumerate(zip(groups, counts, strict=True)):
            own, columns = starts[len(sizes) + branch] + places.clamp(max=count - 1), []
            for index, choice in enumerate(group):
                strides.append(math.prod(sizes[x] for x in group[:index]))
                branch_of.append(branch)
                columns.append(starts[choice] + places // strides[-1] % sizes[choice])
            members.append(torch.stack(columns + [own] * (1 + widest - len(group)), 1))
        self.members = Constant(torch.stack(members))  # outputs [branches, combinations, some]
        self.exists = Constant(places < torch.tensor(counts)[:, None])
        self.sizes, self.strides = Constant(torch.tensor(sizes)), Constant(torch.tensor(strides))
        self.belongs = Constant(torch.tensor(branch_of) == torch.arange(len(groups))[:, None])

    def forward(self, outputs: Any, observation: Tensors) -> "BranchValues":
        """`outputs` are Q-values as for one Discrete action, with none of them masked."""
        members, legal = self.members.value, self.exists.value
        if MASK in observation:
            always = observation[MASK].new_ones(1, self.outputs - self.options)
            flags = torch.cat([observation[MASK], always.expand(outputs.values.shape[0], -1)], 1)
            legal = legal & flags[:, members].all(-1)
        values = torch.where(legal, outputs.values[:, members].mean(3), ILLEGAL)
        tables = self.sizes.value, self.strides.value, self.belongs.value, members
        return BranchValues(values, outputs, *tables)


class BranchValues(NamedTuple):
    """Has the methods of `ActionValues` and `ActionQuantiles`, for actions [batch, choices]."""

    values: Tensor  # [batch, branches, combinations]; an illegal one has the value `ILLEGAL`
    outputs: Any
    sizes: Tensor  # [choices]
    strides: Tensor  # [choices]: what an option adds to its combination's place
    belongs: Tensor  # [branches, choices]
    members: Tensor

    def of(self, action: Tensor) -> Tensor:
        values = self.values.gather(2, self._places(action)[..., None])[..., 0]
        return torch.where(values.amin(1) > ILLEGAL, values.mean(1), ILLEGAL)

    def quantiles_of(self, action: Tensor) -> Tensor:
        branches = torch.arange(len(self.belongs), device=action.device)
        columns = self.members[branches, self._places(action)].flatten(1)
        return self.outputs.quantiles.take_along_dim(columns[..., None], dim=1).mean(1)

    def mode(self) -> Tensor:
        places = (self.values.argmax(2)[..., None] * self.belongs).sum(1)
        return (places // self.strides % self.sizes).float()

    def sample(self) -> Tensor:
        """Each branch is random with the chance epsilon."""
        return self._replace(values=explored(self.values, self.outputs.epsilon)).mode()

    def _places(self, action: Tensor) -> Tensor:
        return ((action.long() * self.strides)[:, None] * self.belongs).sum(2)
