"""The observations of all agents as a critic's input, with each large group summarised.

Every agent's sample has a copy of that input, so its size must not grow with their number.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from lit_rl.envs.spaces.nesting import Path, walk
from lit_rl.envs.spaces.observations import CANDIDATES, MASK

LARGEST_UNPOOLED_GROUP = 16


def feature_parts(space: Space) -> list[tuple[Path, Space]]:
    return [(path, x) for path, x in walk(space) if path[:1] not in ((MASK,), (CANDIDATES,))]


def pooled(shared: np.ndarray, groups: Iterable[Any]) -> np.ndarray:
    """`shared` [..., features] has each agent's features in turn, which are zero if it is absent.

    A large group's become their mean and standard deviation over the agents that are present,
    and the share that are.
    """
    pieces, start = [], 0
    for group in groups:
        count = len(group.agents)
        width = sum(spaces.flatdim(x) for _, x in feature_parts(group.observation_space))
        own, start = shared[..., start : start + count * width], start + count * width
        if count <= LARGEST_UNPOOLED_GROUP:
            pieces.append(own)
            continue
        own = own.reshape(*own.shape[:-1], count, width)
        is_present = own.any(-1, keepdims=True)
        present = is_present.sum(-2)
        mean = own.sum(-2) / present.clip(1)
        variance = (is_present * (own - mean[..., None, :]) ** 2).sum(-2) / present.clip(1)
        pieces += [mean, np.sqrt(variance), present / count]
    return np.concatenate(pieces, axis=-1, dtype=np.float32)
