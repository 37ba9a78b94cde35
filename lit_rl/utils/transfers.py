"""Moving tensors between the CPU and a device, with as few synchronisations as possible."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lit_rl.utils.trees import tree_map_only

CPU = torch.device("cpu")


def widest_float(device: torch.device) -> torch.dtype:
    """MPS has no float64."""
    return torch.float64 if device.type in ("cpu", "cuda") else torch.float32


def upload(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Like `tensor.to`, but a copy to CUDA goes through pinned memory and does not block."""
    if tensor.device == device and dtype in (None, tensor.dtype):
        return tensor
    if (dtype or tensor.dtype) == torch.float64:
        dtype = widest_float(device)
    if tensor.is_cpu and device.type == "cuda":
        return tensor.to(dtype=dtype).pin_memory().to(device, non_blocking=True)
    return tensor.to(device, dtype)


def upload_together(tensors: Mapping[str, Any], device: torch.device) -> dict[str, Tensor]:
    """Arrays or CPU tensors of one dtype, in one transfer."""
    found = {key: torch.as_tensor(item) for key, item in tensors.items()}
    if device.type == "cpu" or not found:
        return found
    return _split(upload(torch.cat([x.flatten() for x in found.values()]), device), found)


def download(tensors: Mapping[Any, Tensor]) -> dict[Any, Tensor]:
    """Copy to the CPU in one transfer. Without float64, integers must stay below 2^24."""
    devices = [x.device for x in tensors.values() if not x.is_cpu]
    if not devices:
        return dict(tensors)
    away = {key: x for key, x in tensors.items() if not x.is_cpu}
    joined = torch.cat([x.flatten().to(widest_float(devices[0])) for x in away.values()])
    fetched = _split(joined.cpu(), away)
    return {key: fetched.get(key, x).to(x.dtype) for key, x in tensors.items()}


def moved(tree: Any, device: torch.device) -> Any:
    """Nested dicts and lists, with each tensor on this device."""
    return tree_map_only(Tensor, lambda x: upload(x, device), tree)


def _split(joined: Tensor, like: Mapping[Any, Tensor]) -> dict[Any, Tensor]:
    pieces = joined.split([x.numel() for x in like.values()])
    return {key: piece.view(x.shape) for (key, x), piece in zip(like.items(), pieces, strict=True)}
