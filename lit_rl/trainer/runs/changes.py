"""What may change when a run is resumed."""

from collections.abc import Mapping
from typing import Any

from lit_rl.policy.run_folder import Run
from lit_rl.utils.config_values import whole, within
from lit_rl.utils.errors import InputError

# Changing one of these would make it a different run, or invalidate the saved weights.
_FIXED = (
    "seed_everything",
    "init_from",
    "data.env",
    "data.ignore_keys",
    "data.agents.groups",
    "data.agents.frozen",
    "data.agents.ids",
    "data.agents.critic",
    "model.class_path",
    "model.hidden_sizes",
    "model.network",
    "model.normalize",
    "model.exploration.max_hold",
    "model.exploration.bonus",
    "model.optimizer.class_path",
)

_IGNORED_KEYS = (
    "run_dir",
    "threads",
    "best_mode",  # a new best is announced by itself
    "trainer.callbacks",
    "trainer.logger",
    "trainer.enable_progress_bar",
    "trainer.max_time",
)
_CLASS_ARGUMENTS = (
    "model.network.init_args",
    "model.optimizer.init_args",
    "model.optimizer.lr_scheduler",
)

Changes = dict[str, tuple[Any, Any]]


def changed_settings(saved: Mapping[str, Any], given: Mapping[str, Any]) -> Changes:
    """The old and new value of each changed key, apart from those in `_IGNORED_KEYS`."""
    old, new = flat_settings(saved), flat_settings(given)
    return {
        key: (old[key], new[key])
        for key in new
        if key in old and _differ(key, old[key], new[key]) and not within(key, *_IGNORED_KEYS)
    }


def _differ(key: str, old: Any, new: Any) -> bool:
    if within(key, "trainer"):  # Lightning takes 2 and "2" alike, and a flag gives the latter
        old, new = whole(old), whole(new)
    return old != new and repr(old) != repr(new)  # a NaN does not equal itself


def check_resumable(run: Run, changes: Changes, finished: bool) -> None:
    """Refuse any change that could not take effect."""
    for key, (old, new) in changes.items():
        has_other_costs = key == "model.constraints" and {*(old or ())} != {*(new or ())}
        if has_other_costs or within(key, *_FIXED):
            keep = ", with init_from to keep the weights" * (not within(key, "model"))
            raise InputError(
                f"{run.dir} holds a run with {key} {old}, which can't change to {new}. "
                f"Give a new run_dir{keep}."
            )
        if finished and within(key, "model", "data"):
            raise InputError(
                f"{run.dir} is finished, so the new {key} would do nothing. "
                "Raise total_steps or minutes, or give a new run_dir."
            )


def check_ranks_agree(configs: list[dict[str, Any]]) -> None:
    """Ranks that differ in these keys would learn different weights, or wait for each other."""
    shared = (
        *("model", "init_from", "data.num_envs", "trainer.precision"),
        *("total_steps", "minutes", "probe_steps"),
        *("eval_every", "eval_episodes", "eval_scenarios", "eval_process", "best_monitor"),
        *("checkpoint_every", "keep_every"),
    )
    for rank, theirs in enumerate(configs):
        for key, (first, other) in changed_settings(configs[0], theirs).items():
            if within(key, *shared) and key != "model.replay.folder":
                raise InputError(
                    f"{key} is {first!s:.100} on rank 0, but {other!s:.100} on rank {rank}. "
                    "Give every rank the same."
                )


def check_same_units(changes: Changes) -> None:
    """For `init_from`: the critic's weights are only valid with the same normalisation."""
    for key, (old, new) in changes.items():
        if within(key, "model.normalize"):
            raise InputError(f"init_from was trained with {key} {old}, but this run has {new}")


def flat_settings(
    config: Mapping[str, Any],
    whole: tuple[str, ...] = (
        "kwargs",
        "encoders",
        "layouts",
        "groups",
        "frozen",
        "constraints",
        "columns",
    ),
    prefix: str = "",
) -> dict[str, Any]:
    """Flatten to dotted keys. A group whose name ends in one of `whole` stays one value."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if whole and f"{prefix}{key}" in _CLASS_ARGUMENTS:
            flat[f"{prefix}{key}"] = value
        elif isinstance(value, Mapping) and not str(key).endswith(whole):
            is_silent = key == "init_args" and f"{prefix}{key}" not in _CLASS_ARGUMENTS
            flat |= flat_settings(value, whole, prefix if is_silent else f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat
