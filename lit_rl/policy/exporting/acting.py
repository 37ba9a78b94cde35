"""All that `Policy.act` does, as tensor operations on a batch, so that it can be exported."""

import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lit_rl.envs.spaces.batches import BatchDecoder
from lit_rl.envs.spaces.nesting import name_of
from lit_rl.envs.spaces.observations import CANDIDATE_PRESENT, CANDIDATES, MASK, MEMORY
from lit_rl.envs.spaces.parts import GraphPart
from lit_rl.networks.actor_critic import ActorCritic
from lit_rl.networks.memory import NEXT_MEMORY
from lit_rl.policy.policy import Policy


class Input(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]  # after the batch axis, and after the axis of rows if it has one
    start: np.ndarray | None = None  # the first id, for a discrete input


def inputs_of(policy: Policy) -> dict[str, Input]:
    """The arrays of an encoded observation, but with ids as the env gives them."""
    codec, flag = policy.observations.for_actor, Input(np.dtype(bool), ())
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
    if codec.has_mask or policy.masked or policy.sometimes_masked:
        inputs[MASK] = flag._replace(shape=(sum(policy.actions.choices),))
    if policy.memory_width:
        inputs[MEMORY] = Input(np.dtype(np.float32), (policy.memory_width,))
    return inputs


class Acting(nn.Module):
    def __init__(self, policy: Policy, float32: bool) -> None:
        super().__init__()
        policy = copy.deepcopy(policy)
        if isinstance(policy.network, ActorCritic):
            policy.network.drop_critic()
            policy.memory_width = policy.network.memory_width
        self.policy, self.inputs, self.float32 = policy, inputs_of(policy), float32
        self._decoder = BatchDecoder(policy.actions, dtype=torch.float32 if float32 else None)
        if float32:
            wide = [key for key, x in self.inputs.items() if x.dtype == np.float64]
            self.inputs |= {x: self.inputs[x]._replace(dtype=np.dtype(np.float32)) for x in wide}
            for layer in policy.normalizers:
                _to_float32(layer)
        self.outputs = [name_of(("action", *path)) for path in policy.actions.parts]
        self.outputs += [NEXT_MEMORY] if policy.memory_width else []
        self.eval()

    def forward(self, arrays: list[Tensor]) -> list[Tensor]:
        observation = dict(zip(self.inputs, arrays, strict=True))
        for key, (_, _, start) in self.inputs.items():
            if start is not None:  # padding may hold any id, and must stay in range
                ids = observation[key] - torch.tensor(start, dtype=torch.int64)
                observation[key] = ids.clamp(min=0)
        if CANDIDATES in observation and MASK in observation:
            allowed = observation.pop(MASK).gather(1, observation[CANDIDATES])
            observation[CANDIDATE_PRESENT] = observation[CANDIDATE_PRESENT] & allowed
        state = observation.pop(MEMORY, None)
        action, state = self.policy.step(observation, state, greedy=True)
        actions = self._decoder.parts(action)
        return actions if state is None else [*actions, state]


def _to_float32(normalizer: Any) -> None:
    """The mean is taken off in two parts, since rounding a large one would shift the feature."""
    rounded = normalizer.mean.float()
    normalizer.mean, normalizer.std = (normalizer.mean - rounded).float(), normalizer.std.float()
    normalizer.register_forward_pre_hook(lambda _, inputs: inputs[0].float() - rounded)


class ByName(nn.Module):
    """Wraps `Acting` to take and return dicts of named tensors."""

    def __init__(self, acting: Acting) -> None:
        super().__init__()
        self.acting = acting

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        outputs = self.acting([inputs[key] for key in self.acting.inputs])
        return dict(zip(self.acting.outputs, outputs, strict=True))
