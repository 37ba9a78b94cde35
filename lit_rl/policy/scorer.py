"""The envs and seeds on which a run's policy is evaluated while it trains."""

from collections.abc import Callable, Mapping
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from lit_rl.envs.backends import Backend
from lit_rl.envs.info import KnownKeys, info_columns, is_info_column
from lit_rl.envs.recipe import EnvRecipe
from lit_rl.policy.playing import Episode, mean_info, play, summarize
from lit_rl.policy.policy import Policy
from lit_rl.seeding import Stream, seed_globals, spawn_seed


class Scorer:
    """Seeds the global generators, on which an env may draw. Callers put them back."""

    def __init__(
        self,
        envs: tuple[Backend, EnvRecipe],
        num_envs: int,
        cores: int,
        seed: int,
        episodes: range,
        max_steps: int,
    ) -> None:
        self._seed, self._max_steps = seed, max_steps
        self._seeds = [spawn_seed(seed, Stream.EVALUATION, episode) for episode in episodes]
        seed_globals(spawn_seed(seed, Stream.CONSTRUCTION, episodes.start))
        self._envs = envs[0].open(envs[1], num_envs, cores)

    def describe(self) -> Any:
        envs = self._envs
        return SimpleNamespace(
            observation_space=envs.observation_space, action_space=envs.action_space
        )

    def play(
        self, policy: Policy, interrupted: Callable[[], bool] = lambda: False
    ) -> list[Episode]:
        seed_globals(spawn_seed(self._seed, Stream.EVALUATION))
        return play(policy, self._envs, self._seeds, self._max_steps, interrupted)

    def load_snapshot(self, saved: Mapping[str, Any]) -> None:
        Policy.from_checkpoint(saved)

    def play_snapshot(self, saved: Mapping[str, Any]) -> list[Episode]:
        return self.play(Policy.from_checkpoint(saved))

    def close(self) -> None:
        self._envs.close()


def is_eval_column(name: str) -> bool:
    usual = eval_columns([Episode(0.0, 0, {})], KnownKeys([]))
    return name.startswith("eval_") and (is_info_column(name) or name in usual)


def eval_columns(episodes: list[Episode], keys: KnownKeys) -> dict[str, float]:
    result = summarize(episodes)
    return {
        "eval_return_mean": result["return_mean"],
        "eval_return_std": result["return_std"],
        "eval_return_min": min(result["returns"]),
        "eval_return_max": max(result["returns"]),
        "eval_length_mean": fmean(result["lengths"]),
    } | info_columns(keys.admitted(mean_info(episode.info for episode in episodes)), "eval_")
