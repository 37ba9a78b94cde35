"""Helpers with which an on-policy algorithm trains one policy for each group of agents."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from gymnasium import Space
from tensordict import TensorDict, TensorDictBase

from lit_rl.envs.spaces.agents import BY_FUNCTION, SHARED_PART, Agents
from lit_rl.envs.spaces.batches import IS_REAL
from lit_rl.envs.spaces.nesting import part_names
from lit_rl.envs.spaces.observations import MASK
from lit_rl.networks.settings import NetworkSettings
from lit_rl.policy.loading import load
from lit_rl.policy.policies import Policies, seat_in
from lit_rl.policy.policy import Policy
from lit_rl.utils.errors import InputError
from lit_rl.utils.notices import log
from lit_rl.utils.processes import ranks


def build_policies(
    space: Agents, network: NetworkSettings, build: Callable[[Space, Space, Any], Policy]
) -> Policies:
    if space.shared_space is not None and getattr(network, "shared", False):
        raise InputError("data.agents.critic needs a separate critic: model.network.shared false")
    members, ids = dict[str, Policy](), dict[str, int]()
    for name, group in space.groups.items():
        if group.frozen is None:
            settings = _settings_for(name, space, network)
            members[name] = build(space.input_space(name), group.action_space, settings)
            ids |= {agent: number for number, agent in enumerate(group.agents)}
        elif group.frozen != BY_FUNCTION:
            try:
                earlier = load(group.frozen)
                seats = {agent: seat_in(earlier, agent, space) for agent in group.agents}
            except InputError as error:
                raise InputError(f"data.agents.frozen.{name}: {error}") from None
            members[name], *others = dict.fromkeys(policy for policy, _ in seats.values())
            if others:
                raise InputError(
                    f"data.agents.frozen.{name}: that run has several policies for these agents. "
                    "Give data.agents.groups as it had them."
                )
            ids |= {agent: number for agent, (_, number) in seats.items()}
    return Policies(space, members, ids)


def _settings_for(name: str, space: Agents, network: NetworkSettings) -> NetworkSettings:
    """One group's network settings, without keys for observation parts that only others have."""
    parts = {x: part_names(space.input_space(x)) or {"observation"} for x in space.learning}
    foreign = set().union(*parts.values()) - parts[name]
    critic_only = [x for x in network.critic_only if str(x) not in foreign]
    return replace(
        network,
        encoders={key: x for key, x in network.encoders.items() if str(key) not in foreign},
        layouts={key: x for key, x in network.layouts.items() if str(key) not in foreign},
        critic_only=critic_only + [SHARED_PART] * (space.shared_space is not None),
    )


def most_samples(space: Agents, name: str, env_steps: int) -> int:
    """The most actions that a group takes in this many env steps."""
    return env_steps * (1 if space.is_turn_based else len(space.groups[name].agents))


def as_one_agent(batch: TensorDictBase, policies: Policies, name: str, span: int) -> Any:
    """A group's transitions as one batch [1, samples], with each agent's steps consecutive.

    Repeated samples complete the last sequence of length `span`. Padding then brings the batch to
    a fixed length, so that the update compiles only once. Returns None if any rank has no
    transition. All ranks must call this together.
    """
    mask = batch[name, "mask"]
    (num_envs, length, count), space = mask.shape, policies.observation_space
    envs, agents, steps = mask.transpose(1, 2).nonzero(as_tuple=True)
    forbids = MASK in batch[name] and not batch[name, MASK][mask].all()
    sizes, masked = ranks.gather_numbers(len(envs), forbids)
    policies[name].masked |= any(masked)
    if min(sizes) == 0:
        if max(sizes) > 0:
            log.warning(f"A rank had no step of {name}, so all skip it. Raise model.rollout_steps.")
        return None
    # In a turn-based env, a batch may also complete one earlier transition for each agent.
    room = most_samples(space, name, num_envs * length) + num_envs * count * space.is_turn_based
    room, real = (math.ceil(x / span) * span for x in (room, len(envs)))
    positions = torch.arange(room)
    rows = ((envs * length + steps) * count + agents)[positions % len(envs)]
    now, following = (
        {key: x.flatten(0, 2)[rows][None] for key, x in side.items() if key != "mask"}
        for side in (batch[name], batch["next", name])
    )
    # An agent's last transition here bootstraps, as at the end of any batch.
    is_last = (envs * count + agents).diff(append=torch.tensor([-1])) != 0
    is_last = (is_last[positions % len(envs)] | (positions == real - 1))[None, :, None]
    is_real = (positions < real)[None, :, None]
    following["done"] = (following["done"] | is_last) & is_real
    following["truncated"] = following["done"] & ~following["terminated"]
    return TensorDict(now | {IS_REAL: is_real, "next": following}, [1, room])


def merged_metrics(by_group: Mapping[str, dict[str, float]], space: Agents) -> dict[str, float]:
    """Each metric's mean over the groups and, if several learn, each group's as `COLUMN/GROUP`."""
    columns, own = defaultdict(list), {}
    for name, metrics in by_group.items():
        for key, value in metrics.items():
            columns[key].append(value)
            own[f"{key}/{name}"] = value
    means = {key: fmean(values) for key, values in columns.items()}
    return means | own if len(space.learning) > 1 else means
