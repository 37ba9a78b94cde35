"""A made-up batch of observations, for trying a network without an env."""

import math

import numpy as np

from lit_rl.envs.spaces.observations import CANDIDATE_PRESENT, CANDIDATES, MASK, ObservationCodec
from lit_rl.envs.spaces.parts import Arrays, GraphPart

EXAMPLES = 3
_ROWS = 2  # of each set or graph


def example_observations(codec: ObservationCodec) -> Arrays:
    """Encoded observations, on the scale of normalised ones.

    Checkpoints record a network's outputs for these values, so they must not change.
    """
    arrays: Arrays = {}
    for leaf in codec.leaves:
        shape = (EXAMPLES, _ROWS, *leaf.shape) if leaf.present else (EXAMPLES, *leaf.shape)
        counting = np.arange(1, math.prod(shape) + 1).reshape(shape)
        if leaf.choices is not None:
            arrays[leaf.key] = counting % leaf.choices
        else:
            arrays[leaf.key] = (2 * np.sin(counting)).astype(np.float32)
    for part in codec.parts:
        if isinstance(part, GraphPart):
            arrays[part.links] = np.tile([[0, 1], [1, 0]], (EXAMPLES, 1, 1))
    if codec.has_candidates:
        arrays[CANDIDATES] = np.zeros((EXAMPLES, 1), np.int64)
    elif codec.has_mask:
        arrays[MASK] = np.ones((EXAMPLES, sum(codec.actions.choices)), bool)
    for present in codec.padded.values():
        arrays[present] = np.ones((EXAMPLES, 1 if present == CANDIDATE_PRESENT else _ROWS), bool)
    return arrays
