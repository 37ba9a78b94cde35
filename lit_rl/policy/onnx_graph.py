"""All that `Policy.act` does, as tensor operations on a batch, so that it can be exported."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lit_rl.policy.policy import Policy
from lit_rl.spaces.actions import BoxAction, ChoiceAction
from lit_rl.spaces.nesting import name_of
from lit_rl.spaces.observations import CANDIDATE_PRESENT, CANDIDATES, MASK, MEMORY
from lit_rl.spaces.parts import GraphPart


class Input(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]  # after the batch axis, and after the axis of rows if it has one
    start: np.ndarray | None = None  # of ids


def inputs_of(policy: Policy) -> dict[str, Input]:
    """The arrays of an encoded observation, but with ids as the env gives them."""
    codec, flag = policy.observations, Input(np.dtype(bool), ())
    inputs = {
        leaf.key: Input(leaf.dtype, leaf.shape, None if leaf.choices is None else leaf.space.start)
        for leaf in codec.leaves
    }
    for part in codec.parts:
        if isinstance(part, GraphPart):
            inputs[part.links] = Input(np.dtype(np.int64), (2,))
    if codec.has_candidates:
        inputs[CANDIDATES] = Input(np.dtype(np.int64), (), vars(policy.action_space)["start"])
    inputs |= dict.fromkeys(codec.padded.values(), flag)
    if codec.has_mask or policy.masked:
        inputs[MASK] = flag._replace(shape=(sum(policy.actions.choices),))
    if policy.memory_width:
        inputs[MEMORY] = Input(np.dtype(np.float32), (policy.memory_width,))
    return inputs


class Acting(nn.Module):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy, self.inputs = policy, inputs_of(policy)
        self.outputs = [name_of(("action", *path)) for path in policy.actions.parts]
        self.outputs += ["next_memory"] if policy.memory_width else []

    def forward(self, arrays: list[Tensor]) -> list[Tensor]:
        observation = dict(zip(self.inputs, arrays, strict=True))
        for key, (_, _, start) in self.inputs.items():
            if start is not None:  # padding may hold any id, and must stay in range
                ids = observation[key] - torch.tensor(start, dtype=torch.int64)
                observation[key] = ids.clamp(min=0)
        if CANDIDATES in observation and MASK in observation:
            allowed = observation.pop(MASK).gather(1, observation[CANDIDATES])
            observation[CANDIDATE_PRESENT] = observation[CANDIDATE_PRESENT] & allowed
        vector, codec = self.policy.sample(observation, greedy=True), self.policy.actions
        actions = [_decode(part, vector[:, codec.columns[part]]) for part in codec.parts.values()]
        return [*actions, vector[:, codec.width :]] if MEMORY in observation else actions


def _decode(part: BoxAction | ChoiceAction, samples: Tensor) -> Tensor:
    """The part's own `decode`, which works on NumPy arrays. A test holds the two equal."""
    if isinstance(part, ChoiceAction):
        action = samples.long() + torch.tensor(part.start)
    else:
        low, high, centre, radius = map(
            torch.tensor, (part.low, part.high, part.centre, part.radius)
        )
        action = (centre + radius * samples.double()).maximum(low).minimum(high)
        action = action.round() if part.whole else action
    return action.to(torch_dtype(part.space.dtype)).reshape(samples.shape[0], *part.space.shape)


def torch_dtype(dtype: np.dtype | None) -> torch.dtype:
    return torch.from_numpy(np.zeros(0, dtype)).dtype
