"""Scoring a policy by playing whole episodes."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from statistics import fmean, pstdev
from typing import Any, NamedTuple

import numpy as np
import torch

from lit_rl.cores import own_cores, torch_threads
from lit_rl.envs.backends import Backend
from lit_rl.envs.batch import EnvBatch, check_finite
from lit_rl.envs.recipe import EnvRecipe, EnvSource
from lit_rl.envs.with_memory import with_memory
from lit_rl.errors import InputError, check_range
from lit_rl.notices import log
from lit_rl.policy.policy import Policy
from lit_rl.policy.video import record
from lit_rl.random_state import globals_kept, seed_globals
from lit_rl.runs.checkpoint import read_checkpoint
from lit_rl.runs.files import output_path
from lit_rl.runs.folder import find_checkpoint
from lit_rl.seeding import Stream, spawn_seed
from lit_rl.spaces.description import describe_space

MAX_EPISODE_STEPS = 30_000
MAX_EPISODES = 1_000_000
MAX_ENVS = 16


class Episode(NamedTuple):
    total_reward: float
    length: int
    info: dict[str, float]  # the numbers in its last `info`
    capped: bool = False


def play(
    policy: Policy,
    envs: EnvBatch,
    seeds: Sequence[int],
    max_steps: int,
    interrupted: Callable[[], bool] = lambda: False,
) -> list[Episode]:
    """One greedy episode for each seed, or fewer if interrupted.

    Episodes are played in rounds, one an env. Counting the first ones to end would favour short
    episodes.
    """
    episodes: list[Episode] = []
    envs = with_memory(envs, policy.memory_width)
    for start in range(0, len(seeds), envs.num_envs):
        wanted = seeds[start : start + envs.num_envs]
        observation = envs.reset([wanted[i % len(wanted)] for i in range(envs.num_envs)])
        totals = np.zeros(envs.num_envs)
        ended: dict[int, Episode] = {}
        for length in range(1, max_steps + 1):
            if interrupted():
                return episodes
            check_finite(observation, f"step {length - 1} of an evaluation")
            step = envs.step(policy.choose(observation, greedy=True))
            check_finite({"reward": step.reward}, f"step {length} of an evaluation")
            observation = step.observation
            totals += step.reward
            for index, info in step.final_info.items():
                if index < len(wanted):
                    ended.setdefault(index, Episode(float(totals[index]), length, info))
            if len(ended) == len(wanted):
                break
        for index in range(len(wanted)):
            capped = Episode(float(totals[index]), max_steps, {}, capped=True)
            episodes.append(ended.get(index, capped))
    return episodes


def summarize(episodes: Sequence[Episode]) -> dict[str, Any]:
    if capped := [episode for episode in episodes if episode.capped]:
        log.warning(
            f"Evaluation cut {len(capped)} of {len(episodes)} episodes short "
            f"at its cap of {capped[0].length:,} steps."
        )
    returns = [episode.total_reward for episode in episodes]
    return {
        "return_mean": fmean(returns),
        "return_std": pstdev(returns),
        "returns": returns,
        "lengths": [episode.length for episode in episodes],
        "info": mean_info(episode.info for episode in episodes),
    }


def mean_info(infos: Iterable[dict[str, float]]) -> dict[str, float]:
    """Each key's mean over the episodes that have it."""
    values = defaultdict(list)
    for info in infos:
        for key, value in info.items():
            values[key].append(value)
    return {key: fmean(numbers) for key, numbers in values.items()}


def evaluate(
    run_or_checkpoint: str | os.PathLike[str],
    episodes: int = 20,
    seed: int = 0,
    *,
    env: EnvSource | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    max_steps: int | None = None,
    video: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Play greedy episodes, and return what `evaluate --json` prints.

    Args:
        run_or_checkpoint: A checkpoint, or a run folder for its best (or else last) checkpoint.
        episodes: How many to play.
        seed: Chooses the episodes. They differ from those played in training, whatever its seed.
        env: Replaces the recorded env; its recorded arguments and wrappers still apply.
        env_kwargs: Laid over the recorded arguments.
        max_steps: Cuts an episode short, with a notice; by default the run's `eval_max_steps`.
        video: An `.mp4` or `.gif` file to write the first episode to.
    """
    check_range("episodes", episodes, at_least=1, at_most=MAX_EPISODES)
    check_range("seed", seed, at_least=0)
    check_range("max_steps", max_steps, at_least=1)
    video_file = None if video is None else output_path(video, ".mp4", ".gif")
    checkpoint = read_checkpoint(find_checkpoint(run_or_checkpoint))
    policy = Policy.from_checkpoint(checkpoint["policy"])
    data = checkpoint["config"]["data"]
    if data.get("recorded"):
        raise InputError("This run learnt from recorded episodes. Score it in your own loop.")
    max_steps = max_steps or checkpoint["config"]["eval_max_steps"]
    recipe = (
        EnvRecipe.recorded(data, env).overlaid(data["eval_env_kwargs"]).overlaid(env_kwargs or {})
    )
    num_envs = min(episodes, data["num_envs"], MAX_ENVS)
    seeds = [spawn_seed(seed, Stream.SCORING, episode) for episode in range(episodes)]
    with globals_kept(torch.device("cpu")), torch_threads(1):
        seed_globals(spawn_seed(seed, Stream.SCORING))
        with closing(backend_for_scoring(data).open(recipe, num_envs, own_cores())) as envs:
            check_spaces(policy, envs)
            result = summarize(play(policy, envs, seeds, max_steps))
        if video_file is not None:
            seed_globals(spawn_seed(seed, Stream.SCORING))
            record(policy, recipe, seeds[0], max_steps, video_file)
    return result


def backend_for_scoring(data: Mapping[str, Any]) -> Backend:
    """That of the config's `data` section. A stock collector's workers are of no use here."""
    name: Any = data["backend"] if data["collector"] == "fast" else "auto"
    return Backend(name, data["num_workers"], data["step_timeout"])


def check_spaces(policy: Policy, envs: Any) -> None:
    for name in ("observation_space", "action_space"):
        expected, found = getattr(policy, name), getattr(envs, name)
        if describe_space(expected) != describe_space(found):
            raise InputError(f"The policy's {name} is {expected}, but the env's is {found}")
