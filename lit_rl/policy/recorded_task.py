"""The env that a checkpoint records, rebuilt without running code that it merely names."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lit_rl.envs.agent_settings import RANDOM, AgentSettings, check_player, is_run
from lit_rl.envs.arguments import is_hashed, recorded, restored, restored_wrappers, same_task
from lit_rl.envs.commands import Command
from lit_rl.envs.recipe import EnvRecipe, EnvSource, check_trusted
from lit_rl.envs.wrappers import for_evaluation
from lit_rl.policy.loading import check_networks, policy_from
from lit_rl.utils.config_values import class_entry
from lit_rl.utils.errors import InputError, suggestion
from lit_rl.utils.notices import log
from lit_rl.utils.trees import tree_leaves
from lit_rl.utils.untrusted import check_class

_WRAPPERS = {"Wrapper", "VectorWrapper", "AECEnv", "ParallelEnv"}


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


def recorded_agents(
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
