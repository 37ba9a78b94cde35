"""Making a module's weights, and taking them from a checkpoint."""

import copy
import inspect
import math
import os
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch

from lit_rl.envs.spaces.description import rebuild_space
from lit_rl.networks.heads import ActionHead
from lit_rl.policy.checkpoint import pack, read_checkpoint, unpack
from lit_rl.policy.compatibility import (
    check_spaces,
    check_weights_fit,
    critic_reads_other_parts,
    saved_layouts,
)
from lit_rl.policy.fingerprint import module_types
from lit_rl.policy.loading import policy_from
from lit_rl.policy.policy import Policy
from lit_rl.policy.run_folder import find_checkpoint
from lit_rl.utils.config_values import import_class, is_ours
from lit_rl.utils.errors import InputError, first_line
from lit_rl.utils.notices import log
from lit_rl.utils.process_state import standard_defaults
from lit_rl.utils.processes.cores import torch_threads
from lit_rl.utils.seeding import Stream, spawn_seed
from lit_rl.utils.trees import tree_leaves
from lit_rl.utils.untrusted import check_class, check_classes_in

BLUEPRINT = "_blueprint"  # its key in a state dict
_LEAST_STD = 0.2  # after cloning, where the bounds are at -1 and 1
_SPACES = ("observation_space", "action_space")
_REMEDY = "Build it in a lit_rl.Network, and name that in model.network.class_path."


@standard_defaults()
def build(module: Any, envs: Any, seed: int) -> None:
    """Make the policy and the other layers for these spaces, unless an earlier fit has."""
    if hasattr(module, "policy"):
        check_spaces(module.policy, envs)
        return
    with torch.random.fork_rng(devices=[]), torch_threads(1):
        torch.manual_seed(spawn_seed(seed, Stream.WEIGHTS))
        module.policy = module.build_policy(envs.observation_space, envs.action_space).eval()
        module.build_modules()
        module.build_extras()


def _rebuild_as(module: Any, saved: Mapping[str, Any]) -> None:
    """A saved policy keeps how it reads its inputs, though a new one would be built otherwise."""
    module.built_from = [x["description"] for x in saved.get("members", {"": saved}).values()]
    space, actions = module.policy.observation_space, module.policy.action_space
    is_pooled = saved["description"]["observation_space"].get("is_pooled", False)
    differs = "members" in saved and getattr(space, "is_pooled", is_pooled) != is_pooled
    if differs:
        space = actions = copy.copy(space)
        space.is_pooled = is_pooled
    for policy in module.policy.learners:
        layouts = saved_layouts(module.built_from, policy.observation_space)
        boxes = [x for x in policy.observations.boxes if x.layout_is_guessed]
        differs |= any(layouts.get(x.key, x.layout) != x.layout for x in boxes)
    if differs:
        del module.policy
        build(module, SimpleNamespace(observation_space=space, action_space=actions), 0)


