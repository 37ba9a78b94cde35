"""One rank's replay buffer through the life of a run: sizing, filling, saving, resuming."""

from collections.abc import Iterable
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from lit_rl.data.replay.buffer import TransitionBuffer, frames_kept_once, record_bytes
from lit_rl.data.replay.files import remove_all_but
from lit_rl.data.replay.hindsight import Goals, Hindsight
from lit_rl.data.replay.records import NO_RECORD
from lit_rl.data.replay.reward_sizes import RewardSizes
from lit_rl.data.replay.sampler import PrioritizedSampler, UniformSampler, importance_weights
from lit_rl.data.replay.settings import Replay
from lit_rl.data.replay.storage import RecordStorage
from lit_rl.envs.spaces.observations import ObservationCodec, concatenate
from lit_rl.utils.errors import InputError
from lit_rl.utils.limits import check_disk, check_memory
from lit_rl.utils.transfers import CPU

# A key of the episode state, so that restarted episodes don't link to older records.
LATEST = "latest_records"
MINIBATCHES_PER_DRAW = 8
# This counts stored bytes. A sample takes more, with both observations as floats.
_DEVICE_BYTES_PER_DRAW = 64_000_000


class Experience:
    """Each rank writes its own files, on its own machine."""

    origin: dict[str, Any]  # the config and the fingerprints of the run whose steps it holds

    def __init__(
        self,
        replay: Replay,
        size: int,
        gamma: float,
        observations: ObservationCodec,
        stacked_frames: int,
        seed: int,
        device: torch.device = CPU,
        goals: Goals | None = None,
    ) -> None:
        if device.type != "cpu" and not observations.fixed_size:
            raise InputError("model.replay.on_device takes no sets, graphs or lists of actions")
        frames = frames_kept_once(observations, stacked_frames)
        folder = Path(replay.folder).expanduser() if replay.folder else None
        self.buffer = TransitionBuffer(
            RecordStorage(size, observations, frames, replay.n_step, gamma, folder, device),
            PrioritizedSampler(size, seed, replay.alpha)
            if replay.prioritized
            else UniformSampler(size, seed),
        )
        self.record_bytes = record_bytes(observations, observations.actions, frames)
        self.reward_sizes = RewardSizes()
        self._checkpointed_files: list[str] = []
        self._settings, self._observations, self._goals = replay, observations, goals
        self._demonstrations: Experience | None = None
        if goals is not None:
            self.buffer.hindsight = Hindsight(self.buffer.storage, goals, replay.hindsight_share)

    def keep_demonstrations(self, episodes: Iterable[TensorDictBase], records: int) -> None:
        """Store demonstrations permanently in their own buffer. Each is a batch [1, steps]."""
        if self.buffer.storage.columns.device.type != "cpu":
            raise InputError("data.demonstrations needs model.replay.on_device false")
        storage, uniform = self.buffer.storage, replace(self._settings, prioritized=False)
        self._demonstrations = kept = Experience(
            uniform, records, storage.gamma, self._observations, 1, 0, CPU, self._goals
        )
        # Share the generator, because a checkpoint saves only the main buffer's.
        kept.buffer.sampler.generator = self.buffer.sampler.generator
        for episode in episodes:
            kept.store(episode, {})

    def drop_demonstrations(self) -> None:
        self._demonstrations = None

    def set_gamma(self, gamma: float) -> None:
        self.buffer.storage.gamma = gamma
        if self._demonstrations is not None:
            self._demonstrations.set_gamma(gamma)

    def draw(self, minibatches: int, size: int, beta: float) -> tuple[dict[str, Any], np.ndarray]:
        """Sample consecutive minibatches. Return the transitions, with `weight`, and their slots.

        The slot of a demonstration is `NO_RECORD`.
        """
        if self._demonstrations is None:
            return self._own_draw(minibatches, size, beta)
        shown = max(1, round(size * self._settings.demonstration_share))
        drawn, slots = self._demonstrations.draw(minibatches, shown, beta)
        slots = np.full_like(slots, NO_RECORD)
        if shown == size:
            return drawn, slots
        own, own_slots = self._own_draw(minibatches, size - shown, beta)
        places = np.arange(minibatches * size)
        first, rest = (x.reshape(minibatches, -1) for x in np.split(places, [len(slots)]))
        order = np.concatenate([first, rest], axis=1).ravel()
        return _joined(drawn, own, order), np.concatenate([slots, own_slots])[order]

    def update_priorities(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        is_own = slots != NO_RECORD
        self.buffer.update_priority(slots[is_own], priorities[is_own])

    def _own_draw(
        self, minibatches: int, size: int, beta: float
    ) -> tuple[dict[str, Any], np.ndarray]:
        drawn, info = self.buffer.sample(minibatches * size, return_info=True)
        slots = np.asarray(info["index"])
        if self._settings.prioritized:
            drawn["weight"] = importance_weights(
                info["sampling_weights"].reshape(-1, size), beta
            ).ravel()
        else:
            drawn["weight"] = np.ones(len(slots), np.float32)
        if self.buffer.hindsight is not None:
            self.buffer.hindsight.relabel(drawn, slots, self.buffer.sampler.generator)
        return drawn, slots

    def minibatches_a_draw(self, batch_size: int) -> int:
        """How many to sample at once. That saves overhead, but later ones see stale priorities."""
        storage = self.buffer.storage
        if storage.columns.device.type == "cpu":
            return MINIBATCHES_PER_DRAW
        return max(1, _DEVICE_BYTES_PER_DRAW // (batch_size * self.record_bytes * storage.frames))

    def store(self, batch: TensorDictBase, episode_state: dict[str, Any]) -> None:
        if LATEST not in episode_state:
            episode_state[LATEST] = torch.full((len(batch["action"]),), NO_RECORD)
        if self._goals is not None:
            self._goals.check(batch)
        self.buffer.store(batch, episode_state[LATEST].numpy())

    def latest(self, steps: int, count: int) -> tuple[np.ndarray, dict[str, Any]]:
        """Return the rewards of the newest `steps` steps, and about `count` transitions."""
        storage = self.buffer.storage
        most_records = steps * (1 + storage.frames)  # if each step opened an episode
        slots = storage.slots(max(storage.oldest, storage.written - most_records), storage.written)
        slots = slots[storage.is_whole(slots)][-steps:]
        spaced = slots[:: 1 + len(slots) // count]
        return storage.columns.arrays["reward"][slots], storage.get(spaced)

    def rewards(self) -> np.ndarray:
        """Every reward that can be drawn, among zeros for the other slots."""
        storage = self.buffer.storage
        own = storage.columns.arrays["reward"][: storage.written]
        return own if self._demonstrations is None else np.r_[own, self._demonstrations.rewards()]

    def save_to(self, folder: PathLike | None) -> None:
        """Keep a copy of the buffer there from now on; with None, nowhere."""
        if (folder is None) != (self.buffer.files is None):
            self.buffer.save_to(folder)

    def checkpoint(self) -> dict[str, Any]:
        saved = self.buffer.checkpoint(with_records=self._settings.save)
        self._checkpointed_files = saved["files"]
        saved["reward_sizes"] = asdict(self.reward_sizes)
        return saved | {"ends_at_goal": self._goals is not None and self._goals.ends_at_goal}

    def restore(self, saved: dict[str, Any], folder: PathLike | None) -> str | None:
        """Load a `checkpoint`. If some records are lost, return the reason."""
        if self._goals is not None:  # the episodes that showed it may have left the buffer
            self._goals.ends_at_goal = saved["ends_at_goal"]
        self.reward_sizes = RewardSizes(**saved["reward_sizes"])
        return self.buffer.restore(saved, folder)

    def remove_unused_files(self, folder: Path) -> None:
        """Call this once the latest checkpoint is safe."""
        remove_all_but(folder, self._checkpointed_files)


def _joined(first: dict[str, Any], second: dict[str, Any], order: np.ndarray) -> dict[str, Any]:
    """Concatenate two samples and reorder them. Their padding and their masks may differ."""
    joined: dict[str, Any] = {}
    for name in first:
        is_nested = isinstance(first[name], dict)
        pair = [x[name] if is_nested else {name: x[name]} for x in (first, second)]
        arrays = concatenate([{key: np.asarray(x) for key, x in side.items()} for side in pair])
        arrays = {key: x[order] for key, x in arrays.items()}
        joined[name] = arrays if is_nested else arrays[name]
    return joined


def device_of_replay(
    replay: Replay, of_envs: torch.device, of_learner: torch.device
) -> torch.device:
    if replay.on_device is None:
        return CPU if replay.folder or replay.hindsight else of_envs
    return of_learner if replay.on_device else CPU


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
    needed = size * record_bytes(observations, observations.actions, frames)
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
