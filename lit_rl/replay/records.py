"""A collected batch as records, which hold each observation once.

A record is an observation with the step that led to it, and the id of the record before it. Of a
stack of frames it holds the newest alone, so an episode opens with a record for each frame of its
first observation. Ids count up for ever, and a record never changes once it is written.
"""

import numpy as np
import torch
from tensordict import TensorDictBase

from lit_rl.spaces.observations import MASK, concatenate, is_observation_key
from lit_rl.spaces.parts import Arrays

NO_RECORD = -1


def as_records(batch: TensorDictBase, latest: np.ndarray, first_id: int, frames: int) -> Arrays:
    """The records of an [envs, steps] batch, which take the ids from `first_id` on.

    `latest` [envs] has the id of each env's present observation, and is brought up to date.
    """
    before, after = _by_time(batch), _by_time(batch["next"])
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
        "is_step": np.ones_like(done),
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


def is_stacked(key: str, frames: int) -> bool:
    return frames > 1 and key != MASK


def _by_time(batch: TensorDictBase) -> Arrays:
    return {key: x.numpy().swapaxes(0, 1) for key, x in batch.items() if torch.is_tensor(x)}


def _merged(array: np.ndarray) -> np.ndarray:
    """The first two axes as one."""
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])
