"""A rough count of a network's arithmetic."""

from torch import nn

from lit_rl.envs.spaces.parts import ASSUMED_ROWS
from lit_rl.networks.encoders import GraphEncoder, SetEncoder

# Roughly how often a forward pass runs each weight of these modules. Others run theirs once.
_USES_PER_SAMPLE: dict[type, int] = {
    nn.Embedding: 0,
    nn.Conv1d: 16,
    nn.Conv2d: 64,
    SetEncoder: ASSUMED_ROWS,
    GraphEncoder: ASSUMED_ROWS,
}


def multiply_adds(module: nn.Module) -> int:
    """The number of multiply-adds in one sample's forward pass."""
    own = sum(weight.numel() for weight in module.parameters(recurse=False))
    return _USES_PER_SAMPLE.get(type(module), 1) * (
        own + sum(map(multiply_adds, module.children()))
    )
