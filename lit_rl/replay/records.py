"""A collected batch as records, which hold each observation once.

A record is an observation with the step that led to it, and the id of the record before it. Of a
stack of frames it holds the newest alone, so an episode opens with a record for each frame of its
first observation. Ids count up for ever, and a record never changes once it is written.
"""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from lit_rl.spaces.batches import IS_REAL, stack_tensors
from lit_rl.spaces.observations import MASK, concatenate, is_observation_key
from lit_rl.spaces.parts import Arrays
from lit_rl.transfers import download, upload_together

NO_RECORD = -1


def as_records(batch: TensorDictBase, latest: np.ndarray, first_id: int, frames: int) -> Arrays:
    """The records of an [envs, steps] batch, which take the ids from `first_id` on.

    `latest` [envs] has the id of each env's present observation, and is brought up to date.
    """
    before, after = _by_time(batch), _by_time(batch["next"])
    is_real = batch.get(IS_REAL, None)
    done = after["done"][..., 0]
    opens = np.concatenate([latest[None] == NO_RECORD, done[:-1]])
    openings = first_id + np.arange(opens.sum() * frames).reshape(-1, frames)
    ids = first_id + openings.size + np.arange(done.size).reshape(done.shape)
    previous = np.concatenate([latest[None], ids[:-1]])
    previous[opens] = openings[:, -1]
    latest[:] = np.where(done[-1], NO_RECORD, ids[-1])

    steps = {
        key: item[:, :, -1] if is_stacked(key, frames) else item
        for key, item in after.items()
        if is_observation_key(key)
    }
    outcomes = {
        "action": before["action"],
        "reward": after["reward"][..., 0].astype(np.float32),
        "terminated": after["terminated"][..., 0],
        "is_step": np.ones_like(done) if is_real is None else is_real.numpy().T,
        "previous": previous,
    }
    records = {key: _merged(item) for key, item in (steps | outcomes).items()}
    if openings.size == 0:
        return records
    first = {
        key: _merged(item[opens]) if is_stacked(key, frames) else item[opens].repeat(frames, 0)
        for key, item in before.items()
        if is_observation_key(key)
    }
    for key, item in outcomes.items():
        first[key] = np.zeros((openings.size, *item.shape[2:]), item.dtype)
    first["previous"] = np.where(np.arange(frames) > 0, openings - 1, NO_RECORD).ravel()
    return concatenate([first, records])


def as_device_records(batch: TensorDictBase, latest: np.ndarray, first_id: int) -> dict[str, Any]:
    """As `as_records` for a batch on a device, where its observations and actions stay.

    The host lays the records out with row numbers in their place, by which they are then gathered.
    """
    outcomes: dict[Any, Any] = {
        ("next", x): batch["next", x] for x in ("reward", "terminated", "done")
    }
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
    return frames > 1 and key != MASK


def _by_time(batch: TensorDictBase) -> Arrays:
    return {key: x.numpy().swapaxes(0, 1) for key, x in batch.items() if torch.is_tensor(x)}


def _merged(array: np.ndarray) -> np.ndarray:
    """The first two axes as one."""
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])
