"""One interface to PettingZoo's AEC and parallel APIs: rewards, ended agents and acting agents."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lit_rl.errors import InputError


class Ending(NamedTuple):
    agent: Any
    terminated: bool  # or else it was truncated
    observation: Any  # the final one of a truncated agent; None if there is none


class Turn(NamedTuple):
    """An agent that is neither acting nor ended waits. If none acts, the episode is over."""

    rewards: Mapping[Any, Any]
    ended: list[Ending]
    acting: dict[Any, Any]  # each agent's observation
    infos: Mapping[Any, Any]


def has_agents(env: Any) -> bool:
    kinds = {base.__name__ for base in type(env).__mro__}
    return not kinds.isdisjoint({"AECEnv", "ParallelEnv"})


class ParallelTurns:
    is_turn_based = False

    def __init__(self, env: Any) -> None:
        self.env = env

    def reset(self, seed: int) -> Turn:
        observations, infos = _dicts(self.env.reset(seed=seed), "reset", "observations, infos")
        self._observations = observations
        return Turn({}, [], self._acting(set()), infos)

    def step(self, actions: dict[Any, Any]) -> Turn:
        names = "observations, rewards, terminations, truncations, infos"
        observations, rewards, terminations, truncations, infos = _dicts(
            self.env.step(actions), "step", names
        )
        self._observations = observations
        ended = [Ending(agent, True, None) for agent, flag in terminations.items() if flag]
        ended += [
            Ending(agent, False, observations.get(agent))
            for agent, flag in truncations.items()
            if flag and not terminations.get(agent)
        ]
        return Turn(rewards, ended, self._acting({x.agent for x in ended}), infos)

    def observe(self, agent: Any) -> Any:
        return self._observations.get(agent)

    def _acting(self, ended: set[Any]) -> dict[Any, Any]:
        return {agent: self.observe(agent) for agent in self.env.agents if agent not in ended}


class SequentialTurns:
    """For an `AECEnv`. It calls `step(None)` for each ended agent, as PettingZoo requires."""

    is_turn_based = True

    def __init__(self, env: Any) -> None:
        self.env = env

    def reset(self, seed: int) -> Turn:
        self.env.reset(seed=seed)
        return self._next_turn({})

    def step(self, actions: dict[Any, Any]) -> Turn:
        self.env.step(*actions.values())
        return self._next_turn(dict(self.env.rewards))

    def observe(self, agent: Any) -> Any:
        """Some envs can't observe an agent that has left."""
        if agent in self._final_observations:
            return self._final_observations[agent]
        return self.env.observe(agent) if agent in self.env.agents else None

    def _next_turn(self, rewards: dict[Any, Any]) -> Turn:
        env, infos = self.env, dict(self.env.infos)
        ended: list[Ending] = []
        self._final_observations: dict[Any, Any] = {}
        while env.agents:
            agent = env.agent_selection
            if not ((terminated := env.terminations[agent]) or env.truncations[agent]):
                return Turn(rewards, ended, {agent: env.observe(agent)}, infos)
            if agent in self._final_observations:
                raise InputError(f"{agent} has ended, but step(None) does not remove it")
            final = self._final_observations[agent] = None if terminated else env.observe(agent)
            ended.append(Ending(agent, bool(terminated), final))
            env.step(None)
        return Turn(rewards, ended, {}, infos)


def turns_of(env: Any) -> ParallelTurns | SequentialTurns:
    return SequentialTurns(env) if hasattr(type(env), "agent_iter") else ParallelTurns(env)


def _dicts(result: Any, method: str, names: str) -> tuple[Any, ...]:
    is_whole = isinstance(result, tuple) and len(result) == names.count(",") + 1
    if not (is_whole and all(isinstance(item, Mapping) for item in result)):
        raise InputError(f"{method} must return the tuple ({names}), each a dict by agent")
    return result
