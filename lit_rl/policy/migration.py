"""Migrating what an earlier release wrote to the current format."""

import copy
import math
import re
from typing import Any

import numpy as np

from lit_rl.envs.spaces.actions import ActionCodec
from lit_rl.envs.spaces.description import rebuild_space
from lit_rl.envs.spaces.observations import ObservationCodec

# Keys added since format 1, with the values that match how an earlier run behaved.
_RUN_KEYS = {"best_monitor": None, "best_mode": "max", "minutes": None, "probe_steps": 0}
_RUN_KEYS |= {"eval_scenarios": None}
_DATA_KEYS: dict[str, Any] = {
    "restart_failed_envs": False,
    "eval_on_training_envs": False,
    "eval_wrappers": None,
    "keep_replay": None,
    "dataset": None,
    "held_out": 0.0,
    "demonstrations": None,
    "columns": {},
    "csv": {"sep": ",", "decimal": ".", "encoding": "utf-8", "skiprows": 0},
    "agents": {"groups": {}, "frozen": {}, "ids": False, "critic": "own", "eval_against": None},
}
# Evaluation was under these wrappers, so its scores don't compare with today's.
_LEFT_OUT = "ClipReward|NormalizeReward|EpisodicLifeEnv|ActionBonus|PositionBonus"
_CLOCK = {"has_new_critic": False, "longest_episode": 0, "traces": {}} | dict.fromkeys(
    ("seconds", "starting_seconds", "reserved_seconds", "spent_budget"), 0.0
)
_EXPLORATION = {"max_hold": 1, "bonus": 0.0, "bonus_steps": None}
_MODEL_KEYS: dict[str, dict[str, Any]] = {
    "optimizer": {"decay": "linear", "class_path": None, "init_args": {}, "lr_scheduler": None},
    "network": {
        "layouts": {},
        "critic_only": [],
        "sequence_length": 16,
        "class_path": None,
        "init_args": {},
    },
    "normalize": {"min_std": 0.0},
    "replay": {
        "recency": 0.0,
        "on_device": None,
        "max_priority_every": None,
        "hindsight": False,
        "hindsight_share": 0.8,
        "demonstration_share": 0.25,
    },
}
_RECURRENT_KEYS = {"candidate_width": 32, "memory": None, "memory_size": 64}
_SAC_KEYS: dict[str, dict[str, Any]] = {
    "objective": {
        "choice_entropy": 0.25,
        "actor_stride": 1,
        "action_penalty": 0.0,
        "slow_start": 0,
    },
    "exploration": _EXPLORATION,
    "network": {"unit_weights": False},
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
    if "advantages" in arguments and "epochs" in arguments:  # PPO
        arguments.setdefault("exploration", _EXPLORATION.copy())
        arguments.setdefault("mirror", None)
        arguments.setdefault("constraints", {})
    if arguments.get("network", {}).keys() & {"dueling", "temperature_init"}:  # DQN or SAC
        arguments["network"] = _RECURRENT_KEYS | arguments["network"]
    if "temperature_init" in arguments.get("network", {}):
        arguments.setdefault("constraints", {})
        for group, keys in _SAC_KEYS.items():
            arguments[group] = keys | arguments.get(group, {})
    if isinstance(config.get("data"), dict) and not config["data"].get("recorded"):
        config["data"] = _DATA_KEYS | config["data"]
    return _RUN_KEYS | config


def migrated(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint of any format, converted one format at a time to today's."""
    for convert in (from_format_1, from_format_2)[checkpoint["format_version"] - 1 :]:
        checkpoint = convert(checkpoint)
    return checkpoint


def from_format_2(old: dict[str, Any]) -> dict[str, Any]:
    new = _with_new_entries(_with_new_policies(old))
    if "training" not in new:
        return new
    new["training"]["clock"] = _CLOCK | new["training"]["clock"]
    new["training"]["changed_settings"] = {}
    new["callbacks"] = {key: _callback(key, x) for key, x in new["callbacks"].items()}
    for rank in new["training"]["ranks"]:
        if "collector" in rank["data"]:
            rank["data"] = _episodes_in_progress(rank["data"])
        if rank["replay"] is not None:
            rank["replay"]["records"] = None
            added = {"ends_at_goal": False, "reward_sizes": {"largest": 0.0, "usual": math.inf}}
            rank["replay"] = added | rank["replay"]
    return new


def _with_new_entries(old: dict[str, Any]) -> dict[str, Any]:
    """What any checkpoint or snapshot says of its run, its envs and its score."""
    config, unchanged = with_new_keys(old["config"]), {"settings": {}, "calls": 0}
    if config["eval_max_steps"] == 30_000:  # it was the default, whatever the env's own limit
        config["eval_max_steps"] = None
    for key in config["data"].keys() & {"env_kwargs", "eval_env_kwargs", "wrappers"}:
        config["data"][key] = _with_objects(config["data"][key])
    envs = {"statistics": {}, "is_batched": False, "longest_episode": 0, "training": unchanged}
    envs |= unchanged | old.get("envs", {})
    new: dict[str, Any] = {
        "files": {},
        "fingerprints": None,
        "has_trained_critic": True,
        "score_mode": "max",
    } | old
    for column, value in old.get("score", {}).items():
        task = {"settings": envs["settings"], "calls": 0}
        task |= {"longest": 0} if column.startswith("eval_") else {}
        top = {"value": value if new["score_mode"] == "max" else -value}
        is_outdated = column.startswith("eval_") and re.search(
            _LEFT_OUT, str(config["data"].get("wrappers"))
        )
        new["selection"] = {"top": None if is_outdated else top, "task": task, "since": 0}
    return new | {"config": config, "envs": envs}


def _with_objects(value: Any, key: Any = None) -> Any:
    """Format 1 wrote an object among the env's arguments as its type's name."""
    if isinstance(value, dict):
        return {name: _with_objects(x, name) for name, x in value.items()}
    if isinstance(value, list):
        return [_with_objects(x, key) for x in value]
    is_object = isinstance(value, str) and re.fullmatch(r"<\w+(\.[\w<>]+)+>", value)
    if is_object and key not in (None, "class_path"):
        return {"<object>": value[1:-1], "fingerprint": None}
    return value


def _callback(key: str, old: dict[str, Any]) -> dict[str, Any]:
    if key == "Counters":  # it kept single episodes, where it now keeps the totals of batches
        numbers = ({"<return>": x[0], "<length>": x[1]} | x[2] for x in old["recent"])
        recent = [{name: (1, x, 0.0) for name, x in episode.items()} for episode in numbers]
        return {"failures": None, "info_keys": []} | old | {"recent": recent}
    if key == "Evaluation":
        return {"restarted_at": 0, "info_keys": []} | old
    if key == "BackgroundEvaluation":
        snapshots = list(map(_with_new_entries, old["snapshots"]))
        return {"info_keys": []} | old | {"snapshots": snapshots}
    return {"is_postponed": False} | old if {"level", "since", "value"} == _keys(old) else old


def _keys(state: Any) -> set[Any]:
    return set(state) if isinstance(state, dict) else set()


def _episodes_in_progress(old: dict[str, Any]) -> dict[str, Any]:
    calls = {"training": 0, "evaluation": 0}
    new = {"statistics": {}, "settings": {}, "calls": calls} | old
    if "envs" not in (collector := old["collector"] or {}):
        return new
    envs, actions = collector["envs"], collector.get("actions", [])
    collector["checksums"], collector["policy_state"] = [None] * len(actions), (None, None)
    # The policy's state was part of the observation, and was appended to each action.
    if (memory := collector["observation"].pop("memory", None)) is not None:
        collector["policy_state"] = memory, (memory == 0).all(1)
        collector["actions"] = [action[:, : -memory.shape[1]] for action in actions]
    if collector["backend"].startswith("gymnasium"):
        for share in envs.get("workers", [envs]) or []:
            added = {"settings": [], "checksums": np.zeros(0, np.int64)}
            share["episodes"] = [added | x for x in share["episodes"]]
    elif collector["backend"] == "mujoco":  # the resumed episodes of format 1 report no sums
        envs.setdefault("info_sums", np.full((16, len(envs["elapsed"])), np.nan))
    else:
        collector["envs"] = {
            "obstacle": "an earlier release did not save this env",
            "ends": {},
        } | envs
    if len(actions) and collector["backend"] != "mujoco":
        new["collector"] = None  # they could only be replayed blindly, on what may be the world
    return new


def _with_new_policies(old: Any) -> Any:
    """Convert each policy and its module's weights, including those in a callback's state."""
    if isinstance(old, list):
        return list(map(_with_new_policies, old))
    if not isinstance(old, dict):
        return old
    new = {key: _with_new_policies(item) for key, item in old.items()}
    if _is_policy(old):
        return _policy(new)
    if _is_policy(old.get("policy")):
        for key in {"state_dict", "current_model_state"} & old.keys():
            new[key] = _weights(old[key], old["policy"], "policy.")
    return new


def _is_policy(value: Any) -> bool:
    return isinstance(value, dict) and {"description", "weights", "masked"} <= value.keys()


def _policy(old: dict[str, Any]) -> dict[str, Any]:
    description = {"observation_min_std": 0.0} | old["description"]
    if "layouts" not in description and "members" not in old:
        description["layouts"] = _layouts_of_format_1(description)
    if "members" not in old:
        description["network"] = {"sequence_length": 16} | description["network"]
    if "log_std_init" in description["network"]:
        description["network"] = {"layer_norm": False} | description["network"]
    if "temperature_init" in description["network"]:
        description["network"] = _SAC_KEYS["network"] | description["network"]
    new: dict[str, Any] = {"fingerprint": None, "sometimes_masked": False, "examples": {}, **old}
    # Format 1 centred dueling advantages on the legal actions: other values, but the same order.
    if description.pop("legacy", True) and description["kind"] == "Q":
        new["fingerprint"] = None
    return new | {"description": description, "weights": _weights(old["weights"], old, "")}


def _layouts_of_format_1(description: dict[str, Any]) -> dict[str, str]:
    """It took a Box for an image only if that held bytes, flags, 0..1 or 0..255."""
    actions = ActionCodec(rebuild_space(description["action_space"]))
    layouts = {}
    for box in ObservationCodec(rebuild_space(description["observation_space"]), actions).boxes:
        space = box.space
        has_range = (space.low == 0).all() and any((space.high == x).all() for x in (1, 255))
        layouts[box.key] = box.layout if has_range or space.dtype in ("uint8", "bool") else "vector"
    return layouts


def _weights(old: dict[str, Any], policy: dict[str, Any], prefix: str) -> dict[str, Any]:
    """A state dict that has the weights of this old policy under `prefix`."""
    import torch  # not sooner, since a report migrates only configs

    from lit_rl.networks.action_range import wide_radii
    from lit_rl.utils.moments import no_moments

    if "members" in policy:
        for index, member in enumerate(policy["members"].values()):
            old = _weights(old, member, f"{prefix}members.{index}.")
        return old
    new, description = dict(old), policy["description"]
    for name, state in old.items():
        if name.startswith(f"{prefix}normalizers."):
            # A feature with less spread was left unscaled, and `min_std` ignored a feature's range.
            variance = state["variance"] * (state["variance"].sqrt() > 1e-8)
            new[name] = state | {"variance": variance}
            if description.get("observation_min_std"):
                new[name]["extents"] = torch.ones(2, *variance.shape, dtype=torch.float64)
    if wide_radii(ActionCodec(rebuild_space(description["action_space"]))).any():
        new |= {f"{prefix}action_range.{key}": torch.ones(()) for key in ("factor", "is_settled")}
    is_off_policy = description["kind"] != "actor-critic"
    added = {"sizes": torch.zeros(1, dtype=torch.float64), "is_unit_fixed": is_off_policy}
    name = f"{prefix}reward_scale._extra_state"
    new[name] = added | old[name]
    for scale in (name, f"{prefix}value_scale._extra_state"):
        if new[scale]["mean"] == new[scale]["variance"] == 0:  # format 1 counted returns of 0
            new[scale] = new[scale] | no_moments()._asdict()
    if is_off_policy:  # its values are in the env's own unit, and so are those of its targets
        own = [x.removeprefix("network") for x in policy["weights"] if x.startswith("network.")]
        for network in (x.removesuffix(own[0]) for x in old if x.endswith(own[0])):
            if all(network + x in old for x in own):
                new[f"{network}.reward_unit"] = torch.ones(())
    return new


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
                "classes": None,  # unknown
                "scheduler_classes": [],
                "frozen": [],
                "configured": {
                    "optimizers": [[{"params": list(x), "lr": 0.0}] for x in by_name],
                    "schedulers": [],
                    "frozen": [],
                },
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
