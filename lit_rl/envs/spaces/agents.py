"""The spaces of an env with many agents, and the arrays that carry one step of it.

To the env back ends, such an env is one env with one action vector, so they serve it unchanged.
Its observation is this flat dict of arrays:

- `STATUS`: a row of `Status` for every agent that the env may have.
- `GROUP/KEY`: the encoded observations that the group's agents have just received, as rows.
- `SIDE`: the side that the policy plays in this episode, if it has an opponent.
- `RESULT`: at the episode's end, 1 if that side has won and -1 if it has lost; otherwise 0.
- `SHARED`: what the critics read beside an agent's own observation, if anything.

Its action is [agents, widest action], flattened. Only the rows of agents that must act are read.
"""

from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from lit_rl.envs.spaces.nesting import Path, walk
from lit_rl.envs.spaces.observations import CANDIDATES, MASK
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.utils.errors import InputError

STATUS, SIDE, RESULT, SHARED = "status", "side", "result", "shared"
ID_PART, SHARED_PART, OWN_PART = "agent_id", "critic_input", "observation"  # of a policy's input
BY_FUNCTION = "<function>"
LARGEST_UNPOOLED_GROUP = 16


class Status(IntEnum):
    """The columns of `STATUS`. Row numbers count from 1.

    An action is settled, meaning that its transition is complete, when its agent next has to act or
    has ended.
    """

    SETTLED = 0  # a `Settled`
    REWARD = 1  # the sum of the agent's rewards since that action
    TERMINATED = 2
    TRUNCATED = 3
    REACHED_ROW = 4  # the row of that action's next observation; 0 if there is none
    ACTING_ROW = 5  # the row of the observation to act on; 0 if the agent waits
    IS_FIRST = 6  # whether this is the agent's first turn since it joined


class Settled(IntEnum):
    """An agent that ends before its episode does may still be paid, as with a team's bonus.

    So its last action is settled twice: `FOR_NOW` as it ends, and again when the episode ends or
    the agent comes back.
    """

    NO = 0
    YES = 1
    FOR_NOW = 2
    PAID_LATE = 3  # the second time, if the reward has changed since the first


class Group(NamedTuple):
    """Agents that have the same spaces, and share a policy."""

    agents: list[str]
    observation_space: Space
    action_space: Space
    frozen: str | None = None  # the run that plays them, or `BY_FUNCTION`


class Agents(Space):
    """Stands for both the observation space and the action space of an env with many agents."""

    def __init__(
        self,
        groups: Mapping[str, Group],
        is_turn_based: bool,
        has_ids: bool = False,
        shared_space: Space | None = None,
        is_pooled: bool = False,
    ) -> None:
        """With `is_pooled`, the critics read `SHARED` with each large group summarised."""
        super().__init__()
        self.groups, self.is_turn_based = dict(groups), is_turn_based
        self.has_ids, self.shared_space, self.is_pooled = has_ids, shared_space, is_pooled
        self.names = [agent for group in groups.values() for agent in group.agents]
        self.places = {  # each group's indices into `names`
            name: np.array([self.names.index(agent) for agent in group.agents])
            for name, group in groups.items()
        }
        self.learning = [name for name, group in groups.items() if group.frozen is None]
        # A side is a group, or one agent if they all are in the same group.
        sides: Any = [self.places[name] for name in self.learning]
        sides = sides if len(groups) > 1 else [[place] for place in range(len(self.names))]
        self.sides = np.array([np.isin(range(len(self.names)), side) for side in sides])

    def __repr__(self) -> str:
        groups = "; ".join(
            f"{name} ({', '.join(x.agents)}): {x.observation_space} to {x.action_space}"
            for name, x in self.groups.items()
        )
        return f"{groups}; acting {'in turn' if self.is_turn_based else 'at once'}"

    def critic_input(self, shared: np.ndarray) -> np.ndarray:
        return _pooled(shared, self.groups.values()) if self.is_pooled else shared

    def input_space(self, name: str) -> Space:
        """What a group's policy reads: its own observation, with any further parts beside it."""
        group, parts = self.groups[name], dict[str, Space]()
        if self.has_ids and len(group.agents) > 1:
            parts[ID_PART] = spaces.Discrete(len(group.agents))
        if self.shared_space is not None:
            example = self.critic_input(np.zeros(self.shared_space.shape or ()))
            parts[SHARED_PART] = spaces.Box(-np.inf, np.inf, example.shape)
        if not parts:
            return group.observation_space
        own = group.observation_space
        members = own.spaces if isinstance(own, spaces.Dict) else {OWN_PART: own}
        if taken := parts.keys() & members.keys():
            raise InputError(f"The observations of {name} already have a part {min(taken)}")
        return spaces.Dict([*members.items(), *parts.items()])


def feature_parts(space: Space) -> list[tuple[Path, Space]]:
    return [(path, x) for path, x in walk(space) if path[:1] not in ((MASK,), (CANDIDATES,))]


def _pooled(shared: np.ndarray, groups: Iterable[Group]) -> np.ndarray:
    """`shared` [..., features] has each agent's features in turn, which are zero if it is absent.

    A large group's become their mean and standard deviation over the agents that are present,
    and the share that are. Every agent's sample has a copy, so the size must not grow with their
    number.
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


def describe_groups(space: Agents) -> str:
    def one(name: str, group: Group) -> str:
        player = "a function" if group.frozen == BY_FUNCTION else group.frozen
        listed = ", ".join(group.agents if len(group.agents) < 5 else [*group.agents[:3], "..."])
        return f"{name} ({listed})" + (f", played by {player}" if player else "")

    return f"Groups: {'; '.join(starmap(one, space.groups.items()))}."


def further_parts(input_space: Space, own_space: Space) -> set[str]:
    """The names of the parts that `input_space` adds to an agent's own observation."""
    keys = [
        set(x.keys()) if isinstance(x, spaces.Dict) else set() for x in (input_space, own_space)
    ]
    return (keys[0] - keys[1]) & {ID_PART, SHARED_PART}


def as_input(own: Arrays, own_space: Space, further: Mapping[str, Any]) -> Arrays:
    """Encoded observations in the form of `input_space`. A further part may be None, to omit it."""
    if further and not isinstance(own_space, spaces.Dict):
        own = {k.replace("observation", f"observation/{OWN_PART}", 1): x for k, x in own.items()}
    return own | {f"observation/{name}": x for name, x in further.items() if x is not None}


def of_group(arrays: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The group's own arrays, by their own keys."""
    prefix = f"{name}/"
    return {key.removeprefix(prefix): x for key, x in arrays.items() if key.startswith(prefix)}


def rotating(seeds: Sequence[int], episodes: Sequence[int], space: Space) -> list[int]:
    """Adjust the seeds so that successive episodes cycle through the sides, if the env has any."""
    count = len(space.sides) if isinstance(space, Agents) else 1
    return [seed - seed % count + x % count for seed, x in zip(seeds, episodes, strict=True)]
