"""Creating a rank's replay buffer, and loading any demonstrations into it."""

from collections.abc import Iterator

import torch
from tensordict import TensorDictBase

from lit_rl.data.base import BatchSource
from lit_rl.data.datasets.episodes import Dataset
from lit_rl.data.datasets.streams import end_to_end
from lit_rl.data.replay.experience import Experience
from lit_rl.data.replay.hindsight import ACHIEVED, DESIRED, Goals
from lit_rl.envs.spaces.observations import MASK, is_observation_key
from lit_rl.trainer.learner import Learner
from lit_rl.utils.notices import log


def new_experience(
    module: Learner, data: BatchSource, seed: int, device: torch.device
) -> Experience:
    codec, goals = module.policy.observations, None
    if module.replay.hindsight:
        reward, terminated = map(data.env_method, ("compute_reward", "compute_terminated"))
        goals = Goals(codec, reward, terminated, data.clip_rewards)
        # Achieved goals become desired ones, so the statistics of the real goals would clip them.
        module.policy.normalizers.pool(ACHIEVED, DESIRED)
    sizes = module.replay, module.buffer_size, module.gamma, codec, data.stacked_frames
    return Experience(*sizes, seed, device, goals)


def load_demonstrations(
    module: Learner, data: BatchSource, dataset: Dataset | None, is_new_run: bool
) -> None:
    """Use this fit's demonstrations, if it has any, in place of an earlier fit's."""
    module.experience.drop_demonstrations()
    if dataset is not None:
        records = int(dataset.lengths.sum()) + len(dataset.lengths)
        episodes = _episodes(dataset, module, data, is_new_run)
        module.experience.keep_demonstrations(episodes, records)
        log.info(f"Demonstrations: {dataset.summary}.")


def _episodes(
    dataset: Dataset, module: Learner, data: BatchSource, is_new_run: bool
) -> Iterator[TensorDictBase]:
    policy = module.policy
    for index in range(len(dataset.lengths)):
        batch = end_to_end([dataset[index]])
        if data.clip_rewards:
            batch["next", "reward"] = batch["next", "reward"].clamp(-1, 1)
        policy.masked |= MASK in batch and not batch[MASK].all()
        if is_new_run:  # they may reach states that early rollouts do not
            policy.normalizers.update({k: x[0] for k, x in batch.items() if is_observation_key(k)})
        yield batch
