"""The LightningDataModule that owns the envs and their collector."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, get_args

import torch
from tensordict import TensorDictBase

from lit_rl.config_values import as_data
from lit_rl.data.base import BatchSource
from lit_rl.data.collector import Choose, FastCollector
from lit_rl.data.stock import StockCollector
from lit_rl.envs import arguments
from lit_rl.envs.backends import STEP_TIMEOUT, Backend, BackendName
from lit_rl.envs.batch import EnvBatch
from lit_rl.envs.copies import check_alike
from lit_rl.envs.recipe import EnvRecipe
from lit_rl.envs.with_memory import with_memory
from lit_rl.errors import CannotRestore, InputError, check_choice, check_range
from lit_rl.notices import log
from lit_rl.policy.policy import Policy
from lit_rl.processes import ranks
from lit_rl.seeding import Stream, seed_globals, spawn_seed
from lit_rl.spaces.parts import Arrays

CollectorKind = Literal["fast", "torchrl"]
MAX_ENVS = 65_536
_PASS_IT = "Pass it again, from Python."


class EnvDataModule(BatchSource):
    """The environment to train on.

    Args:
        env: A Gymnasium id; `module:Name` for an id, class or function in a module; or a function.
            A function may return a Gymnasium env or a TorchRL `EnvBase`.
        num_envs: Copies of the env on each rank.
        env_kwargs: Arguments for the env.
        eval_env_kwargs: Laid over `env_kwargs` for evaluation.
        wrappers: Gymnasium wrappers, innermost first: class paths, or `class_path` and `init_args`.
        ignore_keys: Parts of the observation that the policy does not see, such as `sensors/gps`.
        clip_rewards: Learn from rewards limited to -1..1. Scores stay raw.
        life_loss_terminals: Learn as if the episode ended whenever `info["lives"]` falls. The game
            goes on, and scores stay whole.
        backend: `auto` steps natively where it can; `workers` uses processes, for slow envs.
        num_workers: Processes for `workers`; by default one for each env, up to 16.
        step_timeout: Seconds that a worker may take over a step.
        restart_failed_envs: Step the envs in workers, and replace one whose env raises, dies,
            times out or gives a NaN. Its episodes count as truncated.
        collector: `fast` is ours; `torchrl` is TorchRL's stock one, multi-process with `workers`.
        restore_episodes: On resuming, replay the episodes in progress. Turn it off for an env
            that acts on the world.
    """

    has_envs = True

    def __init__(
        self,
        env: str | Callable[..., Any],
        num_envs: int = 8,
        *,
        env_kwargs: dict[str, Any] | None = None,
        eval_env_kwargs: dict[str, Any] | None = None,
        wrappers: list[Any] | None = None,
        ignore_keys: list[str | int] | None = None,
        clip_rewards: bool = False,
        life_loss_terminals: bool = False,
        backend: BackendName = "auto",
        num_workers: int | None = None,
        step_timeout: float = STEP_TIMEOUT,
        restart_failed_envs: bool = False,
        collector: CollectorKind = "fast",
        restore_episodes: bool = True,
    ) -> None:
        super().__init__()
        check_range("data.num_envs", num_envs, at_least=1, at_most=MAX_ENVS)
        check_choice("data.collector", collector, get_args(CollectorKind))
        if restart_failed_envs and collector != "fast":
            raise InputError("data.restart_failed_envs needs data.collector fast")
        ignored = [str(key) for key in ignore_keys or []]
        env_kwargs = arguments.restored(env_kwargs or {}, "data.env_kwargs", _PASS_IT)
        wrappers = arguments.restored_wrappers(wrappers or [], _PASS_IT)
        self.recipe = EnvRecipe(env, env_kwargs, wrappers, ignored)
        self.eval_env_kwargs = arguments.restored(
            eval_env_kwargs or {}, "data.eval_env_kwargs", _PASS_IT
        )
        self.clip_rewards, self.life_loss_terminals = clip_rewards, life_loss_terminals
        self.backend = Backend(backend, num_workers, step_timeout, restart_failed_envs)
        self.num_envs, self.collector_kind = num_envs, collector
        self.restore_episodes = restore_episodes
        self.envs: EnvBatch
        self.collector: FastCollector | StockCollector

    def settings(self) -> dict[str, Any]:
        return as_data(
            {
                "env": self.recipe.env,
                "num_envs": self.num_envs,
                "env_kwargs": arguments.recorded(self.recipe.kwargs),
                "eval_env_kwargs": arguments.recorded(self.eval_env_kwargs),
                "wrappers": arguments.recorded_wrappers(self.recipe.wrappers),
                "ignore_keys": self.recipe.ignore_keys,
                "clip_rewards": self.clip_rewards,
                "life_loss_terminals": self.life_loss_terminals,
                "backend": self.backend.name,
                "num_workers": self.backend.num_workers,
                "step_timeout": self.backend.step_timeout,
                "restart_failed_envs": self.backend.restarts,
                "collector": self.collector_kind,
                "restore_episodes": self.restore_episodes,
            }
        )

    def arguments_in_format_1(self) -> dict[str, Any]:
        given = {"env_kwargs": self.recipe.kwargs, "wrappers": self.recipe.wrappers}
        return as_data(given | {"eval_env_kwargs": self.eval_env_kwargs})

    def open(self, seed: int, rank: int, cores: int, device: torch.device) -> None:
        super().open(seed, rank, cores, device)
        self.files = arguments.relative_files([self.recipe.kwargs, self.eval_env_kwargs])
        self._own_recipe = self.recipe.from_index(rank * self.num_envs)
        given = arguments.recorded(self.recipe.kwargs)
        with self.env_globals:
            seed_globals(spawn_seed(seed, Stream.CONSTRUCTION, rank))
            if self.collector_kind == "fast":
                self.envs = self.backend.open(self._own_recipe, self.num_envs, cores)
            else:  # only for its spaces: the stock collector makes envs of its own
                self.envs = Backend("in_process").open(self._own_recipe, 1, 1)
                self.envs.close()
        for name, value in arguments.recorded(self.recipe.kwargs).items():
            if repr(value) != repr(given[name]):
                log.warning(
                    f"Making the envs changed data.env_kwargs.{name}, which all of them share. "
                    "If that is not meant, copy it in the env."
                )
        if self.collector_kind == "fast" and (size := self.envs.num_envs) != self.num_envs:
            raise InputError(f"The env is a batch of {size}: set data.num_envs to that")
        spaces = ranks.gather((self.envs.observation_space, self.envs.action_space))
        check_alike(spaces, "rank")
        self.observation_space, self.action_space = spaces[0]  # bounds decide how a Box is read
        for warning in self.envs.warnings:
            log.warning(warning)
        self.stacked_frames = self.envs.stacked_frames

    def eval_envs(self, world_size: int) -> tuple[Backend, EnvRecipe]:
        recipe = self.recipe.unwatched().overlaid(self.eval_env_kwargs)
        # Their indices follow those of every rank's training envs.
        first_index = (world_size + self.rank) * self.num_envs
        backend = self.backend.for_scoring(self.collector_kind)
        return backend, recipe.from_index(first_index)

    def call_envs(self, method: str, *arguments: Any) -> None:
        if self.collector_kind != "fast":
            raise InputError(f"Calling {method} on the envs needs data.collector fast")
        if isinstance(collector := vars(self).get("collector"), FastCollector):
            collector.note_change()
        with self.env_globals:
            self.envs.call(method, *arguments)

    def connect(
        self, policy: Policy, actor: Callable[[Arrays], Choose], steps: int, threads: int
    ) -> None:
        super().connect(policy, actor, steps, threads)
        if self.collector_kind == "fast":
            envs = with_memory(self.envs, policy.memory_width)
            self.collector = FastCollector(envs, actor, steps, self.env_globals)
            log.info(f"Envs: {self.num_envs} {self.envs.summary}.")
            return
        if policy.memory_width:
            raise InputError("model.network.memory needs data.collector fast")
        # Each of TorchRL's workers loads torch, so by default there are few.
        workers = self.backend.num_workers or (1 if self.num_envs % 2 else 2)
        self.collector = StockCollector(
            self._own_recipe,
            getattr(self.envs, "translator", None),
            policy,
            (self.num_envs, steps),
            workers if self.backend.name == "workers" else 0,
            self.env_globals,
        )
        log.info(
            f"Envs: {self.num_envs} stepped by TorchRL's {type(self.collector.inner).__name__}."
        )

    def start_episodes(self, env_steps: int) -> None:
        super().start_episodes(env_steps)
        self.collector.set_seed(spawn_seed(self.seed, Stream.ENVS, self.rank, env_steps))

    def batches(self) -> Iterator[TensorDictBase]:
        return iter(self.collector)

    def shape_for_learning(self, outcomes: TensorDictBase) -> None:
        if self.clip_rewards:
            outcomes["reward"] = outcomes["reward"].clamp(-1, 1)
        if self.life_loss_terminals:
            if "life_lost" not in outcomes:
                need = 'info["lives"]' if self.collector_kind == "fast" else "data.collector fast"
                raise InputError(f"data.life_loss_terminals needs {need}")
            outcomes["episode_ended"] = outcomes["done"]
            for name in ("terminated", "done"):
                outcomes[name] = outcomes[name] | outcomes["life_lost"]

    def episodes_in_progress(self) -> dict[str, Any]:
        if isinstance(self.collector, StockCollector):
            return {}
        collector = self.collector
        state = collector.state_before_batch() if self.is_rewound else collector.state_dict()
        return super().episodes_in_progress() | {"collector": state}

    def restore(self, state: dict[str, Any]) -> str | None:
        if isinstance(self.collector, StockCollector):
            return "TorchRL's collectors don't save their envs"
        if not self.restore_episodes:
            return "data.restore_episodes is false"
        if state["collector"] is None:
            return "the envs had failed"
        try:
            self.collector.load_state_dict(state["collector"])
        except CannotRestore as reason:
            return str(reason)
        return super().restore(state)

    def close(self) -> None:
        if (collector := vars(self).pop("collector", None)) is not None:
            collector.shutdown()
        if envs := vars(self).pop("envs", None):
            with self.env_globals:
                envs.close()