def add_blueprint(module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Add the spaces and counters that an unbuilt module needs to load this state dict."""
    if hasattr(module, "policy"):
        spaces = {name: module.policy.description[name] for name in _SPACES}
        rest = {"masked": module.policy.masked, "clock": module.run_clock.state_dict()}
        state[prefix + BLUEPRINT] = pack(spaces | rest, "/policy")


def drop_blueprint(module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    state.pop(prefix + BLUEPRINT, None)


def build_from(module: Any, saved: Mapping[str, Any]) -> None:
    saved = unpack(saved)
    build(module, SimpleNamespace(**{name: rebuild_space(saved[name]) for name in _SPACES}), 0)
    module.policy.masked = saved["masked"]
    module.run_clock.load_state_dict(module.run_clock.state_dict() | saved["clock"])


@standard_defaults()
def load_module(
    kind: Any, source: str | os.PathLike[str], keys: Mapping[str, Any], strict: bool
) -> Any:
    """Implement `kind.load_from_checkpoint`. It reads every format, and unpickles no code."""
    checkpoint = read_checkpoint(find_checkpoint(source))
    model = checkpoint["config"]["model"]
    arguments = checkpoint.get("hyper_parameters", model["init_args"])
    check_classes_in({name: x for name, x in arguments.items() if name in ("network", "optimizer")})
    if is_ours(kind):  # the run may have used a subclass
        check_class(model["class_path"], {kind.__name__})
        kind = import_class(model["class_path"], kind)
    parameters = inspect.signature(kind.__init__).parameters
    if not any(x.kind is x.VAR_KEYWORD for x in parameters.values()):
        arguments = {name: x for name, x in arguments.items() if name in parameters}
    for name, value in arguments.items():
        objects = [x for x in tree_leaves(value) if isinstance(x, str) and x.startswith("<")]
        if objects and name not in (*keys, "network"):
            raise InputError(f"A checkpoint can't hold the argument {name}, {objects[0]}. Pass it.")
    groups = {  # as with CLI flags, a group keeps the keys that are not overridden
        name: arguments[name] | given
        for name, given in keys.items()
        if isinstance(given, dict) and isinstance(arguments.get(name), dict)
    }
    module, saved = kind(**{**arguments, **keys, **groups}), checkpoint["policy"]
    counts = checkpoint["state_dict"].get(BLUEPRINT) or checkpoint.get("training", {})
    clock = counts.get("clock", {"env_steps": checkpoint["env_steps"]})
    build_from(module, saved["description"] | {"masked": saved["masked"], "clock": clock})
    _rebuild_as(module, saved)
    module.on_load_checkpoint(checkpoint)
    module.policy.load_weights(saved, same_spaces=True)
    sync_targets(module)
    others = _beside_the_policy(checkpoint["state_dict"])
    if strict and others:  # a checkpoint may hold only the policy
        check_weights_fit(_beside_the_policy(module.state_dict()), others)
    module.load_state_dict(others, strict=False)
    return module


def restore(module: Any, checkpoint: Mapping[str, Any]) -> None:
    """For a resume, load the trained weights, even if the checkpoint also has averaged ones."""
    state = checkpoint.get("current_model_state", checkpoint["state_dict"])
    _rebuild_as(module, checkpoint["policy"])
    module.policy.load_weights(checkpoint["policy"], same_spaces=True)
    _, missing = _fitting(module, state)
    if misfits := [name for name in missing if name in state]:
        raise InputError(f"The layer {misfits[0]} has another shape in the checkpoint")
    module.load_state_dict(state, strict=False)


def start_from(module: Any, checkpoint: Mapping[str, Any]) -> None:
    """For `init_from`, load the policy, and the module's other layers whose shapes match."""
    _rebuild_as(module, saved := checkpoint["policy"])
    has_critic = checkpoint["has_trained_critic"]
    if not has_critic or critic_reads_other_parts(module.policy.description, saved["description"]):
        module.run_clock.has_new_critic = True
        saved = _with_critic_of(module.policy.learners[0], saved, is_clone=not has_critic)
    module.policy.load_weights(saved, same_spaces=False)
    fitting, missing = _fitting(module, checkpoint["state_dict"])
    module.load_state_dict(fitting, strict=False)
    sync_targets(module)
    learning = {name for name, weight in module.named_parameters() if weight.requires_grad}
    learning -= {name for name in learning if name.startswith("cost_critics.")}  # as is expected
    if fresh := [name for name in missing if name in learning]:
        log.warning(f"init_from has no weights that fit {', '.join(fresh[:3])}: they start afresh.")


def _with_critic_of(policy: Policy, saved: Mapping[str, Any], is_clone: bool) -> Mapping[str, Any]:
    """Swap in the new run's critic, which may have any shape and read any parts."""
    description, ours = saved["description"], policy.description
    if description["kind"] != ours["kind"]:
        return saved
    keys = ["critic_hidden_sizes", "critic_activation", "layer_norm"]
    theirs = policy_from(saved)
    dropped, added = (_critic_of(each) for each in (theirs, policy))
    weights = {key: x for key, x in saved["weights"].items() if key not in dropped} | added
    if critic_reads_other_parts(ours, description):
        pairs = zip(*(x.observations.for_actor.leaves for x in (policy, theirs)), strict=True)
        names = {own.key: other.key for own, other in pairs}
        policy.normalizers.copy_from(theirs.normalizers, names)
        weights = {k: x for k, x in weights.items() if not k.startswith("normalizers.")}
        weights |= policy.normalizers.state_dict(prefix="normalizers.")
        layouts = {k: description["layouts"][names[k]] for k in ours["layouts"] if k in names}
        description = description | {"observation_space": ours["observation_space"]}
        description |= {"layouts": layouts}
        keys.append("critic_only")
    network = description["network"] | {key: ours["network"][key] for key in keys}
    # A clone of a rule makes almost no errors, and with so little noise PPO would never leave it.
    for name, head in theirs.named_modules() if is_clone else ():
        if isinstance(head, ActionHead) and head.continuous and hasattr(head, "log_std"):
            weights[f"{name}.log_std"] = head.log_std.detach().clamp(min=math.log(_LEAST_STD))
    return {**saved, "description": description | {"network": network}, "weights": weights}


def _critic_of(policy: Policy) -> dict[str, torch.Tensor]:
    critic = set(policy.network.critic_weights())
    return {name: x.detach() for name, x in policy.named_parameters() if x in critic}


@torch.no_grad()
def sync_targets(module: Any) -> None:
    """Copy online weights to their targets, except targets that the policy acts with."""
    acting = {*module.policy.parameters(), *module.policy.buffers()}
    for target, source in reversed(module.target_pairs()):
        if target not in acting:
            target.copy_(source)


def check_loadable(policy: Policy) -> None:
    """Refuse a policy that `load` would fail to rebuild, or would rebuild with other layers."""
    try:
        rebuilt = policy_from(unpack(pack(policy.to_checkpoint(), "/policy")))
    except InputError as error:
        raise InputError(
            f"The network could not be loaded from its checkpoint: {first_line(error)} {_REMEDY} "
            "Its classes must be importable, and their arguments plain data."
        ) from None
    check_same_layers(policy, module_types(rebuilt))


def check_same_layers(policy: Policy, expected: Mapping[str, str]) -> None:
    found = module_types(policy)
    for name in (*found, *expected):
        if found.get(name) != expected.get(name):
            raise InputError(
                f"The layer {name} is {found.get(name, 'missing')}, but would be "
                f"{expected.get(name, 'missing')} when loaded from a checkpoint. {_REMEDY}"
            )


def _beside_the_policy(state: Mapping[str, Any]) -> dict[str, Any]:
    return {k: x for k, x in state.items() if not k.startswith("policy.") and k != BLUEPRINT}


def _fitting(module: Any, state: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Outside the policy, return the saved tensors that fit, and the names left without one."""
    shapes = {
        k: getattr(x, "shape", None) for k, x in _beside_the_policy(module.state_dict()).items()
    }
    fitting = {k: x for k, x in state.items() if shapes.get(k, ...) == getattr(x, "shape", None)}
    return fitting, [name for name in shapes if name not in fitting]
