"""One interface to PettingZoo's AEC and parallel APIs: rewards, ended agents and acting agents."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from lit_rl.utils.errors import InputError

_ALL = "__all__"  # RLlib's key for ending every agent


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
    # TorchRL has a ParallelEnv too, which is a batch of envs.
    kinds = {x.__name__ for x in type(env).__mro__ if not x.__module__.startswith("torchrl.")}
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
        flags = _end_flags(terminations, truncations, [*actions, *self.env.agents])
        ended = [
            Ending(x, flag, None if flag else observations.get(x)) for x, flag in flags.items()
        ]
        return Turn(rewards, ended, self._acting(set(flags)), infos)

    def observe(self, agent: Any) -> Any:
        return self._observations.get(agent)

    def _acting(self, ended: set[Any]) -> dict[Any, Any]:
        return {agent: self.observe(agent) for agent in self.env.agents if agent not in ended}


class SequentialTurns:
    """For an `AECEnv`. It calls `step(None)` for each ended agent, as PettingZoo requires."""

    is_turn_based = True

    def __init__(self, env: Any) -> None:
        self.env, self._audit = env, _RewardAudit(env)

    def reset(self, seed: int) -> Turn:
        self.env.reset(seed=seed)
        self._audit.start()
        return self._next_turn({})

    def step(self, actions: dict[Any, Any]) -> Turn:
        self.env.step(*actions.values())
        self._audit.add(rewards := dict(self.env.rewards))
        return self._next_turn(rewards)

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
            agent, terminations, truncations = (
                env.agent_selection,
                env.terminations,
                env.truncations,
            )
            self._audit.compare(agent)
            if terminations.get(_ALL) or truncations.get(_ALL):
                for each, flag in _end_flags(terminations, truncations, env.agents).items():
                    ended.append(Ending(each, flag, None if flag else self.observe(each)))
                break
            if not ((terminated := terminations[agent]) or truncations[agent]):
                return Turn(rewards, ended, {agent: env.observe(agent)}, infos)
            if agent in self._final_observations:
                raise InputError(f"{agent} has ended, but step(None) does not remove it")
            final = self._final_observations[agent] = None if terminated else env.observe(agent)
            ended.append(Ending(agent, bool(terminated), final))
            env.step(None)
            self._audit.forget(agent)
        return Turn(rewards, ended, {}, infos)


class _RewardAudit:
    """Refuses an `AECEnv` whose `last()` and `rewards` disagree, since either could be meant.

    `last()` should give the sum of an agent's `rewards` since its last turn. Two slips leave no
    doubt that `rewards` is right: it always gives 0, or always the sum over the whole episode.
    """

    def __init__(self, env: Any) -> None:
        self._env, self._readings = env, {"since its turn", "zero", "whole episode"}
        self._largest = 0.0

    def start(self) -> None:
        paid = getattr(self._env, "_cumulative_rewards", {})
        self._since_turn = {agent: as_reward(agent, x) for agent, x in paid.items()}
        self._total = dict(self._since_turn)

    def add(self, rewards: Mapping[Any, Any]) -> None:
        for agent, reward in rewards.items():
            if (reward := as_reward(agent, reward)) and agent in self._env.agents:
                self._largest = max(self._largest, abs(reward))
                self._since_turn[agent] = self._since_turn.get(agent, 0.0) + reward
                self._total[agent] = self._total.get(agent, 0.0) + reward

    def forget(self, agent: Any) -> None:
        self._total.pop(agent, None)

    def compare(self, agent: Any) -> None:
        due, given = self._since_turn.pop(agent, 0.0), 0.0
        with suppress(AttributeError, LookupError, TypeError):  # it may not keep the sums at all
            given = as_reward(agent, self._env.last(False)[1])
        total = self._total.get(agent, 0.0)
        if given == due == total == 0 or not math.isfinite(due):
            return
        readings = {"since its turn": due, "zero": 0.0, "whole episode": total}
        slack = 1e-5 * max(abs(due), abs(total), self._largest)  # for sums in float32
        self._readings = {x for x in self._readings if abs(given - readings[x]) <= slack}
        if not self._readings:
            raise InputError(
                f"last() gives {agent} a reward of {given:.4g}, but its entries in `rewards` since "
                f"its last turn sum to {due:.4g}. In each step, zero the mover's entry in "
                "_cumulative_rewards, set `rewards` for all agents, and call _accumulate_rewards()."
            )


def as_reward(agent: Any, reward: Any) -> float:
    try:
        return float(reward if isinstance(reward, int | float) else np.asarray(reward).item())
    except (TypeError, ValueError):
        raise InputError(f"The reward of {agent} must be one number, not {reward!r:.60}") from None


def _end_flags(
    terminations: Mapping[Any, Any], truncations: Mapping[Any, Any], playing: list[Any]
) -> dict[Any, bool]:
    """For each agent that has ended, whether it is terminated. Its own flags come first."""
    flags = {agent: True for agent, flag in terminations.items() if flag}
    flags |= {agent: False for agent, flag in truncations.items() if flag and agent not in flags}
    if (for_all := flags.pop(_ALL, None)) is not None:
        flags |= {agent: for_all for agent in playing if agent not in flags}
    return flags


def turns_of(env: Any) -> ParallelTurns | SequentialTurns:
    return SequentialTurns(env) if hasattr(type(env), "agent_iter") else ParallelTurns(env)


def _dicts(result: Any, method: str, names: str) -> tuple[Any, ...]:
    is_whole = isinstance(result, tuple) and len(result) == names.count(",") + 1
    if not (is_whole and all(isinstance(item, Mapping) for item in result)):
        raise InputError(f"{method} must return the tuple ({names}), each a dict by agent")
    return result
