"""Running a policy along steps that it did not take."""

from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from lit_rl.algorithms.rollout import episode_ends, observations_of
from lit_rl.envs.spaces.observations import MEMORY
from lit_rl.policy.policy import Policy
from lit_rl.utils.transfers import upload


class Followed(NamedTuple):
    action: Tensor  # [envs, steps, width]: the greedy one
    batch: TensorDictBase  # with this policy's memory, if it has one


@torch.no_grad()
def follow(policy: Policy, batch: TensorDictBase, carried: dict[str, Any], key: str) -> Followed:
    """The memory waits in `carried[key]` for the next batch of the same episodes."""
    ends, width = episode_ends(batch), policy.memory_width
    memory = upload(carried.get(key, torch.zeros(len(batch), width)), ends.device)
    actions, before, after = [], [], []
    with torch.autocast(policy.device.type, enabled=False):  # as in rollouts
        for step, has_ended in zip(batch.unbind(1), ends.unbind(1), strict=True):
            action, state = policy.step(
                observations_of(step), memory if width else None, greedy=True
            )
            actions.append(action.to(ends.device))
            if state is not None:
                before.append(memory)
                after.append(state.to(ends.device))
                memory = carried[key] = after[-1].masked_fill(has_ended, 0)
    if width:
        stored = {MEMORY: torch.stack(before, 1), "next": {MEMORY: torch.stack(after, 1)}}
        batch = batch.clone(recurse=False).update(stored)
    return Followed(torch.stack(actions, 1), batch)
