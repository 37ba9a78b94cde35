"""Early errors for data and settings that an algorithm can't learn from."""

import inspect
from typing import Any

from lit_rl.data.base import BatchSource
from lit_rl.data.replay.settings import Replay
from lit_rl.policy.fingerprint import example_distribution
from lit_rl.utils.errors import InputError
from lit_rl.utils.notices import log


def check_source(module: Any, data: Any) -> None:
    """Refuse data that the algorithm can't learn from."""
    name, is_offline = type(module).__name__, data.is_offline
    if module.needs_dataset and not is_offline:
        raise InputError(
            f"{name} learns from data.dataset. Set that to a log's file, or a Minari id."
        )
    if is_offline and not module.takes_datasets:
        beside = ", or mix it into replay as data.demonstrations" * module.is_off_policy
        raise InputError(f"{name} can't learn from data.dataset alone. Use BC or TD7{beside}.")
    if getattr(data, "held_out", 0) and not module.needs_dataset:
        raise InputError(f"data.held_out is for BC, and {name} would only lose those episodes")
    has_demonstrations = getattr(data, "demonstrations", None) is not None
    if has_demonstrations and not module.is_off_policy:
        raise InputError(
            f"data.demonstrations go into replay, which {name} has none of. "
            "Clone them with bc_default, and go on from that run with init_from."
        )
    has_steps = getattr(data, "collector_kind", None) == "fast" and not is_offline
    if module.all_info_keys and (has_demonstrations or not has_steps):
        raise InputError(
            f"{name} needs {module.all_info_keys[0]} from the info of each step. That takes an "
            "env with data.collector fast, and no data.dataset or data.demonstrations."
        )
    replay = module.replay if module.is_off_policy else Replay()
    if replay.demonstration_share != Replay.demonstration_share and not has_demonstrations:
        raise InputError("model.replay.demonstration_share needs data.demonstrations")


def warn_of_unused_keys(module: Any) -> None:
    """Name each key that is set but has no effect."""
    for key, reason in module.unused_keys().items():
        group, name = key.split(".")
        settings = getattr(module, group)
        if getattr(settings, name) != getattr(type(settings), name):
            log.warning(f"model.{key} has no effect {reason}.")


def sequence_length(module: Any) -> int:
    """The steps that stay together in a minibatch. A user's network tells once it is built."""
    has_memory = getattr(module.network, "memory", None) or (
        hasattr(module, "policy") and module.policy.learners[0].memory_width
    )
    return module.network.sequence_length if has_memory or module.needs_sequences else 1


def check_sequences(module: Any) -> None:
    length = sequence_length(module)
    for key in ["batch_size"] if module.is_off_policy else ["rollout_steps", "minibatch_size"]:
        if (size := getattr(module, key)) and size % length:
            raise InputError(
                f"model.{key} ({size}) must be a multiple of network.sequence_length, {length}"
            )


def check_one_agent(module: Any) -> None:
    for key, is_set in {
        "model.exploration": module.exploration != type(module.exploration)(),
        "model.constraints": module.constraints,
        "model.mirror": module.mirror,
        "info_keys": module.info_keys,
    }.items():
        if is_set and hasattr(module.policy, "groups"):
            raise InputError(f"{key} is for an env with one agent. Leave it out.")


def check_exploration(module: Any) -> None:
    if module.exploration.max_hold > 1:
        distribution = example_distribution(module.policy.network, module.policy.observations)
        if not inspect.signature(distribution.sample).parameters:
            raise InputError(
                "model.exploration.max_hold needs an actor that gives a tensor, not a distribution"
            )


def check_built(module: Any, data: BatchSource) -> None:
    """Refuse what depends on the envs or on the network."""
    check_sequences(module)
    has_sequences = sequence_length(module) > 1 or module.policy.learners[0].memory_width
    if has_sequences and module.is_off_policy:
        for key, is_set in {
            "model.replay.prioritized": module.replay.prioritized,
            "model.replay.hindsight": module.replay.hindsight,
            "data.demonstrations": getattr(data, "demonstrations", None) is not None,
            "data.dataset": data.is_offline and module.policy.memory_width,
        }.items():
            if is_set:
                raise InputError(f"{key} does not work with sequences from replay. Leave it out.")
    if not data.has_reset_steps:
        return
    cause = "These envs spend a step on each reset"
    remedy = "Make them with autoreset_mode SAME_STEP, or give the single env."
    if has_sequences:
        raise InputError(
            f"{cause}, which would fall inside a recurrent policy's sequences. {remedy}"
        )
    if not module.skips_reset_steps:
        raise InputError(
            f"{cause}, which {type(module).__name__} would train on. {remedy} "
            "If it takes its samples from Rollout.minibatches, set skips_reset_steps = True in it."
        )
