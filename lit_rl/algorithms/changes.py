"""Assigning to a setting of a model that is built: it takes effect, or is refused with a remedy."""

import dataclasses
from collections.abc import Mapping
from numbers import Real
from typing import Any

from lit_rl.algorithms.arguments import keys_of
from lit_rl.utils.config_values import as_group, within
from lit_rl.utils.errors import InputError
from lit_rl.utils.sb3_names import sb3_hint

_NEW_RUN = "Start a new run with that setting."
_RESUME = "Stop the run, and resume it with the new value."
_IN_OPTIMIZER = "Change it in trainer.optimizers[0].param_groups."
# Settings that are read only as something is built, with the attribute that shows it has been.
_READ_ONCE = [
    ("policy", _NEW_RUN, ["hidden_sizes", "network", "normalize"]),
    ("policy", _NEW_RUN, ["exploration.max_hold", "exploration.bonus"]),
    ("policy", _RESUME, ["constraints"]),
    ("is_fitting", _RESUME, ["teacher", "mirror"]),
    ("is_fitting", _NEW_RUN, ["optimizer.class_path"]),
    ("is_fitting", _IN_OPTIMIZER, ["critic_lr", "optimizer.eps", "optimizer.init_args"]),
    ("is_fitting", _RESUME, ["rollout_steps", "compile", "optimizer.lr_scheduler"]),
    ("is_fitting", _RESUME, ["buffer_size", "replay"]),
]
_READ_AT_EACH_DRAW = ("replay.beta_start", "replay.beta_end", "replay.max_priority_every")


def is_setting(model: Any, name: str) -> bool:
    return name in keys_of(model.__class__)[1]


def assign(model: Any, name: str, value: Any) -> None:
    """Set one of the model's settings. A dict replaces only those keys of a group that it has."""
    base, names = keys_of(model.__class__)
    settings = vars(model) | {"compile": model.compile_mode}
    old = settings[name]
    if dataclasses.is_dataclass(old):
        if isinstance(value, Mapping):
            value = as_group(name, type(old), vars(old) | dict(value))
        elif not dataclasses.is_dataclass(value):
            raise InputError(f"self.{name} holds settings. Keep anything else under another name.")
    before, after = _by_key(name, old), _by_key(name, value)
    if not (
        changed := [key for key in after if key not in before or _differ(before[key], after[key])]
    ):
        return
    for key in (x for x in changed if x not in _READ_AT_EACH_DRAW):
        for sign, remedy, keys in _READ_ONCE:
            if within(key, *keys) and getattr(model, sign, False):
                raise InputError(f"model.{key} can't change once training has begun. {remedy}")
    # The constructor has the checks, and builds no layers.
    arguments = {key: settings[key] for key in names} | {name: value}
    # A schedule may start at 0, and pass it in the last batch, which overshoots `total_steps`.
    is_paused = model.is_fitting and isinstance(arguments["lr"], Real) and arguments["lr"] <= 0
    checked = vars(base(**arguments | {"lr": 1.0} if is_paused else arguments))
    attribute = "compile_mode" if name == "compile" else name
    vars(model)[attribute] = 0.0 if is_paused and name == "lr" else checked[attribute]
    if model.is_fitting:
        for key in changed & (unused := model.unused_keys()).keys():
            vars(model)[attribute] = old
            raise InputError(f"model.{key} has no effect {unused[key]}.")
        for key in changed:
            configured = model.changed_settings.get(key, [before.get(key)])[0]
            model.changed_settings[key] = [configured, model.lr if key == "lr" else after[key]]


def restore_changes(model: Any, saved: Mapping[str, list[Any]]) -> None:
    """Make an earlier launch's changes again, except to keys that the config has since changed."""
    groups: dict[str, Any] = {}
    for key, (configured, value) in saved.items():
        name, _, field = key.partition(".")
        if _by_key(name, getattr(model, name)).get(key) == configured:
            model.changed_settings[key] = [configured, value]
            groups[name] = groups.get(name, {}) | {field: value} if field else value
    for name, value in groups.items():
        is_group = isinstance(value, dict)
        vars(model)[name] = dataclasses.replace(vars(model)[name], **value) if is_group else value


def refuse_misplaced(model: Any, name: str) -> None:
    """Refuse a new attribute that is meant as a setting, and that nothing would read."""
    if name in vars(model) and name != "minibatch_size":  # which only serves estimates of cost
        return
    groups = [x for x in keys_of(model.__class__)[1] if hasattr(vars(model).get(x), "__dict__")]
    homes = [f"model.{x} = {{{name!r}: ...}}" for x in groups if name in vars(vars(model)[x])]
    if name == "epsilon" and hasattr(model, "epsilon_end"):
        homes = ["model.epsilon_start and model.epsilon_end"]
    if name == "minibatch_size" and model.is_off_policy:
        homes = ["model.batch_size"]
    hint = f" Set {homes[0]}." if homes else sb3_hint(name, model.is_off_policy)
    if hint and (homes or hint.startswith(" Use model.")):
        raise InputError(f"{type(model).__name__} has no setting {name}.{hint}")


def _differ(old: Any, new: Any) -> bool:
    return new is not old and new != old


def _by_key(name: str, value: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(value):
        return {f"{name}.{key}": item for key, item in vars(value).items()}
    return {name: value}
