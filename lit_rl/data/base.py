"""What the trainer needs from a source of batches."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium import Space
from lightning import LightningDataModule
from tensordict import TensorDictBase

from lit_rl.data.episodes import EpisodeTracker
from lit_rl.envs.backends import Backend
from lit_rl.envs.recipe import EnvRecipe
from lit_rl.errors import InputError
from lit_rl.policy.playing import Episode
from lit_rl.processes.cores import torch_threads

if TYPE_CHECKING:
    from lit_rl.training.trainer import Trainer

_STEPS_THAT_REPAY_A_SWITCH = 8  # from the update's number of threads to the one that suits acting


class BatchSource(LightningDataModule):
    """Serves [envs, steps] batches, each collected with the policy as it is at that moment."""

    trainer: "Trainer"
    has_envs = False  # with them, batches have one size and the policy can be evaluated
    num_envs: int
    stacked_frames = 1
    observation_space: Space  # both known after `setup`
    action_space: Space
    ended_episodes: list[tuple[int, Episode]]  # in the latest batch, each with its last step

    def settings(self) -> dict[str, Any]:
        """The `data` section of the run's config."""
        raise NotImplementedError

    def batches(self) -> Iterator[TensorDictBase]:
        raise NotImplementedError

    def shape_for_learning(self, outcomes: TensorDictBase) -> None:
        """Change the rewards and ends under a batch's `next`, once its scores have been taken."""

    def eval_envs(self) -> tuple[Backend, EnvRecipe]:
        """How to make the envs for evaluation, if it `has_envs`."""
        raise NotImplementedError

    def call_envs(self, method: str, *arguments: Any) -> None:
        """Call a method of each env that this rank trains on."""
        raise InputError(f"There are no envs to call {method} on")

    def open_collector(self) -> None:
        """Called once the policy has its weights."""

    def start_episodes(self, seed: int) -> None:
        self._episodes = EpisodeTracker(np.zeros(self.num_envs), np.zeros(self.num_envs, int))

    def state_dict(self) -> dict[str, Any]:
        """This rank's episodes in progress."""
        return asdict(self._episodes)

    def restore(self, state: dict[str, Any]) -> str | None:
        """Go on with the episodes of a `state_dict`, or return why that can't be done."""
        self._episodes = EpisodeTracker(state["returns"], state["lengths"])
        return None

    def close(self) -> None:
        """Release what is held. Called however the fit ends."""

    def train_dataloader(self) -> "_Sized":
        remaining = self.trainer.total_steps - self.trainer.algorithm.env_steps
        return _Sized(self._scored_batches, at_most=max(0, remaining))

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        """Batches stay on the CPU, where the policy normalises them before it moves them."""
        return batch

    def _scored_batches(self) -> Iterator[TensorDictBase]:
        batches, algorithm = self.batches(), self.trainer.algorithm
        brief = algorithm.rollout_steps < _STEPS_THAT_REPAY_A_SWITCH
        threads = algorithm.threads_for(algorithm.minibatch_size if brief else self.num_envs)
        while True:
            with torch_threads(threads):
                batch = next(batches)
            self.ended_episodes = self._episodes.ended_in(batch["next"])
            self.shape_for_learning(batch["next"])
            yield batch


class _Sized:
    """Has a length, or else Lightning would fetch ahead and make each batch one update stale."""

    def __init__(self, start: Callable[[], Iterator[TensorDictBase]], at_most: int) -> None:
        self._start, self._at_most = start, at_most

    def __iter__(self) -> Iterator[TensorDictBase]:
        return self._start()

    def __len__(self) -> int:
        return self._at_most
