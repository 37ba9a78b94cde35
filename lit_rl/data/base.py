"""What a session needs from a source of batches."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from lightning import LightningDataModule
from tensordict import TensorDictBase

from lit_rl.data.collector import Choose
from lit_rl.data.episodes import EpisodeTracker
from lit_rl.envs.backends import Backend
from lit_rl.envs.recipe import EnvRecipe
from lit_rl.errors import InputError, RunError
from lit_rl.policy.playing import Episode
from lit_rl.policy.policy import Policy
from lit_rl.processes.cores import torch_threads
from lit_rl.seeding import Stream, seed_globals, spawn_seed
from lit_rl.spaces.parts import Arrays

_ENDLESS = 2**40  # batches


class BatchSource(LightningDataModule):
    """Serves [envs, steps] batches, each collected with the policy as it is at that moment."""

    has_envs = False  # with them, batches have one size and the policy can be evaluated
    num_envs: int
    stacked_frames = 1
    observation_space: Space  # both known after `open`
    action_space: Space
    ended_episodes: list[tuple[int, Episode]]  # in the latest batch, each with its last step

    def __init__(self) -> None:
        super().__init__()
        self.episode_state: dict[str, Any] = {}  # what a learner keeps about episodes in progress
        self.on_failure: Callable[[], None] | None = None  # called before an env's error goes on
        self.has_failed = False

    def settings(self) -> dict[str, Any]:
        """The `data` section of the run's config."""
        raise NotImplementedError

    def open(self, seed: int, rank: int, cores: int) -> None:
        self.seed, self.rank, self.cores, self.has_failed = seed, rank, cores, False

    def connect(
        self, policy: Policy, actor: Callable[[Arrays], Choose], steps: int, threads: int
    ) -> None:
        """Collect `steps` of each env for a batch, acting on this many of torch's threads.

        Given a batch's first observations, `actor` returns a fast form of `policy.choose`.
        """
        self.policy, self._threads = policy, threads

    def batches(self) -> Iterator[TensorDictBase]:
        raise NotImplementedError

    def shape_for_learning(self, outcomes: TensorDictBase) -> None:
        """Change the rewards and ends under a batch's `next`, once its scores have been taken."""

    def eval_envs(self, world_size: int) -> tuple[Backend, EnvRecipe]:
        """How to make the envs for evaluation, if it `has_envs`."""
        raise NotImplementedError

    def call_envs(self, method: str, *arguments: Any) -> None:
        """Call a method of each env that this rank trains on."""
        raise InputError(f"There are no envs to call {method} on")

    def start_episodes(self, env_steps: int) -> None:
        """Start the envs and generators on streams that no earlier part of the run has used."""
        seed_globals(spawn_seed(self.seed, Stream.RANK, self.rank, env_steps))
        self._episodes = EpisodeTracker(np.zeros(self.num_envs), np.zeros(self.num_envs, int))
        self.episode_state.clear()

    def episodes_in_progress(self) -> dict[str, Any]:
        """This rank's. Not as `state_dict`, of which Lightning keeps only the first rank's."""
        return asdict(self._episodes)

    def restore(self, state: dict[str, Any]) -> str | None:
        """Go on with `episodes_in_progress`, or return why that can't be done."""
        self._episodes = EpisodeTracker(state["returns"], state["lengths"])
        return None

    def close(self) -> None:
        """Release what is held. Called however the fit ends."""

    def train_dataloader(self) -> "_Sized":
        return _Sized(self._scored_batches())

    def val_dataloader(self) -> "_OneEvaluation":
        return _OneEvaluation()

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        """Batches stay on the CPU, where the policy normalises them before it moves them."""
        return batch

    def _scored_batches(self) -> Iterator[TensorDictBase]:
        batches = self.batches()
        while True:
            try:
                with torch_threads(self._threads):
                    batch = next(batches)
            except (Exception, SystemExit) as error:
                self.has_failed = True
                if self.on_failure is not None:
                    self.on_failure()
                if isinstance(error, SystemExit):  # its status may be 0, as if the run were done
                    raise RunError(f"An env called sys.exit({error.code!r})") from error
                raise
            self.ended_episodes = self._episodes.ended_in(batch["next"])
            self.shape_for_learning(batch["next"])
            yield batch


class _Sized:
    """Has a length, or else Lightning would fetch ahead and make each batch one update stale."""

    def __init__(self, batches: Iterator[TensorDictBase]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[TensorDictBase]:
        return self._batches  # each epoch goes on where the last one ended

    def __len__(self) -> int:
        return _ENDLESS


class _OneEvaluation:
    """A validation loop has one batch, which the evaluation callback fills with its episodes."""

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        yield {}

    def __len__(self) -> int:
        return 1
