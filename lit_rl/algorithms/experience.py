"""An algorithm's replay buffer through the life of a run: sizing, filling, saving, resuming."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDictBase

from lit_rl.errors import InputError
from lit_rl.limits import check_disk, check_memory
from lit_rl.replay.buffer import TransitionBuffer, frames_kept_once, record_bytes
from lit_rl.replay.files import remove_all_but
from lit_rl.replay.records import NO_RECORD
from lit_rl.replay.sampler import PrioritizedSampler, UniformSampler
from lit_rl.replay.storage import RecordStorage
from lit_rl.runs.folder import Run
from lit_rl.seeding import Stream, spawn_seed
from lit_rl.spaces.actions import ActionCodec
from lit_rl.spaces.observations import ObservationCodec

if TYPE_CHECKING:
    from lit_rl.algorithms.off_policy import OffPolicy

_LATEST = "latest_records"  # in `episode_state`, so that restarted episodes link to nothing


class Experience:
    """This rank's buffer. Each rank writes its own files, on its own machine."""

    def __init__(self, algorithm: "OffPolicy") -> None:
        self._algorithm, self._checkpointed_files = algorithm, list[str]()
        self.buffer = self._empty_buffer()

    def store(self, batch: TensorDictBase) -> None:
        self._follow_save_setting()
        state = self._algorithm.episode_state
        if _LATEST not in state:
            state[_LATEST] = torch.full((len(batch),), NO_RECORD)
        self.buffer.store(batch, state[_LATEST].numpy())

    def checkpoint(self) -> dict[str, Any]:
        self._follow_save_setting()
        saved = self.buffer.checkpoint()
        self._checkpointed_files = saved["files"]
        return saved

    def restore(self, saved: dict[str, Any] | None) -> str | None:
        """Bring back as much of the buffer as there is, and return why that is not all."""
        self.buffer = self._empty_buffer()
        loss = "a rank is new" if saved is None else self.buffer.restore(saved, self._folder)
        if len(self.buffer) == 0:
            self._algorithm.episode_state.pop(_LATEST, None)
        return loss

    def remove_unused_files(self) -> None:
        """Call this once the latest checkpoint is safe."""
        remove_all_but(self._folder, self._checkpointed_files)

    def check_room_to_save(self) -> None:
        """For a new run. A resumed one already takes up much of the room that it needs."""
        algorithm, trainer, policy = (
            self._algorithm,
            self._algorithm.trainer,
            self._algorithm.policy,
        )
        folder = Path(trainer.run_dir or ".").expanduser()
        if algorithm.replay.save and not Run(folder).last_checkpoint.exists():
            records = min(algorithm.buffer_size, trainer.total_steps // trainer.world_size)
            size = record_bytes(policy.observations, policy.actions, self.buffer.storage.frames)
            remedy = "Lower model.buffer_size, or set model.replay.save to false."
            check_disk(
                "The saved replay buffer", trainer.num_devices * records * size, folder, remedy
            )

    @property
    def _folder(self) -> Path:
        trainer = self._algorithm.trainer
        return trainer.run.replay_folder(trainer.global_rank)

    def _follow_save_setting(self) -> None:
        """Not sooner than this: a new run has no folder until training starts."""
        if (save := self._algorithm.replay.save) != (self.buffer.files is not None):
            self.buffer.save_to(self._folder if save else None)

    def _empty_buffer(self) -> TransitionBuffer:
        algorithm, trainer = self._algorithm, self._algorithm.trainer
        replay, observations, size = (
            algorithm.replay,
            algorithm.policy.observations,
            algorithm.buffer_size,
        )
        frames = frames_kept_once(observations, trainer.data.stacked_frames)
        folder = Path(replay.folder).expanduser() if replay.folder else None
        seed = spawn_seed(trainer.seed, Stream.REPLAY, trainer.global_rank, algorithm.env_steps)
        return TransitionBuffer(
            RecordStorage(size, observations, frames, replay.n_step, algorithm.gamma, folder),
            PrioritizedSampler(size, seed, replay.alpha)
            if replay.prioritized
            else UniformSampler(size, seed),
        )


def check_buffer_fits(
    algorithm: "OffPolicy", envs: Any, num_envs: int, copies: int, beside: int
) -> int:
    """Refuse a buffer that is too small or too large, or else return the memory that it takes."""
    actions, size = ActionCodec(envs.action_space), algorithm.buffer_size
    observations = ObservationCodec(envs.observation_space, actions)
    frames = frames_kept_once(observations, envs.stacked_frames)
    # Each step may open an episode, and the oldest frame of a stack lies `frames` steps back.
    least = num_envs * (algorithm.rollout_steps + frames) * (1 + frames)
    if size < least:
        raise InputError(
            f"model.buffer_size must be at least {least:,}, not {size}, "
            "for this data.num_envs and model.rollout_steps"
        )
    needed, what = (
        size * record_bytes(observations, actions, frames),
        f"A replay buffer of {size:,}",
    )
    what += f" on each of {copies} ranks" * (copies > 1)
    if folder := algorithm.replay.folder:
        path = Path(folder).expanduser()
        if any(place.is_file() for place in (path, *path.parents)):
            raise InputError(f"model.replay.folder: {folder} is not a folder")
        check_disk(what, copies * needed, path, "Lower model.buffer_size.")
        needed = size * 16  # links and priorities stay in memory
    remedy = "Lower model.buffer_size, or put it on disk with model.replay.folder."
    check_memory(what, copies * (needed + beside), remedy)
    return needed
