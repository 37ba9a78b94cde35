"""Serving a dataset in the place of envs and their collector."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from tensordict import TensorDict

from lit_rl.data.datasets.episodes import Dataset
from lit_rl.data.datasets.streams import Streams
from lit_rl.envs.batch import EnvBatch, Step
from lit_rl.envs.commands import Command
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.utils.errors import CannotRestore, InputError

_HELD_OUT_STREAMS, _HELD_OUT_STEPS = 64, 16_384  # at most, so that scoring them is quick


def no_env(**arguments: Any) -> Any:
    raise InputError("There is no env. Set data.env.")


class NoEnvs(EnvBatch):
    """A stand-in for the envs in offline training, with the dataset's spaces."""

    name = "dataset"

    def __init__(self, dataset: Dataset, num_envs: int) -> None:
        self.num_envs, self.summary = num_envs, dataset.summary
        self.observation_space, self.action_space = dataset.observation_space, dataset.action_space

    def command(self, command: Command) -> list[Any]:
        raise InputError(f"With data.dataset, there are no training envs that have {command.name}")

    def reset(self, seeds: Sequence[int]) -> Arrays:
        raise NotImplementedError

    def step(self, samples: np.ndarray) -> Step:
        raise NotImplementedError

    def state(self) -> dict[str, Any]:
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        pass

    def close(self) -> None:
        pass


class DatasetCollector:
    """Yields [streams, steps] batches without end."""

    def __init__(
        self, dataset: Dataset, streams: int, steps: int, held_out: float, ranks: tuple[int, int]
    ) -> None:
        self._ranks = ranks
        self._dataset, self._count, self._steps = dataset, streams, steps
        # A fixed seed, so that all runs hold out the same episodes.
        order = np.random.default_rng(0).permutation(len(dataset.lengths)).tolist()
        if held_out and len(order) == 1:  # the end of one long trajectory is held out
            dataset.cut_in_two(held_out)
            order = [1, 0]
        kept_back = max(round(held_out * len(order)), held_out > 0)
        self._held_out, self._episodes = order[:kept_back], order[kept_back:]
        self.steps_in_a_pass = int(dataset.lengths[self._episodes].sum())

    def held_out_batch(self) -> TensorDict | None:
        """A fixed batch from the starts of the held-out episodes."""
        if not self._held_out:
            return None
        count = min(len(self._held_out), _HELD_OUT_STREAMS)
        steps = min(int(self._dataset.lengths[self._held_out].sum()), _HELD_OUT_STEPS) // count
        return Streams(self._dataset, self._held_out, count, 0).batch(steps)

    def set_seed(self, seed: int) -> None:
        self._streams = Streams(self._dataset, self._episodes, self._count, seed, self._ranks)
        self._before_batch = self.state_dict()

    def __iter__(self) -> Iterator[TensorDict]:
        while True:
            self._before_batch = self.state_dict()
            yield self._streams.batch(self._steps)

    def state_dict(self) -> dict[str, Any]:
        source = {
            "backend": NoEnvs.name,
            "source": (self._dataset.fingerprint, len(self._episodes)),
        }
        return self._streams.state_dict() | source

    def state_before_batch(self) -> dict[str, Any]:
        return self._before_batch

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.set_seed(0)
        if tuple(state.get("source", ())) != self.state_dict()["source"]:
            raise CannotRestore("the dataset has changed")
        self._streams.load_state_dict(state)

    def note_change(self) -> None:
        pass

    def shutdown(self) -> None:
        pass
