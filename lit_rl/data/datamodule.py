"""The `data` section of a config: its arguments, their checks, and how they are saved."""

from collections.abc import Callable, Mapping
from typing import Any, get_args

from lit_rl.data.dataset_collector import no_env
from lit_rl.data.datasets.episodes import Reading, name_of_source
from lit_rl.data.datasets.tables import CsvFormat
from lit_rl.data.env_changes import EnvChanges
from lit_rl.data.env_source import CollectorKind, EnvBatchSource
from lit_rl.envs import arguments
from lit_rl.envs.agent_settings import AgentSettings
from lit_rl.envs.backends import STEP_TIMEOUT, Backend, BackendName
from lit_rl.envs.recipe import EnvRecipe
from lit_rl.envs.wrappers import for_evaluation
from lit_rl.utils.config_values import as_data, as_group
from lit_rl.utils.errors import InputError, check_choice, check_range

MAX_ENVS = 65_536
_PASS_IT = "Pass it again: a secret as a flag, and an object from Python."


class EnvDataModule(EnvBatchSource):
    """The environment to train on.

    Args:
        env: A Gymnasium id; `module:Name` for an id, class or function in a module; or a function.
            A function may return a Gymnasium env, a PettingZoo env, a TorchRL `EnvBase` or a
            batched simulator.
        num_envs: Copies of the env on each rank.
        env_kwargs: The env's arguments.
        eval_env_kwargs: Overrides of `env_kwargs` for evaluation.
        eval_on_training_envs: Evaluate on the training envs, where no more can be made. The
            episodes in progress then start anew.
        wrappers: Gymnasium wrappers, innermost first: class paths, or `class_path` and `init_args`.
        eval_wrappers: The wrappers for evaluation; by default the same, less those that only help
            training, such as `ClipReward`.
        ignore_keys: Parts of the observation that the policy does not see, such as `sensors/gps`.
        clip_rewards: Learn from rewards limited to -1..1. Scores stay raw.
        life_loss_terminals: Learn as if the episode ended whenever `info["lives"]` falls. The game
            goes on, and scores stay whole.
        backend: `auto` steps natively where it can; `split` shares the envs among this process and
            one more for each core; `workers` keeps them all out of this process.
        num_workers: Worker processes; for `workers` by default one for each env, up to 16.
        step_timeout: Seconds that a worker may take over a step.
        restart_failed_envs: Step the envs in workers, and replace one whose env raises, dies,
            times out or gives a NaN. Its episodes count as truncated.
        collector: `fast` is ours; `torchrl` is TorchRL's own one, multi-process with `workers`.
        restore_episodes: On resuming, replay the episodes in progress, for as long as the env gives
            what it gave the first time.
        keep_replay: When a resume changes the env, whether the steps in the replay buffer are still
            right. By default such a resume is refused.
        agents: For a PettingZoo env: its groups of agents, and what their policies read.
        dataset: A log, a Minari id or episodes, to learn from alone. Any env is only evaluated on.
        held_out: The share of its episodes that `BC` is scored on, and does not learn from.
        demonstrations: Any of those, to mix into each minibatch from replay.
        columns: For a log, the columns of its `observation`, `action`, `reward`, `episode` and
            so on, where they don't have those names.
        csv: How a log's CSV file is written.
    """

    def __init__(
        self,
        env: str | Callable[..., Any] | None = None,
        num_envs: int = 8,
        *,
        env_kwargs: dict[str, Any] | None = None,
        eval_env_kwargs: dict[str, Any] | None = None,
        eval_on_training_envs: bool = False,
        wrappers: list[Any] | None = None,
        eval_wrappers: list[Any] | None = None,
        ignore_keys: list[str | int] | None = None,
        clip_rewards: bool = False,
        life_loss_terminals: bool = False,
        backend: BackendName = "auto",
        num_workers: int | None = None,
        step_timeout: float = STEP_TIMEOUT,
        restart_failed_envs: bool = False,
        collector: CollectorKind = "fast",
        restore_episodes: bool = True,
        keep_replay: bool | None = None,
        agents: AgentSettings = AgentSettings(),
        dataset: Any = None,
        held_out: float = 0.0,
        demonstrations: Any = None,
        columns: dict[str, Any] | None = None,
        csv: CsvFormat = CsvFormat(),
    ) -> None:
        super().__init__()
        check_range("data.num_envs", num_envs, at_least=1, at_most=MAX_ENVS)
        check_choice("data.collector", collector, get_args(CollectorKind))
        if restart_failed_envs and collector != "fast":
            raise InputError("data.restart_failed_envs needs data.collector fast")
        if backend == "split" and collector != "fast":
            raise InputError("data.backend split needs data.collector fast")
        if eval_on_training_envs and (eval_env_kwargs or collector != "fast"):
            raise InputError(
                "data.eval_on_training_envs needs data.collector fast, and no data.eval_env_kwargs"
            )
        check_range("data.held_out", held_out, at_least=0, at_most=0.5)
        if env is None and dataset is None:
            raise InputError("Set data.env, or data.dataset")
        if env is None and (env_kwargs or eval_env_kwargs or wrappers or eval_wrappers):
            raise InputError("data.env_kwargs, eval_env_kwargs and wrappers need data.env")
        of_training_envs = eval_on_training_envs or life_loss_terminals or collector != "fast"
        if dataset is not None and of_training_envs:
            raise InputError(
                "With data.dataset there are no training envs, so leave out "
                "data.eval_on_training_envs, life_loss_terminals and collector"
            )
        self.has_envs, self.is_offline = env is not None, dataset is not None
        self.dataset, self.held_out, self.demonstrations = dataset, held_out, demonstrations
        ignored = [str(key) for key in ignore_keys or []]
        self.columns, self.csv = columns or {}, as_group("csv", CsvFormat, csv, section="data")
        if not isinstance(self.columns, Mapping):
            raise InputError("data.columns must be like {observation: [a, b], action: c}")
        self._reading = Reading(ignored, self.columns, self.csv)
        env_kwargs = arguments.restored(env_kwargs or {}, "data.env_kwargs", _PASS_IT)
        wrappers = arguments.restored_wrappers(wrappers or [], _PASS_IT)
        self.eval_wrappers = eval_wrappers and arguments.restored_wrappers(eval_wrappers, _PASS_IT)
        if eval_on_training_envs and for_evaluation(wrappers, self.eval_wrappers) != wrappers:
            raise InputError(
                "With data.eval_on_training_envs, scores would be under all of data.wrappers. "
                "If that is the task, set data.eval_wrappers to the same. To clip rewards only "
                "for learning, use data.clip_rewards."
            )
        self.agents = as_group("agents", AgentSettings, agents, section="data")
        if eval_on_training_envs and self.agents.eval_against is not None:
            raise InputError("data.agents.eval_against needs data.eval_on_training_envs false")
        self.recipe = EnvRecipe(env or no_env, env_kwargs, wrappers, ignored, agents=self.agents)
        self.eval_env_kwargs = arguments.restored(
            eval_env_kwargs or {}, "data.eval_env_kwargs", _PASS_IT
        )
        self.clip_rewards, self.life_loss_terminals = clip_rewards, life_loss_terminals
        self.backend = Backend(backend, num_workers, step_timeout, restart_failed_envs)
        self.num_envs, self.collector_kind = num_envs, collector
        self.restore_episodes, self.eval_on_training_envs = restore_episodes, eval_on_training_envs
        self.keep_replay, self._of_datasets = keep_replay, {}
        self._changes = EnvChanges(has_evaluation_envs=not eval_on_training_envs)

    def __setattr__(self, name: str, value: Any) -> None:
        is_key = name in EnvDataModule.__init__.__annotations__ and name != "collector"
        if is_key and "collector" in vars(self):
            raise InputError(
                f"data.{name} can't change during a fit. Use set_env_attr, or resume the run "
                "with the new value."
            )
        super().__setattr__(name, value)

    def settings(self) -> dict[str, Any]:
        return as_data(
            {
                "env": self.recipe.env if self.has_envs else None,
                "num_envs": self.num_envs,
                "env_kwargs": arguments.recorded(self.recipe.kwargs),
                "eval_env_kwargs": arguments.recorded(self.eval_env_kwargs),
                "eval_on_training_envs": self.eval_on_training_envs,
                "wrappers": arguments.recorded_wrappers(self.recipe.wrappers),
                "eval_wrappers": self.eval_wrappers
                and arguments.recorded_wrappers(self.eval_wrappers),
                "ignore_keys": self.recipe.ignore_keys,
                "clip_rewards": self.clip_rewards,
                "life_loss_terminals": self.life_loss_terminals,
                "backend": self.backend.name,
                "num_workers": self.backend.num_workers,
                "step_timeout": self.backend.step_timeout,
                "restart_failed_envs": self.backend.restarts,
                "collector": self.collector_kind,
                "restore_episodes": self.restore_episodes,
                "keep_replay": None,  # it answers one change, and must not answer later ones
                "agents": self.agents,
                "dataset": name_of_source(self.dataset),
                "held_out": self.held_out,
                "demonstrations": name_of_source(self.demonstrations),
                "columns": self.columns,
                "csv": self.csv,
            }
        )
