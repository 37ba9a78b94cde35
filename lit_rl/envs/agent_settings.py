"""The `data.agents` keys, and sorting an env's agents into groups by them."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Literal, get_args

from gymnasium import Space

from lit_rl.envs.spaces.agents import BY_FUNCTION, Group
from lit_rl.envs.spaces.description import describe_space, without_bounds
from lit_rl.utils.errors import InputError, check_choice, suggestion

RANDOM = "random"
CriticInput = Literal["own", "state", "observations"]
Player = str | os.PathLike | Callable[..., Any]  # `RANDOM`, a function or its path, or a run
_RESERVED = ("next", "reward", "done", "terminated", "truncated", "info", "failed")  # batch keys


@dataclass(frozen=True)
class AgentSettings:
    """For an env with many agents.

    Args:
        groups: By the name of a group, the agents that share its policy; `*` matches any text.
            The other agents are grouped by their spaces.
        frozen: By the name of a group that does not learn, what plays it: a run, `random`, or
            `module:function`.
        ids: Tell each agent which of its group it is.
        critic: What a critic reads beside its agent's own observation: nothing, the env's
            `state()`, or the observations of all agents.
        eval_against: In evaluation, the policy takes each side in turn, and this plays the
            others: `random` or `module:function`; null for the policy on all sides.
    """

    groups: dict[str, Any] = field(default_factory=dict)
    frozen: dict[str, Any] = field(default_factory=dict)
    ids: bool = False
    critic: CriticInput = "own"
    eval_against: Any = None

    def __post_init__(self) -> None:
        check_choice("data.agents.critic", self.critic, get_args(CriticInput))
        for key, example in {"groups": "red: [red_*]", "frozen": "red: runs/earlier"}.items():
            if not isinstance(getattr(self, key), Mapping):
                raise InputError(f"data.agents.{key} must be like {{{example}}}")
        for name, player in self.frozen.items():
            check_player(f"data.agents.frozen.{name}", player)
        if self.eval_against is not None:
            check_player("data.agents.eval_against", self.eval_against)
            if is_run(self.eval_against):
                raise InputError(
                    "data.agents.eval_against takes random or module:function. "
                    "To play against a run, use evaluate --against."
                )

    @property
    def functions(self) -> dict[str, Any]:
        """The keys that name a function of the user's."""
        players = {f"frozen.{name}": x for name, x in self.frozen.items()}
        players["eval_against"] = self.eval_against
        return {key: x for key, x in players.items() if x not in (None, RANDOM) and not is_run(x)}


def check_player(where: str, player: Any) -> None:
    if hasattr(player, "act") or not (isinstance(player, str | os.PathLike) or callable(player)):
        raise InputError(f"{where} must be a run's path, random, or a function, not {player!r:.60}")


def is_run(player: Player) -> bool:
    if not isinstance(player, str):
        return isinstance(player, os.PathLike)
    return player != RANDOM and not re.fullmatch(r"[\w.]+:\w+|<.+>", player)


def grouped(spaces: Mapping[str, tuple[Space, Space]], settings: AgentSettings) -> dict[str, Group]:
    """`spaces` has each agent's observation space and action space."""
    members = {str(name): _matching(name, x, list(spaces)) for name, x in settings.groups.items()}
    placed = [agent for agents in members.values() for agent in agents]
    if twice := [agent for agent in spaces if placed.count(agent) > 1]:
        raise InputError(f"data.agents.groups puts {twice[0]} in two groups")
    forms = {agent: _form(*pair) for agent, pair in spaces.items()}
    rest = [agent for agent in spaces if agent not in placed]
    for form in dict.fromkeys(forms[agent] for agent in rest):
        agents = [agent for agent in rest if forms[agent] == form]
        members[_name_for(agents, [*members, *_RESERVED])] = agents
    for name, (first, *others) in members.items():
        if name in _RESERVED or "/" in name:
            raise InputError(f"A group can't be called {name}. Rename it in data.agents.groups.")
        if odd := [agent for agent in others if forms[agent] != forms[first]]:
            raise InputError(
                f"The agents of the group {name} share a policy, but {first} has the spaces "
                f"{spaces[first]} and {odd[0]} has {spaces[odd[0]]}"
            )
    frozen = {str(name): player for name, player in settings.frozen.items()}
    for name in frozen.keys() - members.keys():
        hint = suggestion(name, members) or f" The groups are {', '.join(members)}."
        raise InputError(f"data.agents.frozen: there is no group {name}.{hint}")
    if len(frozen) == len(members):
        raise InputError("data.agents.frozen leaves no group to learn. See data.agents.groups.")
    sources = {name: os.fspath(x) if is_run(x) else BY_FUNCTION for name, x in frozen.items()}
    return {name: Group(x, *spaces[x[0]], sources.get(name)) for name, x in members.items()}


def _matching(name: str, patterns: Any, agents: Sequence[str]) -> list[str]:
    patterns = list(map(str, patterns if isinstance(patterns, list | tuple) else [patterns]))
    found = set[str]()
    if not patterns:
        raise InputError(f"data.agents.groups.{name} lists no agent")
    for pattern in patterns:
        if not (matches := [x for x in agents if x == pattern or fnmatchcase(x, pattern)]):
            hint = suggestion(pattern, agents) or f" The env has {', '.join(agents):.200}."
            raise InputError(f"data.agents.groups.{name}: there is no agent {pattern}.{hint}")
        found.update(matches)
    return [agent for agent in agents if agent in found]


def _form(observation_space: Space, action_space: Space) -> str:
    """A key that is equal for agents that can share a policy. Observation bounds may differ."""
    observed = without_bounds(describe_space(observation_space), keep_dtype=True)
    return repr((observed, describe_space(action_space)))


def _name_for(agents: Sequence[str], taken: Sequence[str]) -> str:
    """Name a group as TorchRL does: `red` for `red_0` and `red_1`."""
    stems = dict.fromkeys(re.sub(r"[_-]?\d+$", "", agent) for agent in agents)
    choices = [*stems] if len(stems) == 1 else []
    choices += ["agents"] if len(agents) > 1 else []
    choices += [agents[0], f"group_{len(taken) - len(_RESERVED)}"]
    return next(name for name in choices if name and name not in taken and "/" not in name)
