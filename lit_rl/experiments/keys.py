"""The config keys that our own classes define."""

import dataclasses
import inspect
import os
from collections.abc import Mapping
from functools import cache
from typing import Any, get_args

from lit_rl.algorithms.bc import BC
from lit_rl.algorithms.distill import Distill
from lit_rl.algorithms.dqn import DQN
from lit_rl.algorithms.ppo import PPO
from lit_rl.algorithms.sac import SAC
from lit_rl.algorithms.td7 import TD7
from lit_rl.data.datamodule import EnvDataModule
from lit_rl.trainer.trainer import Trainer
from lit_rl.utils.config_values import whole
from lit_rl.utils.errors import InputError

ALGORITHMS = PPO, DQN, SAC, TD7, BC, Distill
_OWNERS = [(Trainer, ""), (EnvDataModule, "data."), *((x, "model.") for x in ALGORITHMS)]


@cache
def known_keys() -> dict[str, Any]:
    """Each key as a flag would name it, with every type that some algorithm takes for it."""
    known: dict[str, Any] = {}
    for owner, prefix in _OWNERS:
        for key, kind in keys_of(owner, prefix).items():
            known[key] = kind if known.get(key, kind) == kind else known[key] | kind
    return known


def is_group(key: str) -> bool:
    return key == "trainer" or any(x.startswith(f"{key}.") for x in known_keys())


def as_meant(key: str, value: Any) -> Any:
    """The key's value, with `1e6` as an integer where a count is meant, and paths as text.

    It refuses an empty value where one is needed, which the parser would let through.
    """
    if isinstance(value, Mapping):
        return {name: as_meant(f"{key}.{name}", x) for name, x in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    kind = known_keys().get(key, Any)
    if value is None and (is_group(key) or (kind is not Any and type(None) not in get_args(kind))):
        raise InputError(f"{key} is empty. Give it a value, or remove it.")
    return whole(value) if kind in (int, int | None) else value


def keys_of(kind: type, prefix: str = "") -> dict[str, Any]:
    """The arguments of a class with their types, and those of its groups by dotted names."""
    keys: dict[str, Any] = {}
    for name, parameter in inspect.signature(kind).parameters.items():
        if dataclasses.is_dataclass(parameter.default):
            keys |= keys_of(type(parameter.default), f"{prefix}{name}.")
        elif parameter.kind is not parameter.VAR_KEYWORD:
            keys[prefix + name] = parameter.annotation
    return keys
