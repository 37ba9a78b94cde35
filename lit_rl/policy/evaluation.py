"""`evaluate`: scoring a checkpoint on the env that it records."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from lit_rl.envs.agent_settings import RANDOM, AgentSettings, check_player, is_run
from lit_rl.envs.arguments import is_hashed, recorded, restored, restored_wrappers, same_task
from lit_rl.envs.backends import Backend
from lit_rl.envs.commands import Command
from lit_rl.envs.recipe import EnvRecipe, EnvSource, check_trusted
from lit_rl.envs.spaces.agents import rotating
from lit_rl.envs.wrappers import for_evaluation
from lit_rl.policy.checkpoint import read_checkpoint
from lit_rl.policy.compatibility import check_spaces
from lit_rl.policy.headless import offscreen_drawing
from lit_rl.policy.loading import check_networks, load, policy_from
from lit_rl.policy.multi_agent_actor import MultiAgentActor, as_player
from lit_rl.policy.playing import MAX_EPISODES, envs_to_play, play, step_cap, summarize
from lit_rl.policy.policies import Policies
from lit_rl.policy.run_folder import find_checkpoint
from lit_rl.utils.config_values import class_entry
from lit_rl.utils.errors import InputError, check_range, suggestion
from lit_rl.utils.files import output_path
from lit_rl.utils.notices import log
from lit_rl.utils.process_state import EnvGlobals
from lit_rl.utils.processes.cores import own_cores, torch_threads
from lit_rl.utils.seeding import Stream, seed_globals, spawn_seed
from lit_rl.utils.trees import tree_leaves
from lit_rl.utils.untrusted import check_class

_WRAPPERS = {"Wrapper", "VectorWrapper", "AECEnv", "ParallelEnv"}


def evaluate(
    run_or_checkpoint: str | os.PathLike[str],
    episodes: int = 20,
    seed: int = 0,
    *,
    env: EnvSource | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    env_attrs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
    max_steps: int | None = None,
    video: str | os.PathLike[str] | None = None,
    against: Any = None,
    frozen: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Play greedy episodes, and return what `evaluate --json` prints.

    Args:
        run_or_checkpoint: A checkpoint, or a run folder for its best (or else last) checkpoint.
        episodes: How many to play.
        seed: Chooses the episodes. They differ from those played in training, whatever its seed.
        env: Replaces the recorded env; its recorded arguments and wrappers still apply.
        env_kwargs: Override the recorded arguments.
        env_attrs: Replace the attributes that the run had set in its envs for evaluation, such as
            a curriculum's level.
        wrappers: Replace the recorded ones.
        max_steps: Cuts an episode short, with a notice; by default the run's `eval_max_steps`.
        video: An `.mp4` or `.gif` file to write the first episode to.
        against: With many agents, the run takes each side in turn, and this plays the others:
            `random`, a function, or a run. Two runs sample their actions, so that games differ.
        frozen: By group, the functions that played in training, which a checkpoint can't name.
    """
    check_range("episodes", episodes, at_least=1, at_most=MAX_EPISODES)
    check_range("seed", seed, at_least=0)
    check_range("max_steps", max_steps, at_least=1)
    video_file = None if video is None else output_path(video, ".mp4", ".gif")
    checkpoint = read_checkpoint(path := find_checkpoint(run_or_checkpoint))
    data, saved_envs = checkpoint["config"]["data"], checkpoint["envs"]
    if data.get("recorded"):
        raise InputError("This run learnt from recorded episodes. Score it in your own loop.")
    agents = _recorded_agents(data, "members" in checkpoint["policy"], against, frozen)
    policy, recipe, settings = policy_and_task(checkpoint, env, env_kwargs, env_attrs, wrappers)
    log.info(f"Playing {path}, saved at {checkpoint['env_steps']:,} steps.")
    num_envs = envs_to_play(episodes, data["num_envs"], saved_envs["is_batched"])
    seeds = [spawn_seed(seed, Stream.SCORING, episode) for episode in range(episodes)]
    seeds = rotating(seeds, range(episodes), policy.observation_space)
    against = agents.eval_against if against is None else against
    is_duel = against is not None and is_run(against)
    player = _duel(policy, against) if is_duel else as_player(policy)
    keys = "backend", "num_workers", "step_timeout", "restart_failed_envs"
    backend = Backend(*(data[key] for key in keys)).for_scoring(data["collector"])
    if settings and backend.name == "auto" and not backend.restarts:
        backend = replace(backend, name="in_process")  # native envs have no attributes to set
    drawing = offscreen_drawing() if video_file else nullcontext()
    with drawing, EnvGlobals(), torch_threads(1), _explain_missing_files(checkpoint["files"]):
        seed_globals(spawn_seed(seed, Stream.SCORING))
        recipe = replace(recipe, agents=agents, against=against)
        with closing(backend.open(recipe, num_envs, own_cores())) as envs:
            check_spaces(policy, envs)
            for setting in settings:
                envs.command(setting)
            envs.load_statistics(saved_envs["statistics"], frozen=True)
            max_steps = max_steps or checkpoint["config"]["eval_max_steps"]
            max_steps = step_cap(max_steps, envs, saved_envs["longest_episode"])
            result = summarize(play(player, envs, seeds, max_steps, greedy=not is_duel))
        if video_file is not None:
            from lit_rl.policy.video import film  # only a video needs Pillow

            seed_globals(spawn_seed(seed, Stream.SCORING))
            film(player, recipe, settings, seeds[0], max_steps, video_file, greedy=not is_duel)
    if isinstance(policy, Policies):
        returns = {name: f"return/{name}" for name in policy.observation_space.groups}
        result["groups"] = {
            k: result["info"].pop(x) for k, x in returns.items() if x in result["info"]
        }
    return result


