"""`evaluate`: scoring a checkpoint on the env that it records."""

import os
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import torch

from lit_rl.envs.backends import Backend
from lit_rl.envs.recipe import EnvRecipe, EnvSource
from lit_rl.errors import InputError, check_range
from lit_rl.policy.compatibility import check_spaces
from lit_rl.policy.playing import MAX_EPISODES, envs_to_play, play, summarize
from lit_rl.policy.policy import Policy
from lit_rl.policy.video import record
from lit_rl.processes.cores import own_cores, torch_threads
from lit_rl.random_state import globals_kept
from lit_rl.runs.checkpoint import read_checkpoint
from lit_rl.runs.files import output_path
from lit_rl.runs.folder import find_checkpoint
from lit_rl.seeding import Stream, seed_globals, spawn_seed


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
    num_envs = envs_to_play(episodes, data["num_envs"])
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
    return Backend(name, data["num_workers"], data["step_timeout"], data["restart_failed_envs"])
