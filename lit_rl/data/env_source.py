"""Opening a rank's envs or dataset, and collecting batches from them."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any, Literal, Self

import torch
from gymnasium import Space
from tensordict import TensorDictBase

from lit_rl.data.agent_collector import AgentCollector
from lit_rl.data.base import BatchSource
from lit_rl.data.collector import FastCollector
from lit_rl.data.dataset_collector import DatasetCollector, NoEnvs
from lit_rl.data.datasets.episodes import Dataset, Reading
from lit_rl.data.env_changes import EnvChanges, Which, as_saved
from lit_rl.data.episodes import Summary
from lit_rl.data.resumable import Choose, ResumableCollector
from lit_rl.data.tensor_collector import TensorCollector
from lit_rl.data.torchrl_collector import TorchRLCollector
from lit_rl.envs import arguments
from lit_rl.envs.agent_settings import AgentSettings
from lit_rl.envs.backends import Backend
from lit_rl.envs.batched import BatchedEnvs
from lit_rl.envs.bindings import DEMONSTRATIONS, Fingerprints, fingerprints
from lit_rl.envs.commands import Command, NeedsPlainEnvs
from lit_rl.envs.copies import check_alike
from lit_rl.envs.in_process import InProcessEnvs
from lit_rl.envs.mujoco_batch import MujocoEnvs
from lit_rl.envs.recipe import EnvRecipe
from lit_rl.envs.spaces.agents import Agents, describe_groups
from lit_rl.envs.wrappers import for_evaluation
from lit_rl.policy.multi_agent_actor import MultiAgentActor
from lit_rl.policy.policies import Policies
from lit_rl.utils.errors import CannotRestore, InputError
from lit_rl.utils.notices import log
from lit_rl.utils.processes import ranks
from lit_rl.utils.random_state import globals_kept
from lit_rl.utils.sb3_names import refuse_sb3_names
from lit_rl.utils.seeding import Stream, seed_globals, spawn_seed
from lit_rl.utils.transfers import CPU, moved

CollectorKind = Literal["fast", "torchrl"]


class EnvBatchSource(BatchSource):
    """The work of `EnvDataModule`, whose constructor sets these attributes."""

    recipe: EnvRecipe
    eval_env_kwargs: dict[str, Any]
    eval_wrappers: list[Any] | None
    backend: Backend
    collector_kind: CollectorKind
    agents: AgentSettings
    life_loss_terminals: bool
    restore_episodes: bool
    dataset: Any
    held_out: float
    demonstrations: Any
    _reading: Reading
    _changes: EnvChanges
    _of_datasets: Fingerprints

    has_fixed_batches = True
    collector: ResumableCollector | TorchRLCollector | DatasetCollector  # known after `connect`
    held_out_batch: TensorDictBase | None = None
    _copy_for_methods: Any = None

    def __new__(cls, *_: Any, **keywords: Any) -> Self:
        # On `EnvDataModule` itself, `__new__` would hide the signature that the CLI reads.
        refuse_sb3_names(cls, "data", keywords)
        return super().__new__(cls)

    def open(self, seed: int, rank: int, cores: int, device: torch.device) -> None:
        super().open(seed, rank, cores, device)
        self.files = arguments.relative_files([self.recipe.kwargs, self.eval_env_kwargs])
        recipe = replace(self.recipe, device=str(device), reports_info=bool(self.info_keys))
        self._own_recipe = recipe.from_index(rank * self.num_envs)
        given = arguments.recorded(self.recipe.kwargs)
        self._of_datasets = {DEMONSTRATIONS: None}
        with self.env_globals:
            seed_globals(spawn_seed(seed, Stream.CONSTRUCTION, rank))
            self._bound_at_start = self._bound()
            if self.is_offline:
                self._dataset = self.open_dataset()
                self._of_datasets |= {"data.dataset's episodes": self._dataset.fingerprint}
                if self.needs_rewards:
                    self._dataset.check_rewards()
                self.envs = NoEnvs(self._dataset, self.num_envs)
            elif self.collector_kind == "fast":
                self.envs = self.backend.open(self._own_recipe, self.num_envs, cores)
            else:  # only for its spaces: TorchRL's collector makes envs of its own
                self.envs = Backend("in_process").open(self._own_recipe, 1, 1)
                self.envs.close()
                if self.envs.name == "vector":
                    raise InputError(
                        "A batched env that is not TorchRL's needs data.collector fast"
                    )
        for name, value in arguments.recorded(self.recipe.kwargs).items():
            if repr(value) != repr(given[name]):
                log.warning(
                    f"Making the envs changed data.env_kwargs.{name}, which all of them share. "
                    "If that is not meant, copy it in the env."
                )
        if self.collector_kind == "fast" and (size := self.envs.num_envs) != self.num_envs:
            raise InputError(f"The env is a batch of {size}: set data.num_envs to that")
        if self.collector_kind == "fast" and isinstance(self.envs, BatchedEnvs):
            self.device, self.has_reset_steps = self.envs.device, self.envs.has_reset_steps
            self.is_batched = True
        spaces = ranks.gather((self.envs.observation_space, self.envs.action_space))
        check_alike(spaces, "rank")
        self.observation_space, self.action_space = spaces[0]  # bounds decide how a Box is read
        self.check_suits(self.observation_space)
        if self.backend.num_workers and not self.backend.has_workers:
            log.warning("data.num_workers has no effect unless data.backend is split or workers.")
        self.stacked_frames = self.envs.stacked_frames
        self._reapply_settings()

    def fingerprints(self) -> Fingerprints:
        """What the run itself changes, such as a list or a file that the env logs to, is None."""
        start, now = self._bound_at_start, self._bound()
        kept = {
            key: now[key] if start.get(key) == now.get(key, "") else None for key in start | now
        }
        return kept | self._of_datasets

    def _bound(self) -> Fingerprints:
        of_training = {"data.env_kwargs": self.recipe.kwargs, "data.wrappers": self.recipe.wrappers}
        return fingerprints(
            {"data.env": self.recipe.maker() if self.has_envs else None}
            | of_training
            | {
                "data.eval_env_kwargs": self.eval_env_kwargs,
                "data.eval_wrappers": self.eval_wrappers,
            }
        )

    def open_dataset(self) -> Dataset:
        if not self.has_envs:
            return Dataset("data.dataset", self.dataset, None, self._reading)
        with closing(self.backend.for_scoring("fast").open(self.recipe.unwatched(), 1, 1)) as envs:
            envs.check_statistics()
            spaces = envs.observation_space, envs.action_space
            dataset = Dataset("data.dataset", self.dataset, spaces, self._reading)
            if dataset.lacks_masks:
                dataset.check_unmasked(envs.reset([0]))
        return dataset

    def open_demonstrations(self) -> None:
        self.demonstration_set = None
        if self.demonstrations is None:
            return
        spaces = self.observation_space, self.action_space
        shown = Dataset("data.demonstrations", self.demonstrations, spaces, self._reading)
        shown.check_rewards()
        self._of_datasets[DEMONSTRATIONS] = shown.fingerprint
        is_steppable = isinstance(vars(self).get("collector"), FastCollector)
        if shown.lacks_masks and is_steppable:
            # Ask the training envs, before their episodes start: an env may allow no more copies.
            with self.env_globals, globals_kept(CPU):
                shown.check_unmasked(self.envs.reset(list(range(self.num_envs))))
        self.demonstration_set = shown

    def env_method(self, name: str) -> Callable[..., Any] | None:
        if not self.has_envs:
            return None
        if self._copy_for_methods is None:
            # Its index follows those of every rank's training and evaluation envs.
            index = 2 * ranks.world_size() * self.num_envs + self.rank
            recipe = replace(self._own_recipe, first_index=index)
            with self.env_globals, globals_kept(self.learner_device):
                self._copy_for_methods = recipe.wrapped(recipe.unwatched().make_unwrapped())
                for command in self._changes.training_commands():
                    command.apply(self._copy_for_methods)
        owner = Command(name).owner_in(self._copy_for_methods)
        return None if owner is None else getattr(owner, name)

    def check_suits(self, observation_space: Space) -> None:
        """Refuse keys that are for another kind of env."""
        if not isinstance(observation_space, Agents):
            if self.agents != AgentSettings():
                raise InputError("data.agents is for a PettingZoo env, and this one has one agent")
        elif self.collector_kind != "fast":
            raise InputError("An env with many agents needs data.collector fast")
        elif self.life_loss_terminals:
            raise InputError("data.life_loss_terminals is for an env with one agent")

    @property
    def evaluates_on_other_envs(self) -> bool:
        against = self.agents.eval_against
        return bool(self.eval_env_kwargs or against) or self.eval_wrappers is not None

    @property
    def eval_recipe(self) -> EnvRecipe:
        recipe = self.recipe.unwatched().overlaid(self.eval_env_kwargs)
        wrappers = for_evaluation(recipe.wrappers, self.eval_wrappers)
        keeps_aids = self.eval_wrappers is not None
        recipe = replace(recipe, wrappers=wrappers, keeps_training_aids=keeps_aids)
        return replace(recipe, against=self.agents.eval_against)

    def eval_envs(self, world_size: int) -> tuple[Backend, EnvRecipe]:
        recipe = replace(self.eval_recipe, device=str(self.learner_device), for_evaluation=True)
        recipe = replace(recipe, reports_info=True)  # for the sums of an episode that is cut short
        # Their indices follow those of every rank's training envs.
        first_index = (world_size + self.rank) * self.num_envs
        backend = self.backend.for_scoring(self.collector_kind)
        return backend, recipe.from_index(first_index)

    # Changing the envs while they are open.

    def call_envs(
        self, method: str, /, *arguments: Any, on: Which = "training", **keywords: Any
    ) -> list[Any]:
        """Call a method of this rank's envs, and return the training envs' results.

        The evaluation envs get the call just before the next evaluation.
        """
        command, targets = Command(method, arguments, keywords), self._changes.targets(on)
        results = self._command(command) if "training" in targets else []
        for target in targets:
            self._changes.calls[target] += 1
        if "evaluation" in targets:
            self._changes.queue_for_evaluation(command)
        return results

    def set_env_attr(self, name: str, value: Any, on: Which = "training") -> None:
        """Set an attribute of this rank's envs, or call a setter. A resume keeps the value."""
        value = as_saved(name, value)
        for target in self._changes.targets(on):
            if target == "training" and "envs" in vars(self):
                self._command(Command.setting(name, value))
            self._changes.settings[target][name] = value

    def for_evaluation(self) -> dict[str, Any]:
        is_ours = self.collector_kind == "fast" and "envs" in vars(self)
        statistics = moved(self.envs.statistics(), CPU) if is_ours else {}
        return super().for_evaluation() | {"statistics": statistics} | self._changes.of_the_task()

    def holds_whole_numbers(self, name: str) -> bool:
        if self.is_offline or self.collector_kind != "fast":
            return True
        return not any(self._command(Command(name, asks_for_float=True)))

    def take_evaluation_calls(self) -> list[Command]:
        return self._changes.take_evaluation_calls()

    def _reapply_settings(self) -> None:
        for command in self._changes.training_commands():
            self._command(command)

    def _command(self, command: Command) -> list[Any]:
        if self.collector_kind != "fast":
            raise InputError(f"Reaching the envs' {command.name} needs data.collector fast")
        if "envs" not in vars(self):
            raise InputError("The envs are open only during a fit. Use call_envs in a callback.")
        if (collector := vars(self).get("collector")) is not None:
            collector.note_change()
        if command.is_setting and self._copy_for_methods is not None:
            with self.env_globals, globals_kept(self.learner_device):
                command.apply(self._copy_for_methods)  # or relabelled rewards would not follow
        with self.env_globals:
            try:
                return self.envs.command(command)
            except NeedsPlainEnvs:
                if collector is not None:
                    raise
            self._leave_native_path(f"so that {command.name} can be reached")
            return self.envs.command(command)

    def _leave_native_path(self, reason: str) -> None:
        self.envs.close()
        self.envs = Backend("in_process").open(self._own_recipe, self.num_envs, self.cores)
        self.envs.summary = f"stepped one by one, {reason}"

    # Collecting.

    def connect(self, policy: Any, actor: Callable[..., Choose], steps: int, threads: int) -> None:
        super().connect(policy, actor, steps, threads)
        if isinstance(policy, Policies):
            self.collector = AgentCollector(
                self.envs, MultiAgentActor(policy), steps, self.env_globals, self.episode_state
            )
            log.info(f"Envs: {self.num_envs} {self.envs.summary}.")
            log.info(describe_groups(policy.observation_space))
            return
        if self.is_offline:
            place = self.rank, ranks.world_size()
            streams = DatasetCollector(self._dataset, self.num_envs, steps, self.held_out, place)
            self.collector, self.held_out_batch = streams, streams.held_out_batch()
            self.steps_in_a_pass = streams.steps_in_a_pass
            log.info(f"Dataset: {self.envs.summary}.")
            return
        if self.collector_kind == "fast":
            kind = TensorCollector if self.is_batched else FastCollector
            widths = policy.state_width, policy.memory_width
            self.collector = kind(self.envs, actor, widths, steps, self.env_globals, self.info_keys)
            log.info(f"Envs: {self.num_envs} {self.envs.summary}.")
            return
        if policy.memory_width:
            raise InputError(
                "A network with memory (model.network.memory) needs data.collector fast"
            )
        # Each of TorchRL's workers loads torch, so by default there are few.
        workers = self.backend.num_workers or (1 if self.num_envs % 2 else 2)
        self.collector = TorchRLCollector(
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

    def use_cores(self, free: int) -> None:
        if isinstance(self.collector, ResumableCollector):
            self.envs.use_cores(free)

    def keep_batch(self) -> None:
        super().keep_batch()
        if isinstance(self.collector, AgentCollector):
            self.collector.keep_batch()

    def _summarize(self, batch: TensorDictBase) -> Summary:
        if isinstance(self.collector, TensorCollector):
            return self.collector.summary
        summary = super()._summarize(batch)
        # A dataset's returns say nothing of the policy, and must not choose the best checkpoint.
        return summary._replace(totals={}, longest=0) if self.is_offline else summary

    def shape_for_learning(self, outcomes: TensorDictBase) -> None:
        if self.clip_rewards:
            space = self.observation_space
            groups = [outcomes[x] for x in space.learning] if isinstance(space, Agents) else []
            for each in (outcomes, *groups):
                each["reward"] = each["reward"].clamp(-1, 1)
        if self.life_loss_terminals:
            if "life_lost" not in outcomes:
                need = 'info["lives"]' if self.collector_kind == "fast" else "data.collector fast"
                raise InputError(f"data.life_loss_terminals needs {need}")
            outcomes["episode_ended"] = outcomes["done"]
            for name in ("terminated", "done"):
                outcomes[name] = outcomes[name] | outcomes["life_lost"]

    def episodes_in_progress(self) -> dict[str, Any]:
        if isinstance(self.collector, TorchRLCollector):
            return {}
        collector = self.collector
        state = collector.state_before_batch() if self.is_rewound else collector.state_dict()
        own = {"collector": state, "statistics": self.envs.statistics()}
        return super().episodes_in_progress() | moved(own | self._changes.state_dict(), CPU)

    def restore_envs(self, state: dict[str, Any]) -> None:
        if not state:  # TorchRL's collectors save nothing
            return
        was_plain = (state["collector"] or {}).get("backend") == InProcessEnvs.name
        if was_plain and self.envs.name == MujocoEnvs.name:  # switch back, to keep the episodes
            with self.env_globals:
                self._leave_native_path("as earlier in this run")
        self._changes.load_state_dict(state)
        self._reapply_settings()
        self.envs.load_statistics(state["statistics"])

    def restore(self, state: dict[str, Any]) -> str | None:
        if isinstance(self.collector, TorchRLCollector):
            return "TorchRL's collectors don't save their envs"
        if not self.restore_episodes:
            return "data.restore_episodes is false"
        if not state:
            return "data.collector changed"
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
        for name in ("envs", "_copy_for_methods"):
            if hasattr(envs := vars(self).pop(name, None), "close"):  # a simulator may have none
                with self.env_globals:
                    envs.close()
