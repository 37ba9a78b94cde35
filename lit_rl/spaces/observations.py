"""Observations as a flat dict of arrays, which is how batches and networks hold them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from lit_rl.errors import InputError

Arrays = dict[str, np.ndarray]


class ObservationCodec:
    """Turns members of an observation space into arrays."""

    def __init__(self, space: Space) -> None:
        if not isinstance(space, spaces.Box):
            raise InputError(f"The observation space must be a Box, not {space}")
        self.space = space
        self.keys = ["observation"]

    def encode(self, observation: Any) -> Arrays:
        """Copies, because an env may write its next observation into the same array."""
        array = np.array(observation, dtype=self.space.dtype)
        if array.shape != self.space.shape:
            raise InputError(f"observation has shape {array.shape}, not {self.space.shape}")
        return {"observation": array}


def stack(items: Sequence[Arrays], axis: int = 0) -> Arrays:
    return {key: np.stack([item[key] for item in items], axis) for key in items[0]}
