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

from lit_rl.algorithms.rewards import REWARD_SUMS
from lit_rl.envs.spaces.agents import BY_FUNCTION, SHARED_PART, Agents
from lit_rl.envs.spaces.batches import IS_REAL
from lit_rl.envs.spaces.nesting import part_names
from lit_rl.envs.spaces.observations import MASK
from lit_rl.networks.settings import NetworkSettings
from lit_rl.policy.loading import load
from lit_rl.policy.policies import Policies, seat_in
from lit_rl.policy.policy import Policy
from lit_rl.utils.errors import InputError, blamed_on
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
            with blamed_on(f"data.agents.frozen.{name}"):
                earlier = load(group.frozen)
                seats = {agent: seat_in(earlier, agent, space) for agent in group.agents}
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


def learn_by_group(
    model: Any, batch: TensorDictBase, learn: Callable[[TensorDictBase], dict[str, float]]
) -> dict[str, float]:
    """Call `learn` on each group's steps as if they were one agent's, and merge the metrics."""
    policies = model.policy
    if not isinstance(policies, Policies):
        return learn(batch)
    by_group = {}
    for name in policies.observation_space.learning:
        if (steps := _as_one_agent(batch, policies, name)) is None:
            continue
        # Each group has statistics of its own, and its agents change places between batches.
        model.normalized_at = -1
        for key in [key for key in model.episode_state if key.endswith(REWARD_SUMS)]:
            del model.episode_state[key]
        with policies.selected(name):
            metrics = learn(steps)
        by_group[name] = model.take_step_statistics() | metrics
    model.normalized_at = model.env_steps
    return _merged_metrics(by_group, policies.observation_space)


def actor_critic_groups(policies: Any, critic_lr: float | None) -> list[dict[str, Any]]:
    """Parameter groups. With several groups of agents: `GROUP/actor` and `GROUP/critic`."""
    groups: list[dict[str, Any]] = []
    is_alone = len(policies.learners) == 1
    prefixes = [""] if is_alone else [f"{x}/" for x in policies.observation_space.learning]
    for prefix, policy in zip(prefixes, policies.learners, strict=True):
        critic = [] if critic_lr is None else policy.network.critic_weights()
        if prefix:
            taken = set(critic)
            others = [x for x in policy.parameters() if x not in taken]
            groups.append({"name": f"{prefix}actor", "params": others})
        if critic_lr is not None:
            groups.append({"name": f"{prefix}critic", "params": critic, "lr": critic_lr})
    return groups


def idle_parameter_groups(policies: Any) -> set[str]:
    """Those of the agents that are not learning at this moment."""
    if len(policies.learners) == 1:
        return set()
    others = [x for x in policies if policies[x] is not policies.current]
    return {f"{x}/{role}" for x in others for role in ("actor", "critic")}


def samples_by_group(model: Any, env_steps: int) -> list[int]:
    """About how many samples each group that learns gets from this many env steps."""
    if not (hasattr(model, "policy") and isinstance(model.policy, Policies)):
        return [env_steps]
    space = model.policy.observation_space
    sharing = len(space.groups) if space.is_turn_based else 1
    return [_most_samples(space, name, env_steps) // sharing for name in space.learning]


def _most_samples(space: Agents, name: str, env_steps: int) -> int:
    """The most actions that a group takes in this many env steps."""
    return env_steps * (1 if space.is_turn_based else len(space.groups[name].agents))


def _as_one_agent(batch: TensorDictBase, policies: Policies, name: str) -> Any:
    """A group's transitions as one batch [1, samples], with each agent's steps consecutive.

    Repeated samples complete the last sequence. Padding then brings the batch to
    a fixed length, so that the update compiles only once. Returns None if any rank has no
    transition. All ranks must call this together.
    """
    mask, span = batch[name, "mask"], policies[name].sequence_length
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
    room = _most_samples(space, name, num_envs * length) + num_envs * count * space.is_turn_based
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


def _merged_metrics(by_group: Mapping[str, dict[str, float]], space: Agents) -> dict[str, float]:
    """Each metric's mean over the groups and, if several learn, each group's as `COLUMN/GROUP`."""
    columns, own = defaultdict(list), {}
    for name, metrics in by_group.items():
        for key, value in metrics.items():
            columns[key].append(value)
            own[f"{key}/{name}"] = value
    means = {key: fmean(values) for key, values in columns.items()}
    return means | own if len(space.learning) > 1 else means
