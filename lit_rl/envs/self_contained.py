"""Which envs are known to behave alike in any process. A user's own may not."""

from typing import Any

import gymnasium as gym
from gymnasium import wrappers
from gymnasium.envs.registration import EnvSpec

from lit_rl.envs.commands import layers_of
from lit_rl.envs.recipe import EnvRecipe
from lit_rl.utils.config_values import class_entry

# Their episodes depend on nothing but `np_random` and the actions, and their copies share nothing.
_PACKAGES = tuple(f"gymnasium.envs.{x}." for x in ("classic_control", "toy_text", "mujoco"))
_PACKAGES += ("lit_rl.tasks.",)
_WRAPPERS = (
    wrappers.ClipAction,
    wrappers.ClipReward,
    wrappers.DtypeObservation,
    wrappers.FilterObservation,
    wrappers.FlattenObservation,
    wrappers.FrameStackObservation,
    wrappers.OrderEnforcing,
    wrappers.RescaleAction,
    wrappers.TimeLimit,
)
# Any other string may be a path, which each new copy would read again.
_NAMES = ("game", "map_name")


def is_self_contained(recipe: EnvRecipe, env: gym.Env) -> bool:
    """`env` is a copy that the recipe has made."""
    spec = recipe.maker()
    if not (isinstance(spec, EnvSpec) and str(spec.entry_point).startswith(_PACKAGES)):
        return False
    arguments = {**spec.kwargs, **recipe.kwargs}
    if arguments.get("real_time") or not all(map(_is_plain, arguments, arguments.values())):
        return False
    kinds = (class_entry("data.wrappers", entry)[0] for entry in recipe.wrappers)
    # A wrapper function may keep a reference to the env, which the user's script can change.
    return all(isinstance(x, str | type) for x in kinds) and all(map(_is_known, layers_of(env)))


def _is_plain(name: str, value: Any) -> bool:
    """Whether the argument is reproducible. None is not: FrozenLake then draws an unseeded map."""
    if isinstance(value, list | tuple):
        return all(isinstance(item, int | float) for item in value)
    return isinstance(value, str if name in _NAMES else int | float)


def _is_known(layer: Any) -> bool:
    kind = type(layer)
    methods = (getattr(layer, name) for name in dir(kind) if callable(getattr(kind, name)))
    homes = {getattr(x, "__globals__", {}).get("__name__", "gymnasium") for x in methods}
    is_unpatched = all(x.startswith(("gymnasium", "lit_rl.", "typing")) for x in homes)
    return is_unpatched and (kind in _WRAPPERS or kind.__module__.startswith(_PACKAGES))
