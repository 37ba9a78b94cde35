"""Encoding for an env with many agents: each group's own codec, and one for the env as a whole."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lit_rl.envs.spaces.actions import ActionCodec
from lit_rl.envs.spaces.agents import Agents
from lit_rl.envs.spaces.examples import example_observations
from lit_rl.envs.spaces.observations import MASK, ObservationCodec, stack
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.utils.errors import InputError


class AgentCodec:
    """Serves a back end as both codecs.

    `ManyAgents` has already encoded, so data passes through.
    """

    choices = ()

    def __init__(self, space: Agents) -> None:
        self.space = space
        self.of_group = {
            name: ObservationCodec(group.observation_space, ActionCodec(group.action_space))
            for name, group in space.groups.items()
        }
        self.group_names = [name for name, group in space.groups.items() for _ in group.agents]
        self.of_place = [self.of_group[name] for name in self.group_names]
        self.widest_action = max(codec.actions.width for codec in self.of_place)
        self.width = len(space.names) * self.widest_action
        # A group with no observations gets an unused filler row, so that shapes seldom vary.
        self._fillers = {
            name: self._with_mask(codec, _filler(codec)) for name, codec in self.of_group.items()
        }

    def encode_one(self, place: int, observation: Any, mask: Any, must_act: bool = True) -> Arrays:
        codec = self.of_place[place]
        try:
            arrays = codec.encode(observation, mask if codec.actions.choices else None)
            if must_act:
                codec.check_playable(arrays)
        except InputError as error:
            raise InputError(f"For {self.space.names[place]}: {error}") from None
        return self._with_mask(codec, arrays)

    def add(self, shown: list[tuple[int, Arrays]], place: int, arrays: Arrays) -> int:
        """Add an agent's observation to those of a step. Returns its row in its group, from 1."""
        shown.append((place, arrays))
        return sum(self.group_names[x] == self.group_names[place] for x, _ in shown)

    def rows(self, shown: Sequence[tuple[int, Arrays]]) -> Arrays:
        arrays: Arrays = {}
        for name, filler in self._fillers.items():
            own = [item for place, item in shown if self.group_names[place] == name] or [filler]
            arrays |= {f"{name}/{key}": x for key, x in stack(own).items()}
        return arrays

    def encode(self, observation: Arrays, mask: None = None) -> Arrays:
        return observation

    def decode(self, samples: np.ndarray) -> np.ndarray:
        return samples

    def allows(self, arrays: Arrays, sample: np.ndarray) -> bool:
        """Always true: a replay that diverges is detected when its final state is compared."""
        return True

    @staticmethod
    def _with_mask(codec: ObservationCodec, arrays: Arrays) -> Arrays:
        """Add an all-legal mask if there is none, so that every row has the same keys."""
        if codec.actions.choices and not codec.has_candidates and MASK not in arrays:
            arrays[MASK] = np.ones(sum(codec.actions.choices), bool)
        return arrays


def _filler(codec: ObservationCodec) -> Arrays:
    dtypes = {leaf.key: leaf.dtype for leaf in codec.leaves}
    examples = example_observations(codec)
    return {key: np.zeros_like(x[0], dtypes.get(key)) for key, x in examples.items()}
