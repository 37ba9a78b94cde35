"""Making an off-policy algorithm's replay buffer, and filling it with what came before."""

from collections.abc import Iterator
from os import PathLike
from typing import Any

import torch
from tensordict import TensorDictBase

from lit_rl.algorithms.refusals import sequence_length
from lit_rl.data.base import BatchSource
from lit_rl.data.datasets.streams import end_to_end
from lit_rl.data.replay.buffer import ReplayBuffer
from lit_rl.data.replay.hindsight import ACHIEVED, DESIRED, Goals
from lit_rl.data.replay.settings import Replay
from lit_rl.envs.spaces.observations import MASK, is_observation_key
from lit_rl.utils.notices import log
from lit_rl.utils.processes import ranks
from lit_rl.utils.seeding import Stream, spawn_seed
from lit_rl.utils.transfers import CPU


def device_of_replay(
    replay: Replay, of_envs: torch.device, of_learner: torch.device
) -> torch.device:
    if replay.on_device is None:
        return CPU if replay.folder or replay.hindsight else of_envs
    return of_learner if replay.on_device else CPU


def new_buffer(module: Any, data: BatchSource, seed: int, device: torch.device) -> ReplayBuffer:
    codec, goals = module.policy.observations, None
    if module.replay.hindsight:
        reward, terminated = map(data.env_method, ("compute_reward", "compute_terminated"))
        goals = Goals(codec, reward, terminated, data.clip_rewards)
        # Achieved goals become desired ones, so the statistics of the real goals would clip them.
        module.policy.normalizers.pool(ACHIEVED, DESIRED)
    sizes = module.replay, module.buffer_size, module.gamma, codec, data.stacked_frames
    seed = spawn_seed(seed, Stream.REPLAY, data.rank, module.env_steps)
    buffer = ReplayBuffer(*sizes, seed, device, goals, sequence_length(module))
    buffer.record_bytes += 4 * module.policy.memory_width
    return buffer


def load_demonstrations(module: Any, data: BatchSource, is_new_run: bool) -> None:
    """Use this fit's demonstrations, if it has any, in place of an earlier fit's."""
    policy, dataset = module.policy, data.demonstration_set
    if dataset is None:
        module.replay_buffer.set_demonstrations([], 0)
        return

    def episodes() -> Iterator[TensorDictBase]:
        for index in range(len(dataset.lengths)):
            batch = end_to_end([dataset[index]])
            if data.clip_rewards:
                batch["next", "reward"] = batch["next", "reward"].clamp(-1, 1)
            policy.masked |= MASK in batch and not batch[MASK].all()
            if is_new_run:  # they may reach states that early rollouts do not
                seen = {key: x[0] for key, x in batch.items() if is_observation_key(key)}
                policy.normalizers.update(seen)
            yield batch

    records = int(dataset.lengths.sum()) + len(dataset.lengths)
    module.replay_buffer.set_demonstrations(episodes(), records)
    log.info(f"Demonstrations: {dataset.summary}.")


def restore_buffer(module: Any, saved: dict[str, Any] | None, folder: PathLike | None) -> None:
    """Restore as much of the replay buffer as was saved. All ranks call this together."""
    buffer = module.replay_buffer
    reason = "this rank saved none" if saved is None else buffer.restore(saved, folder)
    if (reason := ranks.first_of(reason)) is None:
        return
    effect, sizes = "has lost its oldest steps", ranks.gather(buffer.transitions)
    if min(sizes) * len(sizes) <= module.learning_starts:
        module.run_clock.filling_since = module.env_steps
        effect = f"refills for {module.learning_starts:,} steps before updates go on"
    log.warning(f"This resume is not exact: the replay buffer {effect}, because {reason}.")
