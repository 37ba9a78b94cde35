"""The observations that an export is tried on, and what the policy does with them."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lit_rl.envs.spaces.actions import BoxAction
from lit_rl.envs.spaces.examples import example_observations
from lit_rl.envs.spaces.nesting import name_of
from lit_rl.envs.spaces.observations import MASK, MEMORY
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.networks.memory import NEXT_MEMORY
from lit_rl.policy.exporting.acting import Acting
from lit_rl.policy.policy import Policy

TOLERANCE = 1e-4  # of half the range that a policy uses, and for a memory of 1
_ROUNDING = 1e-5  # relative, and above what another order of summing makes
_SHAKES = 8


@dataclass
class Cases:
    """Rows that are independent of each other, by the names of an export's inputs and outputs."""

    inputs: Arrays
    outputs: Arrays  # [rows, size]
    slack: Arrays  # how far each output may be off

    def __len__(self) -> int:
        return len(next(iter(self.inputs.values())))

    def mismatch(self, found: Arrays) -> str | None:
        for key, wanted in self.outputs.items():
            got = found[key].reshape(wanted.shape) if wanted.size else wanted
            for place in np.argwhere(~(np.abs(got - wanted.astype(float)) <= self.slack[key])):
                return f"{key} is {got[*place]:.6g} where the policy's is {wanted[*place]:.6g}"
        return None


def cases_for(policy: Policy, acting: Acting) -> Cases:
    """The results come from `policy` and NumPy's decoder, so they check `acting` too."""
    seen = {key: x.numpy() for key, x in policy.examples.items()} or _made_up(policy)
    count, memory = len(next(iter(seen.values()))), None
    if policy.memory_width:  # as if the observations were an episode
        memory = np.zeros((count, policy.memory_width), np.float32)
        for row in range(count - 1):
            step = {key: x[row : row + 1] for key, x in seen.items()}
            memory[row + 1] = policy.choose(step, memory[row : row + 1], greedy=True)[1][0]
    action, following = policy.choose(seen, memory, greedy=True)
    outputs = _decoded(policy, action)
    pairs = zip(outputs.items(), policy.actions.parts.values(), strict=True)
    slack = {key: _slack(policy, part, x) for (key, x), part in pairs}
    if memory is not None:
        width = acting.policy.memory_width
        outputs[NEXT_MEMORY] = following[:, :width]
        slack[NEXT_MEMORY] = TOLERANCE * np.maximum(1, np.abs(outputs[NEXT_MEMORY]))
    rows = _clear_cut(policy, seen, memory, outputs, slack)
    if memory is not None:
        seen = seen | {MEMORY: memory[:, :width]}
    seen = {MASK: np.ones((count, sum(policy.actions.choices)), bool)} | seen
    inputs = {
        key: np.asarray(seen[key] if start is None else seen[key] + start, dtype)
        for key, (dtype, _, start) in acting.inputs.items()
    }
    return Cases(*({key: x[rows] for key, x in y.items()} for y in (inputs, outputs, slack)))


def _decoded(policy: Policy, action: np.ndarray) -> Arrays:
    codec = policy.actions
    return {
        name_of(("action", *path)): x.decode(action[:, codec.columns[x]]).reshape(len(action), -1)
        for path, x in codec.parts.items()
    }


def _slack(policy: Policy, part: Any, actions: np.ndarray) -> np.ndarray:
    if not isinstance(part, BoxAction) or part.whole:
        return np.zeros(actions.shape)
    used = policy.for_env(torch.ones(policy.actions.width))[policy.actions.columns[part]].numpy()
    rounding = max(_ROUNDING, np.finfo(actions.dtype).eps)
    return TOLERANCE * part.radius * used + rounding * np.abs(actions, dtype=float)


def _clear_cut(
    policy: Policy, seen: Arrays, memory: np.ndarray | None, outputs: Arrays, slack: Arrays
) -> np.ndarray:
    """Flags for the rows in which no choice is such a close call that rounding could turn it."""
    shaken, generator = copy.deepcopy(policy), torch.Generator().manual_seed(0)
    is_clear = np.ones(len(next(iter(seen.values()))), bool)
    whole = [key for key, x in slack.items() if not x.any()]
    for _ in range(_SHAKES if whole else 0):
        for weight, original in zip(shaken.parameters(), policy.parameters(), strict=True):
            noise = torch.randn(weight.shape, generator=generator)
            weight.data = original.data * (1 + _ROUNDING * noise)
        found = _decoded(shaken, shaken.choose(seen, memory, greedy=True)[0])
        for key in whole:
            is_clear &= (found[key] == outputs[key]).all(1)
    return is_clear if is_clear.any() else ~is_clear


def _made_up(policy: Policy) -> Arrays:
    """For a checkpoint that has no observations. These are on the scale of those that it met."""
    codec = policy.observations.for_actor
    arrays, scales = example_observations(codec), policy.normalizers.by_key()
    for leaf in (x for x in codec.leaves if x.choices is None):
        values = arrays[leaf.key]
        if leaf.key in scales:
            values = scales[leaf.key].mean.numpy() + scales[leaf.key].std.numpy() * values
        elif leaf.image is not None:
            values = (values + 2) / 4 * np.nan_to_num(leaf.space.high.max(), posinf=1)
        bounds = getattr(leaf.space, "low", 0), getattr(leaf.space, "high", 1)
        arrays[leaf.key] = values.clip(*bounds).astype(leaf.dtype)
    return arrays
