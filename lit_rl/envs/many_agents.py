"""A PettingZoo env as one Gymnasium env, with the arrays that `envs/spaces/agents.py` describes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from lit_rl.envs.agent_settings import AgentSettings, grouped, is_run
from lit_rl.envs.info import numbers_in
from lit_rl.envs.players import Script, script_for
from lit_rl.envs.spaces.actions import ActionCodec
from lit_rl.envs.spaces.agent_codec import AgentCodec
from lit_rl.envs.spaces.agents import (
    BY_FUNCTION,
    LARGEST_UNPOOLED_GROUP,
    RESULT,
    SHARED,
    SIDE,
    STATUS,
    Agents,
    Settled,
    Status,
    feature_parts,
)
from lit_rl.envs.spaces.nesting import part_names, pick, without
from lit_rl.envs.spaces.observations import MASK
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.envs.turns import Turn, as_reward, turns_of
from lit_rl.utils.errors import InputError
from lit_rl.utils.notices import warn_once

_MOST_EMPTY_EPISODES = 1000  # consecutive episodes in which only scripted agents acted

_NO_FINAL_OBSERVATION = (
    "The env truncates an agent without a final observation, so its value is bootstrapped from "
    "the one before. Return an observation for each truncated agent."
)


class _End(NamedTuple):
    kind: Status
    reward: float  # of the agent's last action, until its end
    observation: Arrays | None


class ManyAgents(gym.Env):
    """The reward is the change in the mean return of the scored agents.

    The learning agents are scored or, when playing `against` another player, the agents of the
    episode's side. Scripted agents take their turns inside `step`.
    """

    observation_space: Agents
    _acting: list[int]  # the indices of the agents that need an action from a policy
    _scripted: dict[Any, Any]  # the scripted agents' actions for the same turn
    holds_agents = True  # so that a command reaches the env inside

    def __init__(
        self, env: Any, settings: AgentSettings, ignore_keys: Sequence[str], against: Any = None
    ) -> None:
        self.env, self._turns, self._critic = env, turns_of(env), settings.critic
        self.metadata = {**getattr(env, "metadata", {}), "sums_info": False}
        if not getattr(env, "possible_agents", None):
            raise InputError("The env must list every agent that it may have in possible_agents")
        by_name = {str(agent): agent for agent in env.possible_agents}
        groups = grouped(_spaces_of(env, by_name, ignore_keys), settings)
        space = Agents(groups, self._turns.is_turn_based, settings.ids)
        self._codec = codec = AgentCodec(space)
        self._agents = [by_name[name] for name in space.names]
        self._places = {agent: place for place, agent in enumerate(self._agents)}
        self.observation_space = self.action_space = space
        if self._critic != "own":
            self._turns.reset(0)
            self._shared = np.zeros(0, np.float32)
            space.shared_space = spaces.Box(-np.inf, np.inf, self._shared_input().shape)
            largest = max(len(group.agents) for group in groups.values())
            space.is_pooled = self._critic == "observations" and largest > LARGEST_UNPOOLED_GROUP
        self._frozen = {
            place: script_for(settings.frozen[name], codec.of_place[place])
            for place, name in enumerate(codec.group_names)
            if groups[name].frozen == BY_FUNCTION
        }
        self._is_match, self._rivals = against is not None, list[Script]()
        if self._is_match and space.sides.all():
            raise InputError("The env has only one agent, so nothing can play against it")
        if self._is_match and not is_run(against):
            self._rivals = [script_for(against, each) for each in codec.of_place]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Arrays, dict]:
        super().reset(seed=seed)
        sides, count = self.observation_space.sides, len(self._agents)
        if len(self.env.possible_agents) < count:
            raise InputError(
                "The env has removed agents from possible_agents. "
                "In reset, copy it: self.agents = list(self.possible_agents)"
            )
        self._side = int(self.np_random.integers(len(sides)) if seed is None else seed % len(sides))
        is_scored = sides[self._side] if self._is_match else sides.any(0)
        self._scored = set(np.flatnonzero(is_scored).tolist())
        rivals = {place: x for place, x in enumerate(self._rivals) if place not in self._scored}
        self._scripts = rivals if self._is_match else self._frozen
        for _ in range(_MOST_EMPTY_EPISODES):
            self._returns: dict[int, float] = {}  # of the agents that have taken part
            self._unsettled: dict[int, float] = {}  # each agent's reward since its last action
            self._ended: dict[int, _End] = {}
            self._reported, self._infos = 0.0, dict[Any, Any]()
            self._status = np.zeros((count, len(Status)))
            observation = self._until_our_turn(self._turns.reset(self._draw_seed()))
            if self._acting or self._is_match:  # a match counts even if we never had a turn
                return observation, {}
        raise InputError(f"No agent that learns had a turn in {_MOST_EMPTY_EPISODES} episodes")

    def step(self, action: np.ndarray) -> tuple[Arrays, float, bool, bool, dict]:
        samples, actions = action.reshape(len(self._agents), -1), self._scripted
        for place in self._acting:
            codec: ActionCodec = self._codec.of_place[place].actions
            (action,) = codec.decode(samples[place : place + 1, : codec.width])
            actions[self._agents[place]] = action
            self._unsettled[place] = 0.0
        self._status = np.zeros(self._status.shape)
        turn = self._turns.step(actions) if self._acting else Turn({}, [], {}, {})
        observation = self._until_our_turn(turn)
        before, self._reported = self._reported, self._mean_return(self._scored)
        if self._acting:
            return observation, self._reported - before, False, False, {}
        ends = not self._is_cut_short, self._is_cut_short
        return observation, self._reported - before, *ends, self._final_info()

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _draw_seed(self) -> int:
        """Each episode gets its own seed, so that a resume can replay it."""
        return int(self.np_random.integers(2**31))

    def _until_our_turn(self, turn: Turn) -> Arrays:
        """Step the env while only scripted agents act, and return the resulting arrays."""
        shown: list[tuple[int, Arrays]] = []
        while True:
            self._record_turn(turn, shown)
            self._acting, self._scripted = [], {}
            for agent, observation in turn.acting.items():
                self._offer_turn(agent, observation, turn.infos.get(agent), shown)
            if self._acting or not self._scripted:
                break
            turn = self._turns.step(self._scripted)
        if not self._acting:  # an agent that was waiting ends as the episode does
            self._is_cut_short = is_cut_short = any(not x.terminated for x in turn.ended)
            for place in list(self._ended):
                self._settle_again(place, shown)
            for place in list(self._unsettled):
                self._settle(place, Status.TRUNCATED if is_cut_short else Status.TERMINATED)
        arrays = self._codec.rows(shown) | {STATUS: self._status, SIDE: np.array(self._side)}
        arrays[RESULT] = np.array(0.0 if self._acting else self._result())
        return arrays if self._critic == "own" else arrays | {SHARED: self._shared_input()}

    def _record_turn(self, turn: Turn, shown: list[tuple[int, Arrays]]) -> None:
        self._infos.update(turn.infos)
        for agent, reward in turn.rewards.items():
            if reward := reward if type(reward) is float else as_reward(agent, reward):
                place = self._place_of(agent)
                self._returns[place] = self._returns.get(place, 0.0) + reward
                if place in self._unsettled and not (place in self._ended and agent in turn.acting):
                    self._unsettled[place] += reward
        for agent, terminated, observation in turn.ended:
            if (place := self._place_of(agent)) in self._unsettled and place not in self._ended:
                if observation is not None:
                    observation = self._codec.encode_one(place, observation, None, must_act=False)
                elif not terminated:
                    warn_once(_NO_FINAL_OBSERVATION)
                kind = Status.TERMINATED if terminated else Status.TRUNCATED
                self._ended[place] = end = _End(kind, self._unsettled[place], observation)
                self._report_end(place, end, Settled.FOR_NOW, shown)

    def _offer_turn(
        self, agent: Any, observation: Any, info: Any, shown: list[tuple[int, Arrays]]
    ) -> None:
        place = self._place_of(agent)
        if observation is None:
            raise InputError(f"The env gave no observation for {agent}, which has to act")
        self._returns.setdefault(place, 0.0)
        if place in self._ended:
            self._settle_again(place, shown)
        mask = info.get(MASK) if isinstance(info, Mapping) else None
        if script := self._scripts.get(place):
            self._scripted[agent] = script(agent, observation, mask, self.np_random)
            return
        arrays, status = self._codec.encode_one(place, observation, mask), self._status[place]
        status[Status.ACTING_ROW] = row = self._codec.add(shown, place, arrays)
        self._acting.append(place)
        if place in self._unsettled:
            self._settle(place)
            status[Status.REACHED_ROW] = row
        else:
            status[Status.IS_FIRST] = 1

    def _settle(self, place: int, ending: Status | None = None) -> None:
        status = self._status[place]
        status[Status.SETTLED], status[Status.REWARD] = Settled.YES, self._unsettled.pop(place)
        if ending is not None:
            status[ending] = 1

    def _settle_again(self, place: int, shown: list[tuple[int, Arrays]]) -> None:
        end, reward = self._ended.pop(place), self._unsettled.pop(place)
        settled = Settled.YES if reward == end.reward else Settled.PAID_LATE
        self._report_end(place, end._replace(reward=reward), settled, shown)

    def _report_end(
        self, place: int, end: _End, settled: Settled, shown: list[tuple[int, Arrays]]
    ) -> None:
        status = self._status[place]
        status[[Status.SETTLED, Status.REWARD, end.kind]] = settled, end.reward, 1
        if end.observation is not None and not status[Status.REACHED_ROW]:
            status[Status.REACHED_ROW] = self._codec.add(shown, place, end.observation)

    def _place_of(self, agent: Any) -> int:
        if agent not in self._places:
            raise InputError(f"The agent {agent} is not among the env's possible_agents")
        return self._places[agent]

    def _mean_return(self, places: Any) -> float:
        returns = [x for place, x in self._returns.items() if place in places]
        return sum(returns) / max(1, len(returns))

    def _result(self) -> float:
        """1 if the episode's side has a higher mean return than the others, -1 if lower, or 0."""
        side = set(np.flatnonzero(self.observation_space.sides[self._side]))
        lead = self._mean_return(side) - self._mean_return(self._returns.keys() - side)
        return float(np.sign(round(lead, 9)))

    def _final_info(self) -> dict[str, float]:
        """The mean of the scored agents' own numbers, each group's return, and who has won."""
        numbers, space = defaultdict(list), self.observation_space
        for agent, info in self._infos.items():
            if self._places.get(agent) in self._scored and isinstance(info, Mapping):
                for key, number in numbers_in(info).items():
                    numbers[key].append(number)
        final = {key: fmean(values) for key, values in numbers.items()}
        for name, members in space.places.items():
            places = self._scored & set(members) if self._is_match else set(members)
            if not self._returns.keys().isdisjoint(places):
                final[f"return/{name}"] = self._mean_return(places)
        if self._is_match:
            final |= {"win": self._result() > 0, "draw": self._result() == 0}
        return final

    def _shared_input(self) -> np.ndarray:
        if self._critic == "observations":
            seen = map(self._turns.observe, self._agents)
            return np.concatenate(list(map(_flat, self._codec.of_place, self._agents, seen)))
        if self.env.agents or not self._shared.size:
            before, self._shared = self._shared, _state_of(self.env)
            if before.size and before.shape != self._shared.shape:
                raise InputError(
                    f"The shape of the env's state() changed from {before.shape} to "
                    f"{self._shared.shape}. Give zeros for agents that are absent."
                )
        elif self._status[:, Status.TRUNCATED].any():
            with suppress(InputError, LookupError, ValueError):  # not every env has a final state
                state = _state_of(self.env)
                self._shared = state if state.shape == self._shared.shape else self._shared
        return self._shared


