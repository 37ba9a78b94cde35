"""Which weights an update steps, which optimiser steps each, and which are clipped together."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

MAIN = "main"  # the group of all weights that are in no other group


class Slot(NamedTuple):
    weight: Tensor
    optimizer: Optimizer
    group: int  # its index among the `param_groups` of all the optimisers
    clip_group: int


class Layout:
    """The trainable weights of some named groups, as the optimisers hold them at one moment."""

    def __init__(
        self,
        module: nn.Module,
        optimizers: Sequence[Optimizer],
        groups: Mapping[str, Collection[Tensor]],
        chosen: Collection[str],
    ) -> None:
        names = list(dict.fromkeys([MAIN, *groups]))
        name_of = {weight: name for name, weights in groups.items() for weight in weights}
        owners = [(x, group) for x in optimizers for group in x.param_groups]
        self.slots = [
            Slot(weight, optimizer, place, names.index(name_of.get(weight, MAIN)))
            for place, (optimizer, group) in enumerate(owners)
            for weight in group["params"]
            if weight.requires_grad and name_of.get(weight, MAIN) in chosen
        ]
        clip_group_of = {slot.weight: slot.clip_group for slot in self.slots}
        self.weights = list(clip_group_of)
        self.others = [x for x in module.parameters() if x not in clip_group_of]
        # The same in every process.
        self.description = sorted(chosen), [x in clip_group_of for x in module.parameters()]
        self.optimizers = list(dict.fromkeys(slot.optimizer for slot in self.slots))
        self.clip_groups = [
            [weight for weight, its in clip_group_of.items() if its == group]
            for group in sorted(set(clip_group_of.values()))
        ]


def param_groups(optimizers: Sequence[Optimizer]) -> list[dict[str, Any]]:
    return [group for optimizer in optimizers for group in optimizer.param_groups]
