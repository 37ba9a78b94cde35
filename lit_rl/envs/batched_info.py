"""The numbers in a batched env's `info`, as tensors."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_rl.envs.info import key_name
from lit_rl.envs.spaces.batches import Tensors, chosen_rows
from lit_rl.envs.spaces.observations import MASK
from lit_rl.utils.limits import MAX_DEPTH
from lit_rl.utils.transfers import upload, widest_float

FINAL_OBSERVATION = ("final_obs", "final_observation", "terminal_observation")
_FINAL_INFO = "final_info"
_NOT_NUMBERS = (*FINAL_OBSERVATION, _FINAL_INFO, MASK)


def step_numbers(info: Mapping[Any, Any], done: Tensor) -> Tensors:
    """The numbers in `info`. An env that autoreset gets those in `final_info`, if there is one."""
    numbers = _numbers(info, done)
    if not isinstance(final := info.get(_FINAL_INFO), Mapping):
        return numbers
    own = [{key: x for key, x in y.items() if x.ndim} for y in (_numbers(final, done), numbers)]
    unknown = {key: x + torch.nan for each in own for key, x in each.items()}
    return numbers | chosen_rows(done, unknown | own[0], unknown | own[1])


def _numbers(info: Mapping[Any, Any], like: Tensor, prefix: str = "") -> Tensors:
    numbers: Tensors = {}
    for key, value in info.items():
        # Gymnasium's `_key` is a mask of the envs that returned `key`.
        if key in _NOT_NUMBERS or (str(key).startswith("_") and str(key)[1:] in info):
            continue
        if isinstance(value, Mapping):
            if prefix.count("/") < MAX_DEPTH:
                numbers |= _numbers(value, like, f"{prefix}{key}/")
        elif (number := _number(value, like)) is not None:
            if (is_given := _number(info.get(f"_{key}"), like)) is not None:
                number = torch.where(is_given > 0, number, torch.nan)
            numbers[key_name(prefix, key)] = number
    return numbers


def _number(value: Any, like: Tensor) -> Tensor | None:
    """Copy `value` into a tensor, [envs] or 0-dimensional. Return None if it fits neither."""
    dtype = widest_float(like.device)
    if isinstance(value, Real | np.bool_):
        return like.new_full((), float(value), dtype=dtype)
    shapes = (len(like),), (len(like), 1), (), (1,)
    if not isinstance(value, np.ndarray | Tensor) or value.shape not in shapes:
        return None
    if isinstance(value, np.ndarray):
        try:  # Gymnasium stores NumPy bools in an object array, with None for missing values
            value = torch.from_numpy(value.astype(float))
        except (TypeError, ValueError):
            return None
    if value.shape[:1] != like.shape and value.is_cpu:
        return like.new_full((), value.item(), dtype=dtype)
    value = upload(value.detach(), like.device, dtype).clone()
    return value.reshape(like.shape if value.shape[:1] == like.shape else ())
