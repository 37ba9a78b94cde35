"""Reading a dataset as if envs were playing it, with one episode in memory for each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from lit_rl.data.datasets.encoding import EncodedEpisode
from lit_rl.data.datasets.episodes import Dataset
from lit_rl.envs.spaces.observations import concatenate, stack
from lit_rl.envs.spaces.parts import Arrays


@dataclass
class _Place:
    """Where a stream is. `episodes[following:stop]` is what is left of its first epoch."""

    episode: int
    step: int = 0
    following: int = 0
    stop: int = 0


class Streams:
    """Each stream takes the next episode in an order that is reshuffled for every epoch.

    With `ranks`, which is this rank and their number, the first epoch is divided evenly among the
    streams of all ranks. It then covers every step, and the streams start at different stages of an
    episode.
    """

    def __init__(
        self,
        dataset: Dataset,
        episodes: Sequence[int],
        count: int,
        seed: int,
        ranks: tuple[int, int] | None = None,
    ) -> None:
        self._dataset, self._episodes, self._seed = dataset, episodes, seed
        self._order: tuple[int, np.ndarray] = -1, np.empty(0)  # an epoch's number, and its order
        self._taken = 0
        self._open: dict[int, EncodedEpisode] = {}
        if ranks is None:
            self._places = [_Place(self._next_episode()) for _ in range(count)]
            return
        (rank, world_size), starts = ranks, np.cumsum([0, *dataset.lengths[episodes]])
        borders = (rank * count + np.arange(count + 1)) * starts[-1] // (count * world_size)
        firsts = np.searchsorted(starts, borders[:-1], "right") - 1
        stops = np.searchsorted(starts, borders[1:], "left")
        self._places = [
            _Place(episodes[first], int(border - starts[first]), int(first + 1), int(stop))
            for first, stop, border in zip(firsts, stops, borders[:-1], strict=True)
        ]

    def batch(self, steps: int) -> TensorDict:
        """The next [streams, steps], in the layout of a collected batch."""
        rows = [self._read(place, steps) for place in self._places]
        in_use = {place.episode for place in self._places}
        self._open = {x: self._open[x] for x in self._open.keys() & in_use}
        return as_batch(stack(rows))

    def state_dict(self) -> dict[str, Any]:
        places = [list(vars(place).values()) for place in self._places]
        return {"seed": self._seed, "taken": self._taken, "places": places}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seed, self._taken = state["seed"], state["taken"]
        self._places, self._order = [_Place(*x) for x in state["places"]], (-1, np.empty(0))

    def _read(self, place: _Place, steps: int) -> Arrays:
        pieces = []
        while steps:
            index, start = place.episode, place.step
            if index not in self._open:
                self._open[index] = self._dataset[index]
            stop = min(start + steps, length := int(self._dataset.lengths[index]))
            pieces.append(self._open[index].steps(start, stop))
            steps -= stop - start
            place.step = stop % length
            if stop == length and place.following < place.stop:
                place.episode = self._episodes[place.following]
                place.following += 1
            elif stop == length:
                place.episode = self._next_episode()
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