def _spaces_of(env: Any, by_name: Mapping[str, Any], ignore_keys: Sequence[str]) -> dict[str, Any]:
    """Each agent's observation and action spaces. An ignored key may be missing from some."""
    whole = {name: env.observation_space(agent) for name, agent in by_name.items()}
    parts = {name: part_names(space) for name, space in whole.items()}
    unknown = [key for key in ignore_keys if all(key not in known for known in parts.values())]
    return {
        name: (
            without(whole[name], [x for x in ignore_keys if x in parts[name] or x in unknown]),
            env.action_space(agent),
        )
        for name, agent in by_name.items()
    }


def _state_of(env: Any) -> np.ndarray:
    try:
        return np.array(env.state(), np.float32)
    except (NotImplementedError, TypeError):
        raise InputError(
            "data.agents.critic state needs the env's state() to give an array. Try observations."
        ) from None


def _flat(codec: Any, agent: Any, observation: Any) -> np.ndarray:
    """An agent's features as one vector, which is zero if it has no observation."""
    vectors: list[Any] = []
    observation, _ = codec.without_undeclared_mask(observation)
    for path, space in feature_parts(codec.space):
        if not space.is_np_flattenable:
            raise InputError(
                f"data.agents.critic observations takes no sets or graphs, as {agent} has. "
                "Try state."
            )
        is_absent = observation is None
        vectors.append(
            np.zeros(spaces.flatdim(space))
            if is_absent
            else spaces.flatten(space, pick(observation, path))
        )
    return np.concatenate(vectors, dtype=np.float32)
