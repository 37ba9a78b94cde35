"""What a session needs from a source of batches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from lightning import LightningDataModule
from tensordict import TensorDictBase

from lit_rl.data.datasets.episodes import Dataset
from lit_rl.data.env_changes import Which
from lit_rl.data.episodes import EpisodeTracker, Summary, totals_of
from lit_rl.data.resumable import Choose
from lit_rl.envs.backends import Backend
from lit_rl.envs.batch import EnvBatch
from lit_rl.envs.bindings import Fingerprints
from lit_rl.envs.commands import Command
from lit_rl.envs.recipe import EnvRecipe
from lit_rl.envs.spaces.observations import MASK
from lit_rl.policy.policy import Policy
from lit_rl.utils.errors import InputError, RunError
from lit_rl.utils.process_state import EnvGlobals
from lit_rl.utils.processes import ranks
from lit_rl.utils.processes.cores import torch_threads
from lit_rl.utils.processes.failures import ENV_ERRORS, for_others
from lit_rl.utils.seeding import Stream, seed_globals, spawn_seed
from lit_rl.utils.transfers import CPU

_ENDLESS = 2**40  # batches


class BatchSource(LightningDataModule):
    """Serves [envs, steps] batches, each collected with the policy as it is at that moment."""

    has_envs = False  # with them, the policy can be evaluated
    has_fixed_batches = False  # whether all batches have one size
    is_offline = clip_rewards = False
    steps_in_a_pass = 0  # over a dataset, if it `is_offline`
    num_envs: int
    stacked_frames = 1
    observation_space: Space  # both known after `open`
    action_space: Space
    device = CPU  # where batches are made
    is_batched = False  # whether one env object is the whole batch
    has_reset_steps = False  # whether a batch may contain autoreset steps
    eval_on_training_envs = False
    # What the algorithm needs, which is set before `open`.
    info_keys: Sequence[str] = ()
    needs_rewards = True
    restore_episodes = True
    keep_replay: bool | None = None
    demonstration_set: Dataset | None = None  # known after `open_demonstrations`
    envs: EnvBatch  # if it has any
    summary: Summary  # of the latest batch
    steps_in_batch: int  # over all ranks
    met_a_mask: bool  # whether the latest batch masked out an action, on any rank
    env_globals: EnvGlobals

    def __init__(self) -> None:
        super().__init__()
        self.episode_state: dict[str, Any] = {}  # the learner's state for episodes in progress
        self.has_failed = False  # whether an env failed on any rank; all ranks agree on it
        self.is_rewound = False
        self.files: dict[str, str] = {}  # the files that the envs' arguments name, by relative path

    def settings(self) -> dict[str, Any]:
        """The `data` section of the run's config."""
        raise NotImplementedError

    def fingerprints(self) -> Fingerprints:
        """Hashes of what decides the task, but is not in `settings`. Known after `open`."""
        return {}

    def open(self, seed: int, rank: int, cores: int, device: torch.device) -> None:
        self.seed, self.rank, self.cores, self.learner_device = seed, rank, cores, device
        self.has_failed = self.is_rewound = False
        self.env_globals, self.polls = EnvGlobals(device), ranks.Polls()
        self._before_batch: tuple[dict[str, torch.Tensor], EpisodeTracker] | None = None

    def move_learner_to_cpu(self) -> None:
        self.learner_device = CPU
        self.env_globals.forget_device()

    def connect(
        self, policy: Policy, actor: Callable[..., Choose], steps: int, threads: int
    ) -> None:
        """Set up collection of `steps` steps per env and batch, acting on `threads` threads.

        Given a batch's first arguments, `actor` returns a fast form of `policy.choose`.
        """
        self.policy, self._threads = policy, threads

    def batches(self) -> Iterator[TensorDictBase]:
        raise NotImplementedError

    def shape_for_learning(self, outcomes: TensorDictBase) -> None:
        """Change the rewards and done flags under `next`, after raw returns are recorded."""

    def eval_envs(self, world_size: int) -> tuple[Backend, EnvRecipe]:
        """How to make the envs for evaluation, if it `has_envs`."""
        raise NotImplementedError

    def call_envs(
        self, method: str, /, *arguments: Any, on: Which = "training", **keywords: Any
    ) -> list[Any]:
        raise InputError(f"There are no envs to call {method} on")

    def set_env_attr(self, name: str, value: Any, on: Which = "training") -> None:
        raise InputError(f"There are no envs to set {name} on")

    def holds_whole_numbers(self, name: str) -> bool:
        """False if the envs' attribute `name`, or its setter's argument, is known to be a float."""
        return True

    def env_method(self, name: str) -> Callable[..., Any] | None:
        """The method `name` of a spare env. Use it only if it ignores the env's state."""
        return None

    def open_demonstrations(self) -> None:
        """Set `demonstration_set`, if there is one."""

    def for_evaluation(self) -> dict[str, Any]:
        """What the evaluation envs get with a policy snapshot, and what the run has changed."""
        longest = self.trainer.lightning_module.run_clock.longest_episode  # type: ignore[union-attr]
        unchanged: dict[str, Any] = {"settings": {}, "calls": 0}
        known = {"is_batched": self.is_batched, "longest_episode": longest}
        return unchanged | known | {"statistics": {}, "training": unchanged}

    def take_evaluation_calls(self) -> list[Command]:
        return []

    def start_episodes(self, env_steps: int) -> None:
        """Reseed the envs and RNGs with seeds that the run has not used before."""
        seed_globals(spawn_seed(self.seed, Stream.RANK, self.rank, env_steps))
        with self.env_globals:
            seed_globals(spawn_seed(self.seed, Stream.ENV_GLOBALS, self.rank, env_steps))
        self._episodes = EpisodeTracker(np.zeros(self.num_envs), np.zeros(self.num_envs, int))
        self.episode_state.clear()

    def use_cores(self, free: int) -> None:
        """Other programs leave this many cores for collecting."""

    def keep_batch(self) -> None:
        """The learner has begun to use the latest batch."""
        self._before_batch = None

    def rewind(self) -> None:
        """Before a final checkpoint, drop an unused batch, so that a resume collects it again."""
        if self._before_batch is not None:
            generators, self._episodes = self._before_batch
            self.env_globals.torch_stream.use(generators)
            self.is_rewound = True

    def episodes_in_progress(self) -> dict[str, Any]:
        """This rank's episode state. Lightning would save a `state_dict` from rank 0 only."""
        return asdict(self._episodes)

    def restore_envs(self, state: dict[str, Any]) -> None:
        """Restore the env state that outlasts episodes. Called before `connect`."""

    def restore(self, state: dict[str, Any]) -> str | None:
        """Continue the saved `episodes_in_progress`, or return the reason why it can't."""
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
        """Batches stay where they were made. The policy moves what it has normalised."""
        return batch

    def _scored_batches(self) -> Iterator[TensorDictBase]:
        batches = self.batches()
        while True:
            self._before_batch = self.env_globals.torch_stream.in_use(), self._episodes.copy()
            batch = self._next_on_every_rank(batches)
            self.shape_for_learning(batch["next"])
            yield batch

    def _summarize(self, batch: TensorDictBase) -> Summary:
        outcomes = batch["next"]
        masked = self.has_fixed_batches and MASK in batch and not batch[MASK].all()
        ended = self._episodes.ended_in(outcomes)
        failed = int(outcomes["failed"].sum()) if "failed" in outcomes else None
        lengths = max((x.length for x in ended), default=0), int(self._episodes.lengths.max())
        return Summary(outcomes["done"].numel(), masked, totals_of(ended), *lengths, failed)

    def _next_on_every_rank(self, batches: Iterator[TensorDictBase]) -> TensorDictBase:
        """If the envs of one rank fail, all ranks raise here, and so can save together."""
        steps, masked, failure = 0, False, None
        try:
            with torch_threads(self._threads):
                batch = next(batches)
            self.summary = self._summarize(batch)
            steps, masked = self.summary.steps, self.summary.masked
        except ENV_ERRORS as error:
            failure = error
        counts, masks, failed = self.polls.gather_with(steps, masked, failure is not None)
        if any(failed):
            self.has_failed, of_another = True, ranks.first_of(for_others(failure))
            raise failure or of_another or RunError("The envs of a rank have failed")
        self.steps_in_batch, self.met_a_mask = int(sum(counts)), any(masks)
        return batch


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
