"""How much room a replay buffer takes, and where."""

import math
from pathlib import Path

from lit_rl.data.replay.settings import Replay
from lit_rl.envs.spaces.observations import ObservationCodec
from lit_rl.envs.spaces.parts import ASSUMED_ROWS
from lit_rl.utils.errors import InputError
from lit_rl.utils.limits import check_disk, check_memory

_BOOKKEEPING_BYTES = 32  # of a record: reward, flags, two links and a priority


def frames_kept_once(observations: ObservationCodec, stacked_frames: int) -> int:
    """Return the frame stack depth if each frame is stored once, or 1 if stacks are kept whole."""
    stacked = all(leaf.shape[:1] == (stacked_frames,) for leaf in observations.leaves)
    return stacked_frames if stacked and observations.fixed_size else 1


def record_bytes(observations: ObservationCodec, frames: int) -> int:
    """Return a record's size. It is an estimate for sets and graphs, whose size can vary."""
    size = sum(
        (ASSUMED_ROWS if leaf.present else 1) * math.prod(leaf.shape) * leaf.dtype.itemsize
        for leaf in observations.leaves
    )
    mask = sum(observations.actions.choices) * observations.has_mask
    return size // frames + mask + 4 * observations.actions.width + _BOOKKEEPING_BYTES


def check_buffer_fits(
    replay: Replay,
    size: int,
    observations: ObservationCodec,
    stacked_frames: int,
    batch_shape: tuple[int, int],
    copies: int,
    other_bytes: int,
) -> int:
    """Refuse a buffer that is too small or too large, or else return the memory that it takes."""
    frames, (num_envs, steps) = frames_kept_once(observations, stacked_frames), batch_shape
    # Each step may open an episode, and the oldest frame of a stack lies `frames` steps back.
    least = num_envs * (steps + frames) * (1 + frames)
    if size < least:
        raise InputError(
            f"model.buffer_size must be at least {least:,}, not {size}, "
            "for this data.num_envs and model.rollout_steps"
        )
    needed = size * record_bytes(observations, frames)
    what = f"A replay buffer of {size:,}" + f" on each of {copies} ranks" * (copies > 1)
    if folder := replay.folder:
        path = Path(folder).expanduser()
        if any(place.is_file() for place in (path, *path.parents)):
            raise InputError(f"model.replay.folder: {folder} is not a folder")
        check_disk(what, copies * needed, path, "Lower model.buffer_size.")
        needed = size * 16  # links and priorities stay in memory
    remedy = "Lower model.buffer_size, or put it on disk with model.replay.folder."
    check_memory(what, copies * (needed + other_bytes), remedy)
    return needed
