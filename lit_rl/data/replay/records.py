"""A collected batch as records, which hold each observation once.

A record is an observation with the step that led to it, and the id of the record before it. With
frame stacking it holds only the newest frame, so an episode starts with one record for each frame
of its first observation. Ids only increase, and a record never changes once it is written.
"""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from lit_rl.envs.goal_info import STEP_INFO
from lit_rl.envs.info import STEP_NUMBERS
from lit_rl.envs.spaces.batches import IS_REAL, stack_tensors
from lit_rl.envs.spaces.observations import MASK, MEMORY, concatenate, is_observation_key
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.utils.transfers import download, upload_together

NO_RECORD = -1
NUMBER = "info:"  # begins the name of a column with a number from `info`


def as_records(batch: TensorDictBase, latest: np.ndarray, first_id: int, frames: int) -> Arrays:
    """The records of an [envs, steps] batch, which take the ids from `first_id` on.

    `latest` [envs] has the id of each env's current observation, and is updated in place.
    """
    following, is_real, envs = batch["next"], batch.get(IS_REAL, None), len(latest)
    done = _by_time(following["done"])[:, 0]
    opens = np.concatenate([latest == NO_RECORD, done[:-envs]]).nonzero()[0]
    first_step = first_id + len(opens) * frames
    ids = np.arange(first_step, first_step + len(done))
    previous = np.concatenate([latest, ids[:-envs]])
    latest[:] = np.where(done[-envs:], NO_RECORD, ids[-envs:])

    steps = {
        key: _by_time(item[:, :, -1] if is_stacked(key, frames) else item)
        for key, item in following.items()
        if is_observation_key(key)
    }
    outcomes = {
        "action": _by_time(batch["action"]),
        "reward": _by_time(following["reward"])[:, 0].astype(np.float32),
        "terminated": _by_time(following["terminated"])[:, 0],
        "is_step": np.ones(len(done), bool) if is_real is None else _by_time(is_real),
        "previous": previous,
    }
    if STEP_INFO in following:
        outcomes[STEP_INFO] = _by_time(following[STEP_INFO])
    for key, item in following.get(STEP_NUMBERS, {}).items():
        outcomes[NUMBER + key] = np.nan_to_num(_by_time(item))
    records = steps | outcomes
    if len(opens) == 0:
        return records
    openings = np.arange(first_id, first_step).reshape(-1, frames)
    previous[opens] = openings[:, -1]
    steps_of, envs_of = np.divmod(opens, envs)
    first: Arrays = {}
    for key in filter(is_observation_key, batch.keys()):
        seen = batch[key].numpy()[envs_of, steps_of]
        first[key] = _merged(seen) if is_stacked(key, frames) else seen.repeat(frames, 0)
    for key, item in outcomes.items():
        first[key] = np.zeros((openings.size, *item.shape[1:]), item.dtype)
    first["previous"] = np.where(np.arange(frames) > 0, openings - 1, NO_RECORD).ravel()
    return concatenate([first, records])


def as_device_records(batch: TensorDictBase, latest: np.ndarray, first_id: int) -> dict[str, Any]:
    """Like `as_records`, for a batch on a GPU. Its observations and actions stay there.

    The host builds the records with row indices in place of both, and the device gathers by those.
    """
    outcomes: dict[Any, Any] = {
        ("next", x): batch["next", x] for x in ("reward", "terminated", "done")
    }
    for key, item in batch["next"].get(STEP_NUMBERS, {}).items():
        outcomes["next", STEP_NUMBERS, key] = item
    if (is_real := batch.get(IS_REAL, None)) is not None:
        outcomes[IS_REAL] = is_real
    rows = torch.arange(batch.numel()).view(batch.shape)
    numbered = {"observation": rows, "action": rows, ("next", "observation"): rows + rows.numel()}
    outline = TensorDict(numbered | download(outcomes), batch.shape)
    records: dict[str, Any] = as_records(outline, latest, first_id, frames=1)
    wanted = {key: records.pop(key) for key in ("observation", "action")}
    wanted = upload_together(wanted, batch["action"].device)
    sides = [
        {key: x.flatten(0, 1) for key, x in side.items() if is_observation_key(key)}
        for side in (batch, batch["next"])
    ]
    for key, both in stack_tensors(sides).items():
        records[key] = both.flatten(0, 1)[wanted["observation"]]
    return records | {"action": batch["action"].flatten(0, 1)[wanted["action"]]}


def is_stacked(key: str, frames: int) -> bool:
    return frames > 1 and key not in (MASK, MEMORY)


def _by_time(tensor: torch.Tensor) -> np.ndarray:
    """From [envs, steps, ...] to [steps * envs, ...]."""
    array = tensor.numpy()
    return array[:, 0] if array.shape[1] == 1 else _merged(array.swapaxes(0, 1))


def _merged(array: np.ndarray) -> np.ndarray:
    """The first two axes as one."""
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])
