"""Migrating what an earlier release wrote to the current format."""

import copy
from collections.abc import Mapping
from typing import Any

# Keys added since format 1, with the values that match how a format 1 run behaved.
_RUN_KEYS = {"best_monitor": None, "best_mode": "max"}
_DATA_KEYS: dict[str, Any] = {
    "restart_failed_envs": False,
    "eval_on_training_envs": False,
    "dataset": None,
    "held_out": 0.0,
    "demonstrations": None,
    "agents": {"groups": {}, "frozen": {}, "ids": False, "critic": "own", "eval_against": None},
}
_MODEL_KEYS: dict[str, dict[str, Any]] = {
    "optimizer": {"decay": "linear", "class_path": None, "init_args": {}, "lr_scheduler": None},
    "network": {"layouts": {}, "critic_only": [], "class_path": None, "init_args": {}},
    "normalize": {"min_std": 0.0},
    "replay": {
        "on_device": None,
        "max_priority_every": None,
        "hindsight": False,
        "hindsight_share": 0.8,
        "demonstration_share": 0.25,
    },
}


def with_new_keys(config: dict[str, Any]) -> dict[str, Any]:
    """A run's config, with the keys that its release lacked."""
    config = copy.deepcopy(config)
    arguments = config.get("model", {}).get("init_args", {})
    for group, keys in _MODEL_KEYS.items():
        if isinstance(arguments.get(group), dict):
            arguments[group] = keys | arguments[group]
    if "log_std_init" in arguments.get("network", {}):
        arguments["network"].setdefault("layer_norm", False)
    if isinstance(config.get("data"), dict) and not config["data"].get("recorded"):
        config["data"] = _DATA_KEYS | config["data"]
    return _RUN_KEYS | config


def description_of(policy: Mapping[str, Any]) -> dict[str, Any]:
    """The description of a saved policy of any format, such as one in a callback's state."""
    return {"legacy": True, "layouts": {}, "observation_min_std": 0.0} | policy["description"]


def envs_of(snapshot: Mapping[str, Any]) -> dict[str, Any]:
    """The evaluation envs' statistics and settings, from a checkpoint of any format."""
    return snapshot.get("envs", {"statistics": {}, "settings": {}})


def migrated(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint of any format, converted one format at a time to today's."""
    for convert in (from_format_1, from_format_2)[checkpoint["format_version"] - 1 :]:
        checkpoint = convert(checkpoint)
    return checkpoint


def from_format_2(old: dict[str, Any]) -> dict[str, Any]:
    return old


def from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    """Format 2 is a Lightning checkpoint too: it has `state_dict`, `callbacks` and the like."""
    new = _snapshot(old)
    if (training := old.get("training")) is None:
        return new
    counts, every = training["algorithm"], old["config"]["eval_every"]
    callbacks = {key: state for key, state in training["callbacks"].items() if state}
    if background := callbacks.get("BackgroundEvaluation"):
        background["snapshots"] = list(map(_snapshot, background["snapshots"]))
    by_name = training["optimizers"]
    new["state_dict"] |= training["other_weights"]
    return new | {
        "pytorch-lightning_version": "2.6.0",
        "global_step": counts["updates"] + counts["skipped_updates"],
        "callbacks": callbacks,
        "optimizer_states": [
            {"state": dict(enumerate(x.values())), "param_groups": [{}]} for x in by_name
        ],
        "lr_schedulers": [],
        "training": {
            "clock": {"filling_since": 0, "epochs": every and old["env_steps"] // every} | counts,
            "optimizers": {
                "names": [[list(x)] for x in by_name],
                "scheduler_classes": [],
                "frozen": [],
                "configured": {"optimizers": [[] for _ in by_name], "schedulers": [], "frozen": []},
            },
            "schedulers_left_at": [],
            "precision": training["precision"],
            "ranks": list(map(_rank, training["ranks"])),
            "stopped_early": False,
            "hook_failed": False,
        },
    }


def _snapshot(old: dict[str, Any]) -> dict[str, Any]:
    weights = {f"policy.{name}": x for name, x in old["policy"]["weights"].items()}
    return old | {"config": with_new_keys(old["config"]), "state_dict": weights}


def _rank(old: dict[str, Any]) -> dict[str, Any]:
    tally = old["algorithm"].get("tally", {"sums": {}, "steps": 0})
    data = dict(old["data"])
    if "collector" in data:  # the envs and the learner had the same global generators
        data["collector"] = data["collector"] | {"random": old["random"]}
    return {
        **{key: old[key] for key in ("random", "episodes")},
        "data": data,
        "replay": old["algorithm"].get("replay"),
        "tally": {"sums": tally["sums"], "counts": dict.fromkeys(tally["sums"], tally["steps"])},
    }
