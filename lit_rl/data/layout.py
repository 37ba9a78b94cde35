"""Arrays as a batch in TorchRL's layout."""

import torch
from tensordict import TensorDict

from lit_rl.spaces.parts import Arrays


def tensordict(arrays: Arrays, shape: tuple[int, ...], **nested: TensorDict) -> TensorDict:
    return TensorDict({key: torch.from_numpy(item) for key, item in arrays.items()} | nested, shape)
