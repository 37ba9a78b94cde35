"""Rough estimates of the memory that a network, its batches and its replay buffer take."""

import math
from collections.abc import Sequence
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

from lit_rl.limits import CHUNK, check_memory
from lit_rl.networks.readers import EMBEDDING_WIDTH, MAX_ONE_HOT, feature_count
from lit_rl.networks.settings import NetworkSettings
from lit_rl.replay.experience import check_buffer_fits
from lit_rl.session.learner import Learner
from lit_rl.spaces.actions import ActionCodec
from lit_rl.spaces.agents import Agents
from lit_rl.spaces.observations import ObservationCodec
from lit_rl.spaces.parts import ASSUMED_ROWS

_ENCODED_WIDTH = 128
_BYTES_A_WEIGHT = 16  # itself, its gradient and Adam's two moments


def check_fits(module: Learner, envs: Any, num_envs: int, copies: int = 1) -> int:
    """Refuse settings that can't fit on this machine, or else return the bytes a rank needs."""
    if isinstance(space := envs.observation_space, Agents):
        return sum(
            check_fits(module, _as_one_agent(space, name), num_envs * len(group.agents), copies)
            for name, group in space.groups.items()
        )
    actions, batch_size = ActionCodec(envs.action_space), num_envs * module.rollout_steps
    observations = ObservationCodec(envs.observation_space, actions)
    if not getattr(envs, "is_a_group", False):  # which may lack some of those parts
        observations.set_layouts(getattr(module.network_settings, "layouts", {}))
    sizes = module.hidden_sizes, batch_size, module.minibatch_size or batch_size
    needed = _estimate_bytes(observations, actions, *sizes, module.network_settings)
    remedy = "Lower data.num_envs, model.rollout_steps, hidden_sizes or the size of a minibatch."
    check_memory(f"The network and a batch of {batch_size:,} steps", copies * needed, remedy)
    if not module.reuses_data:
        return needed
    buffer = module.replay, module.buffer_size, observations, envs.stacked_frames
    return needed + check_buffer_fits(*buffer, (num_envs, module.rollout_steps), copies, needed)


def _as_one_agent(space: Agents, name: str) -> Any:
    both = {
        "observation_space": space.input_space(name),
        "action_space": space.groups[name].action_space,
    }
    return SimpleNamespace(**both, stacked_frames=1, is_a_group=True)


def _estimate_bytes(
    observations: ObservationCodec,
    actions: ActionCodec,
    hidden_sizes: Sequence[int],
    batch_size: int,
    minibatch_size: int,
    network: NetworkSettings,
) -> int:
    # At most: an LSTM's two vectors, in the actor and in the critic.
    state = 4 * vars(network)["memory_size"] if getattr(network, "memory", None) else 0
    inputs, stored, weights, activations = 0, 4 * 5 * state, state**2, 4 * state
    for leaf in observations.leaves:
        rows, numbers = ASSUMED_ROWS if leaf.present else 1, math.prod(leaf.shape)
        # Each step's arrays and the stacked ones, before and after the step; and a float copy.
        stored += rows * numbers * (4 * leaf.dtype.itemsize + 4 * (leaf.image is None))
        inputs += _ENCODED_WIDTH if leaf.image or leaf.present else feature_count(leaf)
        activations += rows * feature_count(leaf) * (4 if leaf.image else 1)
        if leaf.choices is not None and leaf.choices.max(initial=0) > MAX_ONE_HOT:
            weights += 2 * int(leaf.choices.sum()) * EMBEDDING_WIDTH
    sizes, outputs = [inputs, *hidden_sizes], actions.continuous + sum(actions.choices)
    weights += 2 * sum(before * after for before, after in pairwise(sizes))
    weights += outputs * (EMBEDDING_WIDTH if observations.has_candidates else sizes[-1])
    activations += 4 * sum(hidden_sizes) + (0 if observations.has_candidates else 4 * outputs)
    stored += 8 * actions.width + 128 + 4 * observations.has_mask * outputs
    return (
        batch_size * stored
        + _BYTES_A_WEIGHT * weights
        + _at_once(minibatch_size, batch_size) * activations
    )


def _at_once(minibatch_size: int, batch_size: int) -> int:
    """Bytes for each activation of a sample: with gradients in a minibatch, without in a chunk."""
    return max(8 * min(minibatch_size, batch_size), 4 * min(CHUNK, batch_size))
