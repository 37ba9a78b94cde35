"""Reading a dataset as if envs were playing it, with one episode in memory for each."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from lit_rl.datasets.episodes import Dataset, EncodedEpisode
from lit_rl.spaces.observations import concatenate, stack
from lit_rl.spaces.parts import Arrays


class Streams:
    """Each stream takes the next episode in an order that is reshuffled for every epoch.

    With `staggered`, each stream starts its first episode at a random step, so that the streams are
    not all at the same stage of an episode.
    """

    def __init__(
        self, dataset: Dataset, episodes: Sequence[int], count: int, seed: int, staggered: bool
    ) -> None:
        self._dataset, self._episodes, self._seed = dataset, episodes, seed
        self._order: tuple[int, np.ndarray] = -1, np.empty(0)  # an epoch's number, and its order
        self._taken = 0
        self._places = [[self._next_episode(), 0] for _ in range(count)]  # an episode and a step
        generator = np.random.default_rng(seed)
        for place in self._places if staggered else ():
            place[1] = int(generator.integers(dataset.lengths[place[0]]))
        self._open: dict[int, EncodedEpisode] = {}

    def batch(self, steps: int) -> TensorDict:
        """The next [streams, steps], in the layout of a collected batch."""
        rows = [self._read(place, steps) for place in self._places]
        self._open = {x: self._open[x] for x, _ in self._places if x in self._open}
        return as_batch(stack(rows))

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self._seed, "taken": self._taken, "places": list(map(list, self._places))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seed, self._taken = state["seed"], state["taken"]
        self._places, self._order = list(map(list, state["places"])), (-1, np.empty(0))

    def _read(self, place: list[int], steps: int) -> Arrays:
        pieces = []
        while steps:
            index, start = place
            if index not in self._open:
                self._open[index] = self._dataset[index]
            stop = min(start + steps, length := int(self._dataset.lengths[index]))
            pieces.append(self._open[index].steps(start, stop))
            steps -= stop - start
            place[:] = (index, stop) if stop < length else (self._next_episode(), 0)
        return concatenate(pieces)

    def _next_episode(self) -> int:
        passes, position = divmod(self._taken, len(self._episodes))
        if passes != self._order[0]:
            generator = np.random.default_rng([self._seed, passes])
            self._order = passes, generator.permutation(self._episodes)
        self._taken += 1
        return int(self._order[1][position])


def as_batch(arrays: Arrays) -> TensorDict:
    """Make a batch from the output of `EncodedEpisode.steps`, stacked to [rows, steps]."""
    nested: dict[Any, Any] = {
        ("next", key[5:]) if key.startswith("next ") else key: torch.from_numpy(x)
        for key, x in arrays.items()
    }
    return TensorDict(nested, arrays["action"].shape[:2])


def end_to_end(episodes: Sequence[EncodedEpisode]) -> TensorDict:
    """Whole episodes, one after another, as a batch with one row."""
    steps = concatenate([x.steps(0, len(x.rewards)) for x in episodes])
    return as_batch({key: x[None] for key, x in steps.items()})
