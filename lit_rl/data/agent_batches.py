"""Converting multi-agent env steps into transitions in TorchRL's layout for groups."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from lit_rl.data.layout import tensordict
from lit_rl.envs.spaces.agents import RESULT, SIDE, STATUS, Settled, Status
from lit_rl.envs.spaces.observations import MEMORY, concatenate
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.policy.multi_agent_actor import MultiAgentActor, Role
from lit_rl.utils.trees import tree_map

_ENV_LEVEL_KEYS = ("reward", "terminated", "truncated", "done", "failed", "info")
Waiting = dict[str, Arrays]  # each group's pending actions: `env`, `agent` and the policy's inputs


def has_late_rewards(collected: dict[str, Any]) -> bool:
    """Whether an agent was paid after it had ended."""
    return bool((collected["next"][STATUS][..., Status.SETTLED] == Settled.PAID_LATE).any())


def agent_batch(
    collected: dict[str, Any], actor: MultiAgentActor, waiting: Waiting, pays_late: bool
) -> tuple[TensorDict, Waiting]:
    """A batch [envs, steps] with an entry [envs, steps, agents] for each group that learns.

    A transition is stored at the step that completes it, where the group's `mask` is true: when
    its agent next has to act, or is done. Its reward is the sum over the steps in between. Actions
    whose transitions are not complete yet are returned too, for a later batch.

    If the env `pays_late`, the last action of an agent that has ended waits for the episode's end.
    """
    arrays = tree_map(torch.Tensor.numpy, collected)
    if pays_late:
        status = arrays["next"][STATUS]
        status[status[..., Status.SETTLED] == Settled.FOR_NOW, Status.SETTLED] = Settled.NO
    shape, still_waiting = collected["action"].shape[:2], {}
    outcomes = {key: x for key, x in collected["next"].items() if key in _ENV_LEVEL_KEYS}
    batch = TensorDict({"next": outcomes}, shape)
    for role in actor.roles:
        if role.player == 0 and (name := role.group) in actor.space.learning:
            now, following, still_waiting[name] = _of_group(arrays, actor, role, waiting.get(name))
            batch[name] = tensordict(now, now["mask"].shape)
            batch["next", name] = tensordict(following, now["mask"].shape)
    return batch, still_waiting


def _of_group(
    arrays: dict[str, Any], actor: MultiAgentActor, role: Role, waiting: Arrays | None
) -> tuple[Arrays, Arrays, Arrays]:
    following, places = arrays["next"], actor.space.places[role.group]
    taken = _actions_taken(arrays, actor, role)
    if waiting is not None:
        taken = concatenate([taken, waiting | {"step": np.zeros_like(waiting["env"])}])
    envs, steps, agents = (taken.pop(key) for key in ("env", "step", "agent"))

    # A failed env repeats its previous outputs, so ignore its status.
    failed = following.get("failed", np.zeros_like(following["done"]))
    status = np.where(failed[..., None], 0, following[STATUS])
    settles, length = (status[..., Status.SETTLED] > 0) | failed, status.shape[1]
    times = np.where(settles, np.arange(length)[:, None], length)
    settled_at = np.minimum.accumulate(times[:, ::-1], axis=1)[:, ::-1][envs, steps, agents]
    waits = settled_at == length
    waits[0] = False
    left = {key: x[waits] for key, x in (taken | {"env": envs, "agent": agents}).items()}

    settled_at = np.minimum(settled_at, length - 1)
    outcome = status[envs, settled_at, agents]
    reached = actor.inputs(role, following, (envs, settled_at), agents, Status.REACHED_ROW)
    # If the env gave no final observation, a truncation bootstraps from the previous one.
    either = concatenate([reached, {key: taken[key] for key in reached}])
    source = np.arange(len(envs)) + len(envs) * (outcome[:, Status.REACHED_ROW] == 0)
    terminated = outcome[:, Status.TERMINATED, None] > 0
    truncated = (outcome[:, Status.TRUNCATED, None] > 0) | failed[envs, settled_at]
    ends = {"terminated": terminated, "truncated": truncated, "done": terminated | truncated}

    rows = np.flatnonzero(~waits)[1:]
    index = np.zeros((*status.shape[:2], len(places)), int)
    index[envs[rows], settled_at[rows], agents[rows] - places[0]] = rows
    mask = index > 0
    numbers = ends | {"reward": outcome[:, Status.REWARD, None]}
    after = {key: x[source[index]] for key, x in either.items()}
    after |= {key: x[index] * mask[..., None] for key, x in numbers.items()}
    return {key: x[index] for key, x in taken.items()} | {"mask": mask}, after, left


def _actions_taken(arrays: dict[str, Any], actor: MultiAgentActor, role: Role) -> Arrays:
    """One row for each action, after a dummy first row that pads the masked-out positions."""
    is_ours = actor.players(arrays[SIDE], arrays["next"][MEMORY]) == 0
    acts = (arrays[STATUS][..., Status.ACTING_ROW] > 0) & is_ours & (role.ids >= 0)
    filler = 0, 0, actor.space.places[role.group][0]
    envs, steps, agents = np.concatenate([[filler], np.argwhere(acts)]).T
    actions = arrays["action"].reshape(*acts.shape, -1)[envs, steps, agents]
    where = {"env": envs, "step": steps, "agent": agents}
    inputs = actor.inputs(role, arrays, (envs, steps), agents, Status.ACTING_ROW)
    return inputs | where | {"action": actions[:, : role.policy.actions.width]}


def games_against_opponents(collected: dict[str, Any]) -> list[tuple[int, float]]:
    """For each finished game: the opponent's index, and 1 for a win, 0.5 for a draw, or 0."""
    following = collected["next"]
    has_ended = following["done"] & ~following.get("failed", torch.tensor(False))
    ended = has_ended[..., 0] & (following[MEMORY][..., 0] > 1)
    opponents = following[MEMORY][ended][:, 0].long() - 2
    return list(zip(opponents.tolist(), (following[RESULT][ended] / 2 + 0.5).tolist(), strict=True))
