"""Arrays as a batch in TorchRL's layout."""

from typing import Any

import torch
from tensordict import TensorDict

from lit_rl.envs.spaces.parts import Arrays


def tensors(arrays: Arrays) -> dict[str, Any]:
    return {key: torch.from_numpy(item) for key, item in arrays.items()}


def tensordict(arrays: Arrays, shape: tuple[int, ...], **nested: TensorDict) -> TensorDict:
    return TensorDict(tensors(arrays) | nested, shape)
