"""What two configs must share, for their runs to be compared."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lit_rl.trainer.runs.changes import flat_settings
from lit_rl.utils.config_files import flag_key, read_config
from lit_rl.utils.config_values import within
from lit_rl.utils.errors import InputError
from lit_rl.utils.secrets import masked

_OR_VARY = "To score each run on a task of its own, add --vary_task, or vary_task=True."


def own_keys(config: str | os.PathLike[str], overrides: Mapping[str, Any]) -> set[str]:
    """The keys that the user sets, or a shipped config's name. A release may change the others."""
    path = Path(config).expanduser()
    keys = flat_settings(read_config(path), whole=()) if path.is_file() else [f"config {config}"]
    return set(map(flag_key, [*keys, *flat_settings(overrides, whole=())]))


def scored_task(config: Mapping[str, Any], is_evaluated: bool) -> dict[str, Any]:
    """The settings of a whole config that decide what its score means, by dotted keys."""
    data, task = config["data"], {}
    agents, kwargs = data.get("agents") or {}, data.get("env_kwargs") or {}
    if is_evaluated:
        kwargs = kwargs | (data.get("eval_env_kwargs") or {})
        task["eval_max_steps"] = config.get("eval_max_steps") or 30_000  # the usual cap
        task["eval_scenarios"] = config.get("eval_scenarios")
        task["data.agents.eval_against"] = agents.get("eval_against")
    else:
        task |= {f"data.{key}": data.get(key) for key in ("dataset", "held_out")}
    if is_evaluated and data.get("eval_wrappers") is not None:
        task["data.wrappers"] = data["eval_wrappers"]
    else:
        task["data.wrappers"] = data.get("wrappers") or []
    if not task.get("data.agents.eval_against"):
        task["data.agents.frozen"] = agents.get("frozen") or {}
    task["trainer.callbacks"] = _curricula(config, is_evaluated)
    arguments = {f"data.env_kwargs.{name}": x for name, x in masked(kwargs).items()}
    return {"data.env": data.get("env"), **arguments, **masked(task)}


def differing(settings: Iterable[Mapping[str, Any]]) -> list[str]:
    """The keys that do not have one value in all."""
    first, *others = settings
    keys = dict.fromkeys(key for each in (first, *others) for key in each)
    return [key for key in keys if any(x.get(key) != first.get(key) for x in others)]


def check_one_task(configs: list[Any], is_evaluated: bool) -> None:
    """Refuse settings that could win by making the task easier, or its reward more generous."""
    tasks = [scored_task(config, is_evaluated) for config in configs]
    for key in differing(tasks):
        remedy = "Give it one value."
        if within(key, "data.env_kwargs", "data.wrappers"):
            fixed = key.replace("data.", "data.eval_", 1)
            remedy = f"Give {fixed} one value, that of your own task"
            remedy += "." if is_evaluated else ", and score by evaluation."
        raise InputError(
            f"The runs would be scored with different {key}, so the easiest task would win. "
            f"{remedy} {_OR_VARY}"
        )
    if level_columns(configs[0], is_evaluated):
        raise InputError(
            "Each run would be scored at the level that its curriculum has reached, so the slowest "
            f"could win. Score by evaluation, and give the curriculum `envs: training`. {_OR_VARY}"
        )


def level_columns(config: Mapping[str, Any], is_evaluated: bool) -> list[str]:
    """The metrics that say how far a run has got in each curriculum that its score depends on."""
    found = [entry.get("init_args") or {} for entry in _curricula(config, is_evaluated)]
    return [
        f"curriculum{'_eval' * (x.get('envs') == 'evaluation')}/{x.get('name')}"
        for x in found
        if x.get("levels")
    ]


def _curricula(config: Mapping[str, Any], is_evaluated: bool) -> list[Any]:
    """The curricula that change the envs on which a run is scored."""
    given = (config.get("trainer") or {}).get("callbacks") or []
    entries = [x for x in (given if isinstance(given, list) else [given]) if isinstance(x, dict)]
    has_own_envs = is_evaluated and not config["data"].get("eval_on_training_envs")
    unscored = "training" if has_own_envs else "evaluation"
    return [
        entry
        for entry in entries
        if "Curriculum" in str(entry.get("class_path"))
        and (entry.get("init_args") or {}).get("envs", "training") != unscored
    ]
