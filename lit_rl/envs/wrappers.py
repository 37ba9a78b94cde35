"""An env's wrappers: finding them, and telling those that belong to the task from the others."""

import dis
import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from numbers import Integral
from typing import Any

import gymnasium as gym
from gymnasium.vector import SyncVectorEnv, VectorWrapper

from lit_rl.envs.commands import layers_of
from lit_rl.utils.config_values import class_entry, import_class

# What replaces a wrapper or transform that keeps running statistics.
FOR_OBSERVATIONS = "model.normalize.observations"
FOR_REWARDS = "model.normalize.rewards if the model is PPO"
# Those of Gymnasium, Stable-Baselines3 and MiniGrid that change the score to help learning.
_TRAINING_ONLY = {
    "ClipReward", "NormalizeReward", "ClipRewardEnv", "EpisodicLifeEnv", "ActionBonus",
    "PositionBonus",
}  # fmt: skip
_MEANS = ("mean", "mu")
# As Gymnasium, Isaac Lab, MiniGrid, PettingZoo and robosuite call it.
_TIME_LIMITS = (
    "_max_episode_steps", "max_episode_steps", "max_episode_length", "max_steps", "max_cycles",
    "horizon",
)  # fmt: skip


def as_function(entry: Any) -> Callable[[Any], Any]:
    """The function that applies an entry of `data.wrappers`."""
    kind, arguments = class_entry("data.wrappers", entry)
    bases: list[type] = [VectorWrapper]
    if pettingzoo := sys.modules.get("pettingzoo"):
        bases += [pettingzoo.AECEnv, pettingzoo.ParallelEnv]
    return partial(kind if callable(kind) else import_class(kind, gym.Wrapper, *bases), **arguments)


def for_evaluation(wrappers: Sequence[Any], given: Sequence[Any] | None) -> list[Any]:
    """The wrappers under which a policy is scored: `given`, or else those of the task itself."""
    return [x for x in wrappers if not _is_training_only(x)] if given is None else list(given)


def without_training_aids(env: Any) -> Any:
    """The same for the wrappers that an env's own function has applied."""
    if not isinstance(env, gym.Wrapper):
        return env
    env.env = without_training_aids(env.env)
    return env.env if _is_training_only(type(env)) else env


def unsaved_statistics(env: Any) -> list[str]:
    """A refusal for each wrapper with running statistics, which a saved policy would lack."""
    return [_refusal(layer) for layer in _all_layers(env)[:-1] if has_running_statistics(layer)]


def time_limit(env: Any) -> int:
    """At least the most steps that the env says an episode has, or 0 if it does not say."""
    layers = _all_layers(env)
    found = [getattr(layers[-1], name, 0) for name in _TIME_LIMITS]
    found += [vars(layer).get(name) for layer in layers[:-1] for name in _TIME_LIMITS]
    turns = len(getattr(layers[-1], "possible_agents", [None]))  # each may take a step of its own
    return turns * max((int(x) for x in found if isinstance(x, Integral)), default=0)


def _is_training_only(entry: Any) -> bool:
    kind = class_entry("data.wrappers", entry)[0]
    kind = import_class(kind, object) if isinstance(kind, str) else kind
    kind = kind.func if isinstance(kind, partial) else kind
    names = {base.__name__ for base in getattr(kind, "__mro__", [])}
    return getattr(kind, "training_only", bool(names & _TRAINING_ONLY))


def _all_layers(env: Any) -> list[Any]:
    layers = list(layers_of(env))
    return layers + (
        _all_layers(layers[-1].envs[0]) if isinstance(layers[-1], SyncVectorEnv) else []
    )


def has_running_statistics(layer: Any) -> bool:
    """Whether its code shows that it, or an object of its own, updates a mean or the like."""
    says_no = not inspect.getattr_static(layer, "scales_by_statistics", True)
    if says_no or not vars(layer).get("_update_running_mean", True):
        return False
    # A moving average has no count. One that each reset starts afresh is a part of the task.
    kept = _assigned(layer, "observation", "reward") - _assigned(layer, "reset")
    # The env's own statistics may be a part of its task too, as an average of prices is.
    members = vars(layer) | vars(layer).get("_modules", {})  # a TorchRL transform is a Module
    own = [x for x in members.values() if not hasattr(x, "step")]
    return _has_word(kept, *_MEANS, "running") or any(map(_counts_a_mean, [layer, *own]))


def _counts_a_mean(owner: Any) -> bool:
    state = {**getattr(owner, "__dict__", {}), **getattr(owner, "_buffers", {})}
    if not _has_word(state, *_MEANS):
        return False
    assigned = _assigned(owner, *set(dir(type(owner))) - {"__init__"})
    in_place = (name for name, x in state.items() if hasattr(x, "__setitem__"))
    is_counted = _has_word([*assigned, *getattr(owner, "_buffers", ())], "count", "n")
    return _has_word([*assigned, *in_place], *_MEANS) and (
        is_counted or hasattr(type(owner), "update")
    )


def _assigned(owner: Any, *methods: str) -> set[str]:
    """The attributes that these methods assign to."""
    found = (inspect.unwrap(inspect.getattr_static(type(owner), x, None)) for x in methods)
    steps = (step for x in found if inspect.isfunction(x) for step in dis.get_instructions(x))
    return {step.argval for step in steps if step.opname == "STORE_ATTR"}


def _has_word(names: Iterable[str], *words: str) -> bool:
    return any(word in words for name in names for word in name.split("_"))


def _refusal(layer: Any) -> str:
    name = type(layer).__name__
    if "reward" in name.lower() or isinstance(layer, gym.RewardWrapper):
        effect, key = "so returns would not be the env's own", FOR_REWARDS
    else:
        effect, key = "which no evaluation, checkpoint or export would have", FOR_OBSERVATIONS
    is_gymnasiums = type(layer).__module__.startswith("gymnasium.")
    other = " If they scale nothing, or stay fixed, set scales_by_statistics = False in its class."
    return (
        f"The wrapper {name} keeps running statistics, {effect}. "
        f"Remove it, and use {key}.{'' if is_gymnasiums else other}"
    )
