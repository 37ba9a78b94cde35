"""What a trained policy expects of a step, and which features its actions depend on."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lit_rl.envs.spaces.observations import MEMORY, stack
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.networks.settings import ActorCriticSettings, QSettings, SoftSettings
from lit_rl.networks.td7 import TD7Network
from lit_rl.policy.policy import Policy
from lit_rl.utils.process_state import standard_defaults

MOST_FEATURES = 512  # a larger part, such as an image, is not taken apart


def element_names(name: str, shape: tuple[int, ...]) -> list[str]:
    return [name] if (size := math.prod(shape)) == 1 else [f"{name}/{x}" for x in range(size)]


@standard_defaults()
@torch.inference_mode()
def values(policy: Policy, observation: Arrays, action: np.ndarray) -> np.ndarray | None:
    """The critic's estimate of each step's discounted return; None for a critic of the user's."""
    network: Any = policy.network
    seen = policy.prepare({key: torch.from_numpy(x) for key, x in observation.items()})
    taken, kind = torch.from_numpy(action), policy.description["kind"]
    if kind == ActorCriticSettings.kind:
        value = network.value(seen) * policy.value_scale.std * policy.reward_scale.std
    elif kind == QSettings.kind:
        value = network(seen).of(taken)
    elif kind == SoftSettings.kind:
        features = network.critics.encoder(network.with_memory(seen))
        value = network.reward_unit * network.critics(features, taken).amin(0)
    elif isinstance(td7 := network.module, TD7Network):
        z = td7.fixed_embeddings(seen)
        inputs = td7.critics.encoder(seen), taken, z, td7.fixed_embeddings.predict(z, taken)
        value = network.reward_unit * td7.critics(*inputs).amin(0)
    else:
        return None
    return value.float().numpy()


def importance(policy: Policy, sample: Sequence[Arrays]) -> dict[str, float]:
    """Permutation importance (Breiman, 2001), from the highest to the lowest.

    Each feature in turn takes its values from other steps. Its importance is how far the greedy
    action then moves: a number by a share of its range, and a choice by 1 if it changes.
    """
    observation, boxes = stack(sample), policy.actions.continuous
    state = observation.pop(MEMORY, None)
    order = np.random.default_rng(0).permutation(len(sample))

    def actions(changes: Arrays) -> np.ndarray:
        action = policy.choose(observation | changes, state, greedy=True)[0]
        for columns in policy.actions.bounded_columns:
            action[:, columns] = action[:, columns].clip(-1, 1)
        return action

    usual, found = actions({}), {}
    for leaf in policy.observations.for_actor.leaves:
        own = observation[leaf.key].reshape(len(sample), -1)
        columns: dict[str, Any] = {leaf.key: slice(None)}
        if own.shape[1] <= MOST_FEATURES:
            columns = {name: x for x, name in enumerate(element_names(leaf.key, leaf.shape))}
        for name, column in columns.items():
            mixed = own.copy()
            mixed[:, column] = own[order, column]
            moves = np.abs(actions({leaf.key: mixed.reshape(-1, *leaf.shape)}) - usual)
            found[name] = float(np.hstack([moves[:, :boxes] / 2, moves[:, boxes:] > 0]).mean())
    return dict(sorted(found.items(), key=lambda item: -item[1]))
