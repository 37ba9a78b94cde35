"""A run, a function or random play, with the env on which it is scored."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from lit_rl.envs.agent_settings import RANDOM, AgentSettings, check_player, is_run
from lit_rl.envs.backends import Backend
from lit_rl.envs.batch import EnvBatch
from lit_rl.envs.commands import Command
from lit_rl.envs.recipe import EnvRecipe, EnvSource
from lit_rl.envs.scenarios import Scenario, Scenarios, read_scenarios, seeded
from lit_rl.envs.spaces.actions import ActionCodec
from lit_rl.envs.spaces.agents import Agents, rotating
from lit_rl.envs.spaces.observations import ObservationCodec
from lit_rl.policy.checkpoint import read_checkpoint
from lit_rl.policy.compatibility import check_spaces
from lit_rl.policy.function_player import FunctionPlayer
from lit_rl.policy.loading import load
from lit_rl.policy.multi_agent_actor import MultiAgentActor, as_player
from lit_rl.policy.playing import MAX_EPISODES, Episode, envs_to_play, play, step_cap
from lit_rl.policy.random_play import RandomPlayer, at_random
from lit_rl.policy.recorded_task import policy_and_task, recorded_agents
from lit_rl.policy.run_folder import find_checkpoint
from lit_rl.policy.traces import Tracer
from lit_rl.utils.constraint_columns import limits_of
from lit_rl.utils.errors import InputError, check_range
from lit_rl.utils.notices import log
from lit_rl.utils.process_state import EnvGlobals
from lit_rl.utils.processes.cores import own_cores, torch_threads
from lit_rl.utils.seeding import Stream, seed_globals, spawn_seed

_EPISODES = 20


class Cases(NamedTuple):
    """The episodes to play."""

    seed: int
    size: int
    scenarios: tuple[Scenario, ...]

    @classmethod
    def of(cls, episodes: int | None, seed: int, scenarios: Scenarios | None) -> Self:
        check_range("episodes", episodes, at_least=1, at_most=MAX_EPISODES)
        check_range("seed", seed, at_least=0)
        if scenarios is None:
            return cls(seed, episodes or _EPISODES, ())
        listed = seeded(read_scenarios(scenarios), seed, Stream.SCORING)
        if episodes not in (None, len(listed)):
            raise InputError(
                f"Each of the {len(listed)} scenarios is played once. Leave episodes out."
            )
        return cls(seed, len(listed), listed)

    @property
    def seeds(self) -> list[int]:
        """What the envs are reset with."""
        if self.scenarios:
            return list(range(self.size))
        return [spawn_seed(self.seed, Stream.SCORING, x) for x in range(self.size)]

    @property
    def labels(self) -> list[str]:
        return [x.label for x in self.scenarios or (Scenario(seed=x) for x in self.seeds)]


class Overrides(NamedTuple):
    """The caller's changes to a run's env, or the whole env for another player."""

    env: EnvSource | None
    env_kwargs: Mapping[str, Any] | None
    env_attrs: Mapping[str, Any] | None
    wrappers: Sequence[Any] | None
    max_steps: int | None


@dataclass
class Contestant:
    name: str
    recipe: EnvRecipe
    settings: list[Command]
    max_steps: int | None
    player: Any  # what chooses the actions, or `RANDOM`
    policy: Any = None  # a run's, whose spaces the env must have
    backend: Backend = field(default_factory=lambda: Backend("in_process"))
    most_envs: int = 1
    saved_envs: Mapping[str, Any] = field(default_factory=dict)  # as a checkpoint has them
    files: Mapping[str, str] = field(default_factory=dict)
    limits: Mapping[str, float] = field(default_factory=dict)
    chosen_on: Sequence[Mapping[str, Any]] = ()  # the run's `eval_scenarios`
    has_critic: bool = False
    greedy: bool = True

    @classmethod
    def of(
        cls, player: Any, given: Overrides, against: Any = None, frozen: Any = None
    ) -> "Contestant":
        check_player("A player", player)
        check_range("max_steps", given.max_steps, at_least=1)
        if is_run(player):
            return _of_run(player, given, against, frozen)
        if given.env is None:
            raise InputError("A player that is not a run needs an env. Give it as --env, or env=.")
        if against is not None or frozen:
            raise InputError("against and frozen are for a run with many agents")
        recipe = EnvRecipe(given.env, given.env_kwargs or {}, given.wrappers or ())
        settings = [Command.setting(*item) for item in (given.env_attrs or {}).items()]
        return cls("", recipe, settings, given.max_steps, RANDOM).replaced_by(player)

    def replaced_by(self, player: Any) -> "Contestant":
        """A function or random play, on this contestant's env."""
        name = (
            player
            if isinstance(player, str)
            else getattr(player, "__name__", type(player).__name__)
        )
        if player != RANDOM:
            player = FunctionPlayer(player, name)
        return replace(self, name=name, player=player, chosen_on=(), has_critic=False)

    def play(
        self, cases: Cases, tracer: Tracer | None = None, paired: bool = False
    ) -> list[Episode]:
        """With `paired`, an episode does not depend on those before it, or on the back end."""
        with EnvGlobals(), torch_threads(1), _explain_missing_files(self.files):
            seed_globals(spawn_seed(cases.seed, Stream.SCORING))
            with closing(self._open(cases, paired)) as envs:
                if self.policy is not None:
                    check_spaces(self.policy, envs)
                for setting in self.settings:
                    envs.command(setting)
                envs.load_statistics(self.saved_envs.get("statistics", {}), frozen=True)
                longest = self.saved_envs.get("longest_episode", 0)
                self.step_cap = step_cap(self.max_steps, envs.time_limit, longest)
                self.seeds = rotating(cases.seeds, range(cases.size), envs.observation_space)
                player = self._connected(envs, cases.seed)
                if tracer is not None:
                    tracer.connect(envs, player, self.has_critic)
                how: dict[str, Any] = {"greedy": self.greedy, "tracer": tracer}
                how["keeps_seeds"] = bool(cases.scenarios)
                if paired:
                    how["global_seeds"] = [x.seed for x in cases.scenarios] or self.seeds
                return play(player, envs, self.seeds, self.step_cap, **how)

    def _open(self, cases: Cases, paired: bool) -> EnvBatch:
        if self.settings and any(x.env_kwargs for x in cases.scenarios):
            raise InputError("A scenario's env_kwargs make a new env, so set env_attrs to {}")
        recipe = replace(self.recipe, scenarios=cases.scenarios, reports_info=True)
        is_batched, backend = self.saved_envs.get("is_batched", False), self.backend
        num_envs = envs_to_play(cases.size, self.most_envs, is_batched)
        if isinstance(self.player, FunctionPlayer):
            recipe = replace(recipe, wrappers=[*recipe.wrappers, self.player.tap])
        if self.policy is None:
            return Backend("in_process").open_without_text(recipe)[0]
        if paired:
            backend, num_envs = Backend("in_process"), num_envs if is_batched else 1
        return backend.open(recipe, num_envs, own_cores())

    def _connected(self, envs: EnvBatch, seed: int) -> Any:
        if not (self.player == RANDOM or isinstance(self.player, FunctionPlayer)):
            return self.player
        rng = np.random.default_rng(spawn_seed(seed, Stream.RECORDING))
        if isinstance(envs.observation_space, Agents):
            if self.policy is None:
                raise InputError("With many agents, random is scored only beside a run")
            return at_random(self.policy, rng)
        codec = ObservationCodec(envs.observation_space, ActionCodec(envs.action_space))
        if self.player == RANDOM:
            return RandomPlayer(codec, rng)
        self.player.connect(codec)
        return self.player


