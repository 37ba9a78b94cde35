"""The policies of an env with many agents: one for each group."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import nn

from lit_rl.envs.spaces.agents import ID_PART, OWN_PART, SHARED_PART, Agents, further_parts
from lit_rl.envs.spaces.description import describe_space, rebuild_space, without_bounds
from lit_rl.envs.spaces.observations import MASK
from lit_rl.policy.policy import Policy
from lit_rl.utils.errors import InputError, suggestion
from lit_rl.utils.notices import log

KIND = "groups"  # in a checkpoint's description


def _of_current(name: str) -> Any:
    return property(lambda self: getattr(self.current, name))


class Policies(nn.Module):
    """What `lit_rl.load` returns for a run with many agents. `policies[group]` is a `Policy`.

    Args:
        members: Each group's policy, including frozen groups unless a function plays them.
        ids: Each agent's id, as its policy observes it.
    """

    # These forward to the group being trained, so a loss can treat this as a single policy.
    network = _of_current("network")
    observations = _of_current("observations")
    actions = _of_current("actions")
    normalizers = _of_current("normalizers")
    reward_scale = _of_current("reward_scale")
    value_scale = _of_current("value_scale")
    prepare = _of_current("prepare")

    def __init__(
        self, space: Agents, members: Mapping[str, Policy], ids: Mapping[str, int]
    ) -> None:
        super().__init__()
        self.observation_space = self.action_space = space
        self.groups = {name: list(space.groups[name].agents) for name in members}
        self.members, self._ids = nn.ModuleList(members.values()), dict(ids)
        self._selected = space.learning[0] if len(space.learning) == 1 else None
        for name in members.keys() - space.learning:
            members[name].requires_grad_(False)
        self.reset()

    def __getitem__(self, group: str) -> Policy:
        if group not in self.groups:
            hint = suggestion(str(group), self.groups) or f" It has {', '.join(self.groups)}."
            raise InputError(f"The run has no policy for a group {group}.{hint}")
        return self.members[list(self.groups).index(group)]  # type: ignore[return-value]

    def __iter__(self) -> Iterator[str]:
        return iter(self.groups)

    def act(
        self,
        observations: Mapping[Any, Any],
        action_masks: Mapping[Any, Any] | None = None,
        *,
        greedy: bool = True,
    ) -> dict[Any, Any]:
        """An action for each agent that has an observation here, as `Policy.act` gives it.

        `action_masks` has each agent's mask, or the info that holds it.
        """
        if not isinstance(observations, Mapping):
            raise InputError("act takes a dict of observations by agent: act({agent: observation})")
        actions = {}
        for agent, observation in observations.items():
            group = self._group_of(str(agent))
            own_space, policy = self.observation_space.groups[group].observation_space, self[group]
            if further := further_parts(policy.observation_space, own_space):
                is_dict = isinstance(observation, Mapping)
                observation = dict(observation) if is_dict else {OWN_PART: observation}
                observation |= {ID_PART: self._ids[str(agent)]} if ID_PART in further else {}
            if policy.memory_width:
                if agent not in self._with_own_memory:
                    self._with_own_memory[agent] = copy.copy(policy)
                    self._with_own_memory[agent].reset()
                policy = self._with_own_memory[agent]
            mask = (action_masks or {}).get(agent)
            heads = policy.action_space if isinstance(policy.action_space, spaces.Dict) else {}
            if isinstance(mask, Mapping) and (MASK in mask or not mask.keys() & heads.keys()):
                mask = mask.get(MASK)
            actions[agent] = policy.act(observation, mask, greedy=greedy)
        return actions

    def reset(self, agent: Any = None) -> None:
        """Call this at the start of each episode, and with an agent when that one starts anew."""
        kept = {} if agent is None else self._with_own_memory
        self._with_own_memory: dict[Any, Policy] = {k: x for k, x in kept.items() if k != agent}

    def seat(self, agent: str) -> tuple[Policy, int]:
        """The policy that plays this agent, and the agent's id for that policy."""
        return self[self._group_of(agent)], self._ids[agent]

    def _group_of(self, agent: str) -> str:
        for name, agents in self.groups.items():
            if agent in agents:
                return name
        raise InputError(
            f"The run has no policy for the agent {agent}.{suggestion(agent, self._ids)} "
            "Leave out any agent that a function or random played in training."
        )

    # Training.

    @property
    def learners(self) -> list[Policy]:
        return [self[name] for name in self.observation_space.learning]

    @property
    def current(self) -> Policy:
        """The policy of the group that is learning."""
        if self._selected is None:
            raise InputError(f"Each group has its own: use policy[name], of {', '.join(self)}")
        return self[self._selected]

    @contextmanager
    def selected(self, group: str) -> Iterator[None]:
        before, self._selected = self._selected, group
        try:
            yield
        finally:
            self._selected = before

    def learning(self) -> AbstractContextManager[None]:
        return self.current.learning()

    @property
    def train_mode(self) -> bool:
        return any(policy.train_mode for policy in self.learners)

    @property
    def device(self) -> torch.device:
        return self.learners[0].device

    @property
    def masked(self) -> list[bool]:
        return [self[name].masked for name in self]

    @masked.setter
    def masked(self, flags: list[bool]) -> None:
        for name, flag in zip(self, flags, strict=True):
            self[name].masked = flag

    # Checkpoints.

    @property
    def description(self) -> dict[str, Any]:
        space = describe_space(self.observation_space)
        both = {"observation_space": space, "action_space": space}
        return both | {"kind": KIND, "ids": self._ids, "network": {}}

    def to_checkpoint(self) -> dict[str, Any]:
        members = {name: self[name].to_checkpoint() for name in self}
        weights = {
            f"members.{index}.{key}": item
            for index, saved in enumerate(members.values())
            for key, item in saved["weights"].items()
        }
        shared = {"description": self.description, "weights": weights, "masked": self.masked}
        return shared | {"members": members}

    def load_weights(self, saved: Mapping[str, Any], *, same_spaces: bool) -> None:
        """Load each group's weights by name. A single-agent run's go to every learning group."""
        names = list(self if same_spaces else self.observation_space.learning)
        members = saved.get("members", dict.fromkeys(names, saved))
        if missing := [name for name in names if name not in members]:
            if same_spaces:
                raise InputError(
                    f"The checkpoint has no group {missing[0]}. It has {', '.join(members)}."
                )
            if not any(name in members for name in self.observation_space.groups):
                raise InputError(
                    f"init_from has none of this run's groups. It has {', '.join(members)}."
                )
            log.warning(f"init_from has no policy for {', '.join(missing)}, which starts afresh.")
        for name in members.keys() & names:
            try:
                self[name].load_weights(members[name], same_spaces=same_spaces)
            except InputError as error:
                hint = " The checkpoint must have the same data.agents.ids and critic."
                is_due = ID_PART in str(error) or SHARED_PART in str(error)
                raise InputError(
                    f"Group {name}: {str(error).rstrip('.')}.{hint * is_due}"
                ) from None

    @classmethod
    def from_checkpoint(cls, saved: Mapping[str, Any]) -> "Policies":
        members = {name: Policy.from_checkpoint(x) for name, x in saved["members"].items()}
        space: Any = rebuild_space(saved["description"]["observation_space"])
        return cls(space, members, saved["description"]["ids"]).eval()


AnyPolicy = Policy | Policies


def seat_in(player: AnyPolicy, agent: str, space: Agents) -> tuple[Policy, int]:
    """As `Policies.seat`, for a player from another run, whose spaces must fit this env's."""
    policy, number = player.seat(agent) if isinstance(player, Policies) else (player, 0)
    group = next(x for x in space.groups.values() if agent in x.agents)
    read: Any = policy.observation_space
    if further := further_parts(read, group.observation_space):
        read = spaces.Dict([item for item in read.items() if item[0] not in further])
        read = (
            read if isinstance(group.observation_space, spaces.Dict) else read.get(OWN_PART, read)
        )
    forms: list[Callable[[Space], Any]] = [
        lambda x: without_bounds(describe_space(x), keep_dtype=True),
        describe_space,
    ]
    pairs = (read, group.observation_space), (policy.action_space, group.action_space)
    for form, (theirs, ours) in zip(forms, pairs, strict=True):
        if form(theirs) != form(ours):
            raise InputError(
                f"Its policy for {agent} has the space {theirs}, but the env has {ours}"
            )
    return policy, number
