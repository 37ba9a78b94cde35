"""Whether a policy fits an env or a checkpoint, and if not, what differs."""

from collections.abc import Mapping, Sequence
from typing import Any

from lit_rl.envs.spaces.agents import Agents
from lit_rl.envs.spaces.description import describe_space, rebuild_space, without_bounds
from lit_rl.envs.spaces.nesting import name_of, walk
from lit_rl.networks.settings import ActorCriticSettings
from lit_rl.utils.errors import InputError

# Settings that change what the weights mean but not their shapes, with their config keys.
_NOT_IN_WEIGHTS = {
    "kind": None,
    "normalize_observations": "normalize.observations",
    "observation_clip": "normalize.clip",
    "observation_min_std": "normalize.min_std",
    **{
        name: f"network.{name}"
        for name in ("activation", "critic_activation", "layer_norm", "quantiles", "memory")
    },
    "unit_weights": "network.unit_weights",
    "class_path": "network.class_path",
}


def check_spaces(policy: Any, envs: Any) -> None:
    """`envs` is anything with an `observation_space` and an `action_space`."""
    for name in ("observation_space", "action_space"):
        expected, found = getattr(policy, name), getattr(envs, name)
        described: list[Any] = [describe_space(expected), describe_space(found)]
        if name == "observation_space" and policy.description["network"].get("critic_only"):
            # A deployment env does not need the critic-only parts.
            parts = (_actor_parts(x, policy.description["network"]) for x in (expected, found))
            described = [[{name: part} for name, part in x.items()] for x in parts]  # in order
        if name == "action_space" and isinstance(expected, Agents):
            groups = (x.groups.values() for x in (expected, found))
            described = [[describe_space(x.action_space) for x in each] for each in groups]
        if name == "observation_space":  # its bounds often depend on the data, so ignore them
            described = without_bounds(described, keep_dtype=True)
        if described[0] != described[1]:
            raise InputError(f"The policy's {name} is {expected}, but the env's is {found}")


def saved_layouts(descriptions: Sequence[Mapping[str, Any]], space: Any) -> dict[str, str]:
    """How the first of these saved policies that has this observation space read its Boxes."""
    wanted = without_bounds(describe_space(space))
    fitting = (x for x in descriptions if without_bounds(x["observation_space"]) == wanted)
    return next((x["layouts"] for x in fitting), {})


def _actor_parts(space: Any, network: Mapping[str, Any]) -> dict[str, Any]:
    hidden = set(map(str, network.get("critic_only", ())))
    return {
        name_of(path): describe_space(part)
        for path, part in walk(space)
        if hidden.isdisjoint(name_of(path[: end + 1]) for end in range(len(path)))
    }


def _read_by_actor(description: Mapping[str, Any]) -> dict[str, Any]:
    space = rebuild_space(description["observation_space"])
    return {k: without_bounds(x) for k, x in _actor_parts(space, description["network"]).items()}


def critic_reads_other_parts(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> bool:
    """Whether the observation spaces of two of PPO's policies differ only in `critic_only`."""
    if not ours["kind"] == theirs["kind"] == ActorCriticSettings.kind:
        return False
    own, other = map(_read_by_actor, (ours, theirs))
    is_unnamed = "" in own or "" in other  # a space without parts has no name to compare
    reads_alike = list(own.values()) == list(other.values()) and (is_unnamed or [*own] == [*other])
    whole = without_bounds([x["observation_space"] for x in (ours, theirs)])
    return reads_alike and whole[0] != whole[1]


def check_checkpoint_fits(
    description: dict[str, Any],
    weights: Mapping[str, Any],
    saved: Mapping[str, Any],
    same_spaces: bool,
) -> None:
    own, other = map(_read_by_actor, (description, saved["description"]))
    if other.keys() < own.keys():
        hidden = [*description["network"]["critic_only"], *(x for x in own if x not in other)]
        setting = "data.ignore_keys" if description["kind"] == "Q" else "model.network.critic_only"
        raise InputError(
            f"The checkpoint's policy reads only {', '.join(other)}. "
            f"Set {setting} to [{', '.join(map(str, hidden))}]."
        )
    for name in ("observation_space", "action_space"):
        theirs, ours = saved["description"][name], description[name]
        if name == "observation_space":
            theirs, ours = without_bounds([theirs, ours], keep_dtype=same_spaces)
        if theirs != ours:
            theirs, ours = (rebuild_space(x[name]) for x in (saved["description"], description))
            raise InputError(f"The checkpoint's {name} is {theirs}, but the env's is {ours}")
    for key, theirs in saved["description"]["layouts"].items():
        if theirs != (ours := description["layouts"][key]):
            raise InputError(
                f"The checkpoint reads {key} as {theirs}, but the model as {ours}. "
                "Set model.network.layouts."
            )
    for name in _NOT_IN_WEIGHTS:
        theirs, ours = ((d | d["network"]).get(name) for d in (saved["description"], description))
        if theirs != ours:
            remedy = f". Set model.{key} to match." if (key := _NOT_IN_WEIGHTS[name]) else ""
            raise InputError(
                f"The checkpoint's {name} is {theirs}, but the model's is {ours}{remedy}"
            )
    check_weights_fit(weights, saved["weights"])


def check_weights_fit(weights: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    theirs, ours = _shapes(saved), _shapes(weights)
    for name in ours | theirs:
        if theirs.get(name) != ours.get(name):
            raise InputError(
                f"The layer {name} is {theirs.get(name, 'missing')} in the checkpoint, "
                f"but {ours.get(name, 'missing')} in the model"
            )


def _shapes(weights: Mapping[str, Any]) -> dict[str, list[int]]:
    return {name: list(getattr(item, "shape", [])) for name, item in weights.items()}
