import pytest
import torch
from gymnasium import spaces
from torch import nn

from lit_rl.envs.spaces.actions import ActionCodec
from lit_rl.envs.spaces.observations import ObservationCodec
from lit_rl.networks.observation_encoder import ObservationEncoder
from lit_rl.utils.errors import InputError


class WithoutSize(nn.Module):
    def __init__(self, space):
        super().__init__()

    def forward(self, sets):
        return torch.zeros(int(sets.batch.max()) + 1, 2).index_add(0, sets.batch, sets.x)


def test_an_encoder_that_loses_an_empty_set_is_named():
    space = spaces.Sequence(spaces.Box(0, 1, (2,)))
    codec = ObservationCodec(space, ActionCodec(spaces.Discrete(2)))
    encoder = ObservationEncoder(codec, {"observation": WithoutSize}, normalized=False)
    present = torch.tensor([[True], [False]])
    with pytest.raises(InputError, match="observation gave 1 rows for a batch of 2"):
        encoder({"observation": torch.ones(2, 1, 2), "observation:present": present})