def _of_run(run: Any, given: Overrides, against: Any, frozen: Any) -> Contestant:
    checkpoint = read_checkpoint(path := find_checkpoint(run))
    config, data = checkpoint["config"], checkpoint["config"]["data"]
    if data.get("recorded"):
        raise InputError("This run learnt from recorded episodes. Score it in your own loop.")
    agents: AgentSettings = recorded_agents(
        data, "members" in checkpoint["policy"], against, frozen
    )
    policy, recipe, settings = policy_and_task(checkpoint, *given[:4])
    log.info(f"Playing {path}, saved at {checkpoint['env_steps']:,} steps.")
    against = agents.eval_against if against is None else against
    is_duel = against is not None and is_run(against)
    keys = "backend", "num_workers", "step_timeout", "restart_failed_envs"
    backend = Backend(*(data[key] for key in keys)).for_scoring(data["collector"])
    if settings and backend.name == "auto" and not backend.restarts:
        backend = replace(backend, name="in_process")  # native envs have no attributes to set
    return Contestant(
        name=os.fspath(run),
        recipe=replace(recipe, agents=agents, against=against),
        settings=settings,
        max_steps=given.max_steps or config["eval_max_steps"],
        player=_duel(policy, against) if is_duel else as_player(policy),
        policy=policy,
        backend=backend,
        most_envs=data["num_envs"],
        saved_envs=checkpoint["envs"],
        files=checkpoint["files"],
        limits=limits_of(config),
        chosen_on=config.get("eval_scenarios") or (),
        has_critic=checkpoint["has_trained_critic"],
        greedy=not is_duel,
    )


def _duel(policy: Any, other_run: Any) -> MultiAgentActor:
    try:
        return MultiAgentActor(policy, [load(other_run)], replaces_functions=True)
    except InputError as error:
        raise InputError(f"Can't play against {other_run}. {error}") from None


@contextmanager
def _explain_missing_files(files: Mapping[str, str]) -> Iterator[None]:
    """Explain an env failure caused by a path that was relative to the training directory."""
    try:
        yield
    except Exception as error:
        missing = [x for x in files if not os.path.exists(x) and Path(x).name in str(error)]
        if not missing:
            raise
        raise InputError(
            f"The env's {missing[0]} is not in this folder. In training it was "
            f"{files[missing[0]]}. Evaluate from the same folder, or give its path in env_kwargs."
        ) from error
