"""The LightningDataModule that owns the envs and serves collected batches."""

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal, get_args

import torch
from lightning import LightningDataModule
from tensordict import TensorDictBase
from torchrl.collectors import BaseCollector

from lit_rl.cores import torch_threads
from lit_rl.data.collector import FastCollector
from lit_rl.data.stock import stock_collector
from lit_rl.envs.backends import Backend, open_envs
from lit_rl.envs.batch import CannotRestore, EnvBatch
from lit_rl.envs.recipe import EnvRecipe
from lit_rl.errors import check_choice, check_range
from lit_rl.functional.returns import episode_sums
from lit_rl.notices import log
from lit_rl.settings import as_data

if TYPE_CHECKING:
    from lit_rl.trainer import Trainer

CollectorKind = Literal["fast", "torchrl"]
MAX_ENVS = 65_536


class EnvDataModule(LightningDataModule):
    """The environment to train on.

    Args:
        env: A Gymnasium id, `module:Id` to import a module first, or a function that makes an env.
        num_envs: Copies of the env on each rank.
        env_kwargs: Arguments for the env.
        eval_env_kwargs: Laid over `env_kwargs` for evaluation.
        wrappers: Gymnasium wrappers, innermost first: class paths, or `class_path` and `init_args`.
        backend: `auto` steps natively where it can; `in_process` always steps through Gymnasium.
        collector: `fast` is ours; `torchrl` is TorchRL's stock `Collector`.
        restore_episodes: On resuming, replay the episodes in progress. Turn it off for an env
            that acts on the world.
    """

    trainer: "Trainer"

    def __init__(
        self,
        env: str | Callable[..., Any],
        num_envs: int = 8,
        env_kwargs: dict[str, Any] | None = None,
        eval_env_kwargs: dict[str, Any] | None = None,
        wrappers: list[Any] | None = None,
        backend: Backend = "auto",
        collector: CollectorKind = "fast",
        restore_episodes: bool = True,
    ) -> None:
        super().__init__()
        check_range("data.num_envs", num_envs, at_least=1, at_most=MAX_ENVS)
        check_choice("data.backend", backend, get_args(Backend))
        check_choice("data.collector", collector, get_args(CollectorKind))
        self.recipe = EnvRecipe(env, env_kwargs or {}, wrappers or [])
        self.eval_env_kwargs = eval_env_kwargs or {}
        self.num_envs, self.backend, self.collector_kind = num_envs, backend, collector
        self.restore_episodes = restore_episodes
        self.envs: EnvBatch
        self.collector: BaseCollector

    def settings(self) -> dict[str, Any]:
        """The `data` section of the run's config."""
        return as_data(
            {
                "env": self.recipe.env,
                "num_envs": self.num_envs,
                "env_kwargs": self.recipe.kwargs,
                "eval_env_kwargs": self.eval_env_kwargs,
                "wrappers": self.recipe.wrappers,
                "backend": self.backend,
                "collector": self.collector_kind,
                "restore_episodes": self.restore_episodes,
            }
        )

    def setup(self, stage: str) -> None:
        count = self.num_envs if self.collector_kind == "fast" else 1  # one, for its spaces
        self.envs = open_envs(self.recipe, count, self.backend, self.trainer.cores)

    def open_eval_envs(self, num_envs: int) -> EnvBatch:
        recipe = self.recipe.overlaid(self.eval_env_kwargs)
        return open_envs(recipe, num_envs, self.backend, self.trainer.cores)

    def open_collector(self) -> None:
        algorithm = self.trainer.algorithm
        policy, steps = algorithm.policy, algorithm.rollout_steps
        if self.collector_kind == "fast":
            self.collector = FastCollector(self.envs, algorithm.actor, steps)
            log.info(f"Envs: {self.num_envs} {self.envs.summary}.")
        else:
            self.collector = stock_collector(self.recipe, self.num_envs, policy, steps)
            log.info(f"Envs: {self.num_envs} stepped by TorchRL's stock collector.")

    def start_episodes(self, seed: int) -> None:
        self.collector.set_seed(seed)
        if self.collector_kind == "torchrl":
            self.collector.reset()  # or it would act on an observation from before the seeding
        self._returns, self._lengths = torch.zeros(2, self.num_envs, dtype=torch.float64)

    def state_dict(self) -> dict[str, Any]:
        """This rank's episodes in progress."""
        if self.collector_kind != "fast":
            return {}
        totals = {"returns": self._returns, "lengths": self._lengths}
        return {"collector": self.collector.state_dict(), **totals}

    def restore(self, state: dict[str, Any]) -> str | None:
        """Go on with the episodes of a `state_dict`, or return why that can't be done."""
        if not state:
            return "TorchRL's collectors don't save their envs"
        if not self.restore_episodes:
            return "data.restore_episodes is false"
        try:
            self.collector.load_state_dict(state["collector"])
        except CannotRestore as reason:
            return str(reason)
        self._returns, self._lengths = state["returns"], state["lengths"]
        return None

    def train_dataloader(self) -> "_Batches":
        algorithm = self.trainer.algorithm
        steps_a_batch = self.num_envs * algorithm.rollout_steps * self.trainer.world_size
        remaining = self.trainer.total_steps - algorithm.env_steps
        return _Batches(self._batches, max(0, math.ceil(remaining / steps_a_batch)))

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        """Batches stay on the CPU, where the policy normalises them before it moves them."""
        return batch

    def close(self) -> None:
        if (collector := vars(self).pop("collector", None)) is not None:
            collector.shutdown()
        if envs := vars(self).pop("envs", None):
            envs.close()

    def _batches(self) -> Iterator[TensorDictBase]:
        batches = iter(self.collector)
        threads = self.trainer.algorithm.threads_for(self.num_envs)
        while True:
            with torch_threads(threads):
                batch = self._with_episode_totals(next(batches))
            yield batch

    def _with_episode_totals(self, batch: TensorDictBase) -> TensorDictBase:
        reward, done = batch["next", "reward"][..., 0].double(), batch["next", "done"][..., 0]
        returns, self._returns = episode_sums(reward, done, self._returns)
        lengths, self._lengths = episode_sums(torch.ones_like(reward), done, self._lengths)
        batch["next", "episode_return"], batch["next", "episode_length"] = returns, lengths
        return batch


class _Batches:
    """Has a length, or else Lightning would fetch ahead and make each batch one update stale."""

    def __init__(self, start: Callable[[], Iterator[TensorDictBase]], count: int) -> None:
        self._start, self._count = start, count

    def __iter__(self) -> Iterator[TensorDictBase]:
        return self._start()

    def __len__(self) -> int:
        return self._count
