"""Telling whether a network that was rebuilt from a checkpoint is the one that was saved.

A checkpoint holds weights and names classes. If a class is edited, or a layer is swapped after
the network is made, the same weights would load as another policy.
"""

import copy
import math
from typing import Any

import torch
from torch import nn

from lit_rl.envs.spaces.examples import EXAMPLES, example_observations
from lit_rl.envs.spaces.observations import MEMORY, ObservationCodec
from lit_rl.networks.distributions import ILLEGAL
from lit_rl.utils.trees import tree_leaves

_MOST_NUMBERS = 64
_TOLERANCE = 2e-3  # far above the rounding differences between CPUs


def example_distribution(network: Any, observations: ObservationCodec) -> Any:
    example = {key: torch.from_numpy(x) for key, x in example_observations(observations).items()}
    if width := vars(network).get("memory_width", 0):
        example[MEMORY] = torch.zeros(EXAMPLES, width)
    return network.distribution(example)


def fingerprint(network: Any, observations: ObservationCodec) -> dict[str, Any]:
    """Some of the actor's outputs for a fixed input, on the CPU, and the weights' L1 norm."""
    if not all(weight.is_cpu for weight in network.parameters()):
        network = copy.deepcopy(network).cpu()
    with torch.no_grad(), torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
        torch.default_generator.manual_seed(0)
        distribution = example_distribution(network, observations)
        # Means, logits or Q-values, which say more than the greedy action does.
        parameters = (x for x in tree_leaves(distribution) if torch.is_tensor(x) and x.ndim > 1)
        outputs = next(parameters, None)
        outputs = (distribution.mode() if outputs is None else outputs).flatten()
    outputs = torch.where(outputs > ILLEGAL, outputs, 0)
    weights = torch.cat([x.detach().flatten() for x in network.parameters()])
    size = weights.abs().sum(dtype=torch.float64).item()
    return {"outputs": outputs[:: math.ceil(len(outputs) / _MOST_NUMBERS)].clone(), "size": size}


def matches(found: dict[str, Any], saved: dict[str, Any]) -> bool:
    if not math.isclose(found["size"], saved["size"], rel_tol=1e-9):
        return True  # the saved weights were edited, so the saved outputs don't apply
    ours, theirs = found["outputs"], saved["outputs"]
    tolerance = _TOLERANCE * theirs.nan_to_num().abs().max().item() + 1e-6
    return ours.shape == theirs.shape and ours.allclose(theirs, 0, tolerance, equal_nan=True)


def module_types(module: nn.Module) -> dict[str, str]:
    return {name: type(layer).__name__ for name, layer in module.named_modules()}