def policy_and_task(
    checkpoint: Mapping[str, Any],
    env: EnvSource | None,
    env_kwargs: Mapping[str, Any] | None,
    env_attrs: Mapping[str, Any] | None,
    wrappers: Sequence[Any] | None,
) -> tuple[Any, EnvRecipe, list[Command]]:
    """A checkpoint's policy, the env that it was evaluated on, and what to set in that."""
    # These refuse a checkpoint before any module that it names is imported.
    settings = _recorded_settings(checkpoint, env_kwargs, env_attrs)
    check_networks(checkpoint["policy"])
    recipe = recorded_recipe(checkpoint["config"]["data"], env, env_kwargs, wrappers)
    return policy_from(checkpoint["policy"]), recipe, settings


def _recorded_agents(
    data: Mapping[str, Any], has_agents: bool, against: Any, frozen: Mapping[str, Any] | None
) -> AgentSettings:
    """The run's `data.agents`, with the caller's functions in place of those that it names."""
    if not has_agents:
        if against is not None or frozen:
            raise InputError("against and frozen are for a run with many agents")
        return AgentSettings()
    recorded, frozen = AgentSettings(**data["agents"]), frozen or {}
    if against is not None:
        check_player("against", against)
        recorded = replace(recorded, eval_against=None)
    scripted = [name for name, x in recorded.frozen.items() if not is_run(x)]
    for name, player in frozen.items():
        if name not in scripted:
            raise InputError(
                f"frozen: no function played a group {name} in this run."
                f"{suggestion(name, scripted)} To replace a policy, use against."
            )
        if is_run(player):
            raise InputError(f"frozen.{name} must be a function. To play a run, use against.")
    for key, function in recorded.functions.items():
        name = key.removeprefix("frozen.")
        if name == key or (name not in frozen and against is None):
            flag = f"--against {function}" if name == key else f"--frozen '{{{name}: {function}}}'"
            raise InputError(
                f"This run's data.agents.{key} is the function {function}, and a checkpoint "
                f"can't name a function to run. If you trust it, add {flag}"
            )
    # The opponent also plays the frozen groups.
    unused = dict.fromkeys(scripted, RANDOM) if against is not None else {}
    if unused and frozen:
        raise InputError("against plays all the other agents, so leave frozen out")
    return replace(recorded, frozen={**recorded.frozen, **frozen, **unused})


def _duel(policy: Policies, other_run: Any) -> MultiAgentActor:
    try:
        return MultiAgentActor(policy, [load(other_run)], replaces_functions=True)
    except InputError as error:
        raise InputError(f"Can't play against {other_run}. {error}") from None


def recorded_recipe(
    data: Mapping[str, Any],
    env: EnvSource | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
) -> EnvRecipe:
    """Build a recipe from a checkpoint's `data` config and the caller's overrides."""
    if env is None and (data["env"] is None or data.get("recorded")):
        raise InputError("This run had no env. Give one with --env.")
    remedy = "Pass it again, as {}=... to evaluate or record."
    overlay = {**data["eval_env_kwargs"], **(env_kwargs or {})}
    kwargs = restored(data["env_kwargs"] | overlay, "data.env_kwargs", remedy.format("env_kwargs"))
    if env is None:
        check_trusted(data["env"])
    if wrappers is None:
        given = data["eval_wrappers"]
        for entry in data["wrappers"] if given is None else given:
            check_class(
                str(class_entry("data.wrappers", entry)[0]), _WRAPPERS, ", or give wrappers"
            )
        wrappers = for_evaluation(data["wrappers"], given)
        wrappers = restored_wrappers(wrappers, remedy.format("wrappers"))
    keeps_aids = data["eval_wrappers"] is not None
    recipe = EnvRecipe(
        env or data["env"], kwargs, wrappers, data["ignore_keys"], keeps_training_aids=keeps_aids
    )
    return recipe if "render_mode" in overlay else recipe.unwatched()


def _recorded_settings(
    checkpoint: Mapping[str, Any],
    env_kwargs: Mapping[str, Any] | None,
    env_attrs: Mapping[str, Any] | None,
) -> list[Command]:
    """What to set in the envs, to have the level at which the checkpoint was evaluated."""
    if env_attrs is not None:
        return [Command.setting(*item) for item in env_attrs.items()]
    data, given = checkpoint["config"]["data"], recorded(env_kwargs or {})
    settings = {k: x for k, x in checkpoint["envs"]["settings"].items() if k not in given}
    own = data["env_kwargs"] | data["eval_env_kwargs"]
    others = {k: x for k, x in given.items() if k not in checkpoint["envs"]["settings"]}
    others = {k: x for k, x in others.items() if not is_hashed(own.get(k))}
    # An argument may choose the level under another name, which a setting would then undo.
    is_unclear = not same_task(own, own | others)
    if settings and (is_unclear or any("__" in name for name in settings)):
        raise InputError(
            f"The run had set {settings!r:.200} in its envs. Give env_attrs to say what holds "
            "now: those values, others, or {} for the env as it is made."
        )
    if settings:
        log.info(f"The envs are as the run had set them: {settings!r:.200}")
    # Text could be a path or a command, so a checkpoint hands a method only numbers.
    has_text = {k: any(isinstance(y, str) for y in tree_leaves(x)) for k, x in settings.items()}
    return [Command.setting(k, x)._replace(may_call=not has_text[k]) for k, x in settings.items()]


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
