"""The envs and seeds on which a run's policy is evaluated while it trains."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from lit_rl.envs.backends import Backend
from lit_rl.envs.batch import EnvBatch
from lit_rl.envs.batched import BatchedEnvs
from lit_rl.envs.commands import Command, NeedsPlainEnvs
from lit_rl.envs.info import KnownKeys, info_columns, is_info_column, with_sums
from lit_rl.envs.recipe import EnvRecipe
from lit_rl.envs.spaces.agents import rotating
from lit_rl.policy.loading import policy_from
from lit_rl.policy.playing import Episode, play, step_cap, summarize
from lit_rl.policy.policies import AnyPolicy
from lit_rl.utils.errors import InputError
from lit_rl.utils.seeding import Stream, seed_globals, spawn_seed


class Scorer:
    """Plays evaluation episodes. It seeds the global RNGs for the envs; callers restore them."""

    def __init__(
        self,
        envs: tuple[Backend, EnvRecipe] | EnvBatch,
        num_envs: int,
        cores: int,
        seed: int,
        episodes: range,
        max_steps: int | None,
    ) -> None:
        """`envs` is a back end and a recipe, or the training envs, which are only borrowed."""
        self._seed, self._max_steps, self._longest_episode = seed, max_steps, 0
        seed_globals(spawn_seed(seed, Stream.CONSTRUCTION, episodes.start))
        self._own = None if isinstance(envs, EnvBatch) else (envs[1], num_envs, cores)
        self._envs = envs if isinstance(envs, EnvBatch) else envs[0].open(envs[1], num_envs, cores)
        if episodes and isinstance(self._envs, BatchedEnvs):  # all of a batch are stepped anyway
            count = max(len(episodes), self._envs.num_envs)
            episodes = range(episodes.start, episodes.start + count * episodes.step, episodes.step)
        self.episodes = episodes
        seeds = [spawn_seed(seed, Stream.EVALUATION, episode) for episode in episodes]
        self._scenarios = self._own[0].scenarios if self._own else ()
        seeds = list(episodes) if self._scenarios else seeds
        self._seeds = rotating(seeds, episodes, self._envs.observation_space)

    def prepare(self, given: Mapping[str, Any], calls: Sequence[Command] = ()) -> None:
        """Bring the envs up to date with a snapshot's `statistics` and `settings`."""
        self._longest_episode = given["longest_episode"]
        if self._own is None:
            return
        if (given["settings"] or calls) and any(x.env_kwargs for x in self._scenarios):
            raise InputError(
                "A scenario's env_kwargs make a new env, which a curriculum can't reach"
            )
        for command in [*(Command.setting(*item) for item in given["settings"].items()), *calls]:
            try:
                self._envs.command(command)
            except NeedsPlainEnvs:
                self._envs.close()
                self._envs = Backend("in_process").open(*self._own)
                self._envs.command(command)
        self._envs.load_statistics(given["statistics"], frozen=True)

    @property
    def step_cap(self) -> int:
        return step_cap(self._max_steps, self._envs.time_limit, self._longest_episode)

    def describe(self) -> Any:
        """The envs' spaces, in a form that a helper process can send."""
        names = "observation_space", "action_space"
        return SimpleNamespace(**{name: getattr(self._envs, name) for name in names})

    def play(
        self, policy: AnyPolicy, interrupted: Callable[[], bool] = lambda: False
    ) -> list[Episode]:
        seed_globals(spawn_seed(self._seed, Stream.EVALUATION))
        borrowed = self._envs.statistics() if self._own is None else {}
        self._envs.load_statistics(borrowed, frozen=True)
        try:
            task = self._envs, self._seeds, self.step_cap
            return play(policy, *task, interrupted, keeps_seeds=bool(self._scenarios))
        finally:
            self._envs.load_statistics(borrowed)

    def check_snapshot(self, snapshot: Mapping[str, Any]) -> None:
        """Refuse a policy that this process, which has not run the user's script, can't load."""
        self.prepare(snapshot["envs"])
        try:
            policy_from(snapshot["policy"])
        except InputError as error:
            need = "eval_process needs the network's classes in a module."
            raise InputError(f"{need} {error}") from None

    def play_snapshot(self, snapshot: Mapping[str, Any], calls: Sequence[Command]) -> list[Episode]:
        self.prepare(snapshot["envs"], calls)
        return self.play(policy_from(snapshot["policy"]))

    def close(self) -> None:
        if self._own is not None:
            self._envs.close()


def is_eval_column(name: str) -> bool:
    usual = eval_columns([Episode(0.0, 0, {})], KnownKeys([]))
    return name.startswith("eval_") and (is_info_column(name) or name in usual)


def eval_columns(episodes: list[Episode], keys: KnownKeys) -> dict[str, float]:
    result = summarize(episodes)
    numbers = with_sums(result["info"], result["info_sum"])
    return {
        "eval_return_mean": result["return_mean"],
        "eval_return_std": result["return_std"],
        "eval_return_min": min(result["returns"]),
        "eval_return_max": max(result["returns"]),
        "eval_length_mean": fmean(result["lengths"]),
    } | info_columns(keys.admitted(numbers), "eval_")
