"""The policy's actions as the env takes them.

The policy emits one flat float32 vector: unbounded numbers for a Box, an index from 0 for a
Discrete. Batches keep that vector, so a log-probability is always that of the unclipped sample.
"""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from lit_rl.errors import InputError


class BoxAction:
    """Maps -1..1 onto finite bounds. Other dimensions are only clipped."""

    def __init__(self, space: spaces.Box) -> None:
        self.space = space
        self.width = space.low.size
        self._low, self._high = (bound.astype(float).ravel() for bound in (space.low, space.high))
        bounded = np.isfinite(self._low) & np.isfinite(self._high)
        low, high = np.where(bounded, self._low, -1), np.where(bounded, self._high, 1)
        self._centre, self._radius = low / 2 + high / 2, high / 2 - low / 2

    def decode(self, samples: np.ndarray) -> np.ndarray:
        scaled = self._centre + self._radius * samples
        actions = np.minimum(np.maximum(scaled, self._low), self._high)
        return actions.astype(self.space.dtype).reshape(len(samples), *self.space.shape)


class DiscreteAction:
    def __init__(self, space: spaces.Discrete) -> None:
        self.space = space
        self.width = 1

    def decode(self, samples: np.ndarray) -> np.ndarray:
        return (samples[:, 0].astype(np.int64) + self.space.start).astype(self.space.dtype)


class ActionCodec:
    """Turns the policy's vectors into members of an action space."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.part: BoxAction | DiscreteAction
        if isinstance(space, spaces.Box):
            self.part = BoxAction(space)
        elif isinstance(space, spaces.Discrete):
            self.part = DiscreteAction(space)
        else:
            raise InputError(f"The action space must be a Box or a Discrete, not {space}")
        self.width = self.part.width

    def decode(self, samples: np.ndarray) -> Any:
        """A sequence with the action for each row of `samples` [envs, width]."""
        return self.part.decode(samples)
