"""Rough estimates of the memory that a network, its batches and its replay buffer take."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from gymnasium import Space

from lit_rl.data.replay.sizes import check_buffer_fits
from lit_rl.envs.spaces.actions import ActionCodec
from lit_rl.envs.spaces.agents import Agents
from lit_rl.envs.spaces.observations import ObservationCodec
from lit_rl.envs.spaces.parts import ASSUMED_ROWS
from lit_rl.networks.readers import EMBEDDING_WIDTH, MAX_ONE_HOT, feature_count
from lit_rl.networks.settings import NetworkSettings
from lit_rl.utils.limits import CHUNK, check_memory

_ENCODED_WIDTH = 128
_BYTES_PER_WEIGHT = 16  # the weight, its gradient and Adam's two moments


def check_fits(module: Any, envs: Any, num_envs: int, copies: int = 1) -> int:
    """Refuse settings that can't fit on this machine, or else return the bytes a rank needs."""
    steps = module.steps_per_env_in_batch(num_envs)
    space, batch_size = envs.observation_space, num_envs * steps
    if isinstance(space, Agents):
        needed = sum(
            _bytes_for(module, space.input_space(name), x.action_space, batch_size * len(x.agents))
            for name, x in space.groups.items()
        )
    else:
        layouts = getattr(module.network, "layouts", {})
        needed = _bytes_for(module, space, envs.action_space, batch_size, layouts)
    minibatch = "batch_size" if module.is_off_policy else "minibatch_size"
    remedy = f"Lower data.num_envs, model.rollout_steps, model.hidden_sizes or model.{minibatch}."
    check_memory(f"The network and a batch of {batch_size:,} steps", copies * needed, remedy)
    if not module.is_off_policy or isinstance(space, Agents):
        return needed
    observations = ObservationCodec(space, ActionCodec(envs.action_space))
    buffer = module.replay, module.buffer_size, observations, envs.stacked_frames
    return needed + check_buffer_fits(*buffer, (num_envs, steps), copies, needed)


def _bytes_for(
    module: Any, observed: Space, action_space: Space, samples: int, layouts: Any = None
) -> int:
    observations = ObservationCodec(observed, actions := ActionCodec(action_space))
    observations.set_layouts(layouts or {})
    minibatch_size = module.minibatch_size or samples
    if module.is_off_policy:  # minibatches are drawn from replay
        samples = max(samples, minibatch_size)
    sizes = module.hidden_sizes, samples, minibatch_size
    return _estimate_bytes(observations, actions, *sizes, module.network)


def _estimate_bytes(
    observations: ObservationCodec,
    actions: ActionCodec,
    hidden_sizes: Sequence[int],
    batch_size: int,
    minibatch_size: int,
    network: NetworkSettings,
) -> int:
    # The upper bound is an LSTM's hidden and cell state, in both the actor and the critic.
    state = 4 * vars(network)["memory_size"] if getattr(network, "memory", None) else 0
    inputs, stored, weights, activations = 0, 4 * 5 * state, state**2, 4 * state
    for leaf in observations.leaves:
        rows, numbers = ASSUMED_ROWS if leaf.present else 1, math.prod(leaf.shape)
        # Observation and next observation, each per step and stacked, plus a float copy.
        stored += rows * numbers * (4 * leaf.dtype.itemsize + 4 * (leaf.image is None))
        inputs += _ENCODED_WIDTH if leaf.image or leaf.present else feature_count(leaf)
        activations += rows * feature_count(leaf) * (4 if leaf.image else 1)
        if leaf.choices is not None and leaf.choices.max(initial=0) > MAX_ONE_HOT:
            weights += 2 * int(leaf.choices.sum()) * EMBEDDING_WIDTH
    sizes, outputs = [inputs, *hidden_sizes], actions.continuous + sum(actions.choices)
    critic_sizes = getattr(network, "critic_hidden_sizes", None) or hidden_sizes
    layers = [*pairwise(sizes), *pairwise([inputs, *critic_sizes])]
    weights += sum(before * after for before, after in layers)
    quantiles = getattr(network, "quantiles", None) or 0
    activations += 2 * quantiles**2  # the loss compares each with each of the target's
    weights += outputs * (EMBEDDING_WIDTH if observations.has_candidates else sizes[-1])
    activations += 2 * sum([*hidden_sizes, *critic_sizes]) + (
        0 if observations.has_candidates else 4 * outputs
    )
    stored += 8 * actions.width + 128 + 4 * observations.has_mask * outputs
    return (
        batch_size * stored
        + _BYTES_PER_WEIGHT * weights
        + _bytes_per_activation(minibatch_size, batch_size) * activations
    )


def _bytes_per_activation(minibatch_size: int, batch_size: int) -> int:
    """Return peak bytes per activation: a minibatch with gradients, or a chunk without them."""
    return max(8 * min(minibatch_size, batch_size), 4 * min(CHUNK, batch_size))
