"""`evaluate`: scoring a checkpoint on the env that it records, or a function on any env."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from lit_rl.envs.agent_settings import is_run
from lit_rl.envs.recipe import EnvSource
from lit_rl.envs.scenarios import Scenarios
from lit_rl.policy.contestant import Cases, Contestant, Overrides
from lit_rl.policy.headless import offscreen_drawing
from lit_rl.policy.playing import summarize
from lit_rl.policy.policies import Policies
from lit_rl.policy.traces import Tracer, trace_path, write_traces
from lit_rl.utils.errors import InputError
from lit_rl.utils.files import output_path
from lit_rl.utils.process_state import EnvGlobals
from lit_rl.utils.processes.cores import torch_threads
from lit_rl.utils.seeding import Stream, seed_globals, spawn_seed


def evaluate(
    run_or_checkpoint: str | os.PathLike[str] | Callable[..., Any],
    episodes: int | None = None,
    seed: int = 0,
    *,
    scenarios: Scenarios | None = None,
    env: EnvSource | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    env_attrs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
    max_steps: int | None = None,
    video: str | os.PathLike[str] | None = None,
    trace: str | os.PathLike[str] | None = None,
    against: Any = None,
    frozen: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Play greedy episodes, and return what `evaluate --json` prints.

    Args:
        run_or_checkpoint: A checkpoint, or a run folder for its best (or else last) checkpoint.
            With `env`, also a function from an observation to an action, its `module:name`, or
            `random`.
        episodes: How many to play; by default 20.
        seed: Chooses the episodes. They differ from those played in training, whatever its seed.
        scenarios: The cases to play in their place, once each: a list, or a file with one.
        env: Replaces the recorded env; its recorded arguments and wrappers still apply.
        env_kwargs: Override the recorded arguments.
        env_attrs: Replace the attributes that the run had set in its envs for evaluation, such as
            a curriculum's level.
        wrappers: Replace the recorded ones.
        max_steps: Cuts an episode short, with a notice; by default the run's `eval_max_steps`.
        video: An `.mp4` or `.gif` file to write a run's first episode to.
        trace: A `.csv` or `.parquet` file to write every step to.
        against: With many agents, the run takes each side in turn, and this plays the others:
            `random`, a function, or a run. Two runs sample their actions, so that games differ.
        frozen: By group, the functions that played in training, which a checkpoint can't name.
    """
    cases = Cases.of(episodes, seed, scenarios)
    video_file = None if video is None else output_path(video, ".mp4", ".gif")
    trace_file = trace_path(trace)
    given = Overrides(env, env_kwargs, env_attrs, wrappers, max_steps)
    if video_file and not is_run(run_or_checkpoint):
        raise InputError("video is for a run. Leave it out for a function or for random.")
    own = Contestant.of(run_or_checkpoint, given, against, frozen)
    tracer = Tracer(own.name) if trace_file else None
    with offscreen_drawing() if video_file else nullcontext():
        result = summarize(own.play(cases, tracer))
        if trace_file and tracer:
            write_traces(trace_file, [tracer], cases.labels)
        if video_file is not None:
            from lit_rl.policy.video import film  # only a video needs Pillow

            with EnvGlobals(), torch_threads(1):
                seed_globals(spawn_seed(seed, Stream.SCORING))
                task = replace(own.recipe, scenarios=cases.scenarios), own.settings
                film(own.player, *task, own.seeds[0], own.step_cap, video_file, greedy=own.greedy)
    if isinstance(own.policy, Policies):
        returns = {name: f"return/{name}" for name in own.policy.observation_space.groups}
        result["groups"] = {
            k: result["info"].pop(x) for k, x in returns.items() if x in result["info"]
        }
    return result
