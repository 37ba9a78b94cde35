"""Acting for all the agents of a batch of envs, with one forward pass for each policy in play."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from lit_rl.envs.spaces.agent_codec import AgentCodec
from lit_rl.envs.spaces.agents import (
    ID_PART,
    SHARED,
    SHARED_PART,
    SIDE,
    STATUS,
    Agents,
    Status,
    as_input,
    further_parts,
    of_group,
)
from lit_rl.envs.spaces.observations import MEMORY, stack
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.policy.policies import AnyPolicy, Policies, seat_in
from lit_rl.policy.policy import Policy


class Role(NamedTuple):
    """Some agents of one group, as one player plays them."""

    player: int  # 0 for our own policies, and then the opponents
    group: str
    policy: Policy
    ids: np.ndarray  # each agent's id for this policy; -1 if it is not played
    further: set[str]  # the parts that it reads beside an agent's own observation


class MultiAgentActor:
    """Acts as a `Policy` with a state does, so rollouts, evaluation and resuming can use it.

    An env's state holds the episode's opponent, counted from 1, and then each agent's recurrent
    state. The opponent plays every agent outside the episode's side. Opponent 1 is our own policies
    (self-play).
    """

    def __init__(
        self, own: Policies, opponents: Sequence[AnyPolicy] = (), replaces_functions: bool = False
    ) -> None:
        """With `replaces_functions`, opponents also play the groups that our run scripts."""
        self.own, self.space = own, own.observation_space
        self.actions = AgentCodec(self.space)
        self._opposed = list(self.space.groups if replaces_functions else own.groups)
        self.set_opponents(opponents)
        self._widest_memory = max(role.policy.memory_width for role in self.roles)
        self.memory_width = 1 + len(self.space.names) * self._widest_memory
        self.reset()

    def set_opponents(self, opponents: Sequence[AnyPolicy]) -> None:
        """Each episode draws its opponent by `odds`: at first uniform, excluding self-play."""
        self.odds = torch.tensor([float(not opponents), *[1.0] * len(opponents)])
        self.roles = [x for name in self.own for x in _roles(0, self.own, name, self.space)]
        is_ever_opposed = np.asarray(~self.space.sides.all(0))
        for number, player in enumerate(opponents, 1):
            for name in self._opposed:
                if is_ever_opposed[self.space.places[name]].any():
                    self.roles += _roles(number, player, name, self.space)

    def choose(
        self, observations: Arrays, state: Any = None, is_first: Any = None, *, greedy: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `Policy.choose`. An env's action vector has a part for each agent."""
        memory = np.zeros((len(observations[SIDE]), self.memory_width), np.float32)
        if state is not None:
            np.copyto(memory, state, where=True if is_first is None else ~is_first[:, None])
        observations = observations | {MEMORY: memory}
        if len(new := np.flatnonzero(memory[:, 0] == 0)):
            is_alone = len(self.odds) == 1
            drawn = 0 if is_alone else torch.multinomial(self.odds, len(new), True).numpy()
            memory[new, 0] = 1 + drawn
        # A resume may have dropped the opponent pool, so fall back to self-play.
        memory[memory[:, 0] > len(self.odds), 0] = 1
        players = self.players(observations[SIDE], memory)
        acts = observations[STATUS][..., Status.ACTING_ROW] > 0
        actions = np.zeros((*acts.shape, self.actions.widest_action), np.float32)
        for role in self.roles:
            envs, agents = np.nonzero(acts & (players == role.player) & (role.ids >= 0))
            if len(envs):
                inputs = self.inputs(role, observations, (envs,), agents, Status.ACTING_ROW)
                # A frozen group is part of the task, which must be the same in evaluation.
                is_greedy = greedy and role.group in self.space.learning
                own = inputs.pop(MEMORY, None)
                chosen, own = role.policy.choose(inputs, own, greedy=is_greedy)
                actions[envs, agents, : role.policy.actions.width] = chosen
                if own is not None:
                    memory[envs[:, None], self._memory_columns(role, agents)] = own
        return actions.reshape(len(actions), -1), memory

    def players(self, side: np.ndarray, memory: np.ndarray) -> np.ndarray:
        """Who plays each agent [..., agents], as `Role.player` counts them."""
        return np.where(self.space.sides[side], 0, memory[..., :1].astype(int) - 1)

    def inputs(
        self, role: Role, arrays: Arrays, envs: tuple[Any, ...], agents: np.ndarray, row: Status
    ) -> Arrays:
        """What a policy reads for these agents. `envs` indexes the leading axes of the arrays."""
        status = arrays[STATUS][*envs, agents]
        rows = np.maximum(status[:, row].astype(int) - 1, 0)
        own = {key: x[*envs, rows] for key, x in of_group(arrays, role.group).items()}
        further: dict[str, Any] = dict.fromkeys(role.further)
        if ID_PART in further:
            further[ID_PART] = role.ids[agents]
        if SHARED_PART in further and role.player == 0 and role.group in self.space.learning:
            further[SHARED_PART] = self.space.critic_input(arrays[SHARED])[envs]
        inputs = as_input(own, self.space.groups[role.group].observation_space, further)
        if role.policy.memory_width:
            memory = arrays[MEMORY][*(x[:, None] for x in envs), self._memory_columns(role, agents)]
            if row == Status.ACTING_ROW:
                memory[status[:, Status.IS_FIRST] > 0] = 0
            inputs[MEMORY] = memory
        return inputs

    def reset(self) -> None:
        self._state: np.ndarray | None = None

    def choose_one(self, arrays: Arrays, greedy: bool) -> np.ndarray:
        action, self._state = self.choose(stack([arrays]), self._state, greedy=greedy)
        return action[0]

    def _memory_columns(self, role: Role, agents: np.ndarray) -> np.ndarray:
        return 1 + agents[:, None] * self._widest_memory + np.arange(role.policy.memory_width)


Player = Policy | MultiAgentActor


def as_player(policy: AnyPolicy | MultiAgentActor) -> Player:
    return MultiAgentActor(policy) if isinstance(policy, Policies) else policy


def _roles(number: int, player: AnyPolicy, name: str, space: Agents) -> list[Role]:
    ids: dict[Policy, np.ndarray] = {}
    for agent, place in zip(space.groups[name].agents, space.places[name], strict=True):
        policy, known_as = seat_in(player, agent, space)
        ids.setdefault(policy, np.full(len(space.names), -1))[place] = known_as
    own_space = space.groups[name].observation_space
    return [
        Role(number, name, policy, x, further_parts(policy.observation_space, own_space))
        for policy, x in ids.items()
    ]
