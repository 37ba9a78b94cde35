"""Whether a run still has the task that a checkpoint, or a replay buffer, came from."""

from collections.abc import Mapping
from typing import Any

from lit_rl.envs import arguments
from lit_rl.envs.bindings import DEMONSTRATIONS
from lit_rl.policy.playing import MAX_EPISODE_STEPS
from lit_rl.trainer.runs.changes import Changes, changed_settings
from lit_rl.utils.errors import InputError

_ARGUMENTS = ("data.env_kwargs", "data.eval_env_kwargs", "data.wrappers", "data.eval_wrappers")
# A key counts if it starts with one of these.
OF_THE_ENVS = ("data.env", "data.wrappers", "data.agents.frozen")
OF_A_STEP = (*OF_THE_ENVS, "data.dataset", "data.clip_rewards", "data.life_loss_terminals")
OF_AN_EVALUATION = (
    *OF_THE_ENVS, "data.eval_env_kwargs", "data.eval_wrappers", "data.eval_on_training_envs",
    "data.agents.eval_against", "eval_max_steps", "eval_scenarios", "model.constraints",
)  # fmt: skip
OF_A_COLUMN = (*OF_A_STEP, "data.held_out", "model.constraints")  # any but an evaluation's


def changes_between(old: Mapping[str, Any], new: Mapping[str, Any]) -> Changes:
    """What differs in the `config` and the `fingerprints` of two checkpoints."""
    changes = changed_settings(old["config"], new["config"])
    if set(changes.get("eval_max_steps", ())) == {None, MAX_EPISODE_STEPS}:  # its usual meaning
        del changes["eval_max_steps"]
    for key in changes.keys() & _ARGUMENTS:
        record = arguments.recorded if key.endswith("kwargs") else arguments.recorded_wrappers
        before, now = changes.pop(key)
        before = before and record(before)  # so that no message shows an unhashed secret
        if not arguments.same(before, now):
            changes[key] = before, now
    if (before := old["fingerprints"]) is not None:
        now = new["fingerprints"]
        for key in sorted(before.keys() | now.keys()):
            pair = before.get(key, "nothing"), now.get(key, "nothing")
            is_named = key.partition("'s ")[0] in changes
            is_marker = " file " in key and "nothing" in pair  # a log or a lock comes and goes
            if pair[0] != pair[1] and None not in pair and not (is_named or is_marker):
                changes[key] = pair
    return changes


def without_trifles(changes: Changes) -> Changes:
    """A new password, or a window to watch, is the same task."""
    return {k: x for k, x in changes.items() if not (k in _ARGUMENTS and arguments.same_task(*x))}


def change_of_task(changes: Changes, keys: tuple[str, ...]) -> str | None:
    """The first change among `keys`."""
    return next((key for key in without_trifles(changes) if key.startswith(keys)), None)


def keeps_replay(
    old: Mapping[str, Any], new: Mapping[str, Any], changes: Changes, choice: bool | None
) -> bool:
    """Whether a replay buffer from before these changes is kept. Only the user can know."""
    if choice or (key := change_of_task(changes, OF_A_STEP)) is None:
        return True
    shown = new["fingerprints"].get(DEMONSTRATIONS)
    earlier = (old["fingerprints"] or {DEMONSTRATIONS: shown}).get(DEMONSTRATIONS)
    if shown and shown == earlier and change_of_task(changes, OF_THE_ENVS):
        raise InputError(
            f"{key} has changed, but data.demonstrations are those of before. If the task is the "
            "same, set data.keep_replay to true. Otherwise give new ones, or leave them out."
        )
    if choice is None and _has_steps(old):
        raise InputError(
            f"{key} has changed, and the replay buffer holds steps from before. Set "
            "data.keep_replay to false to empty it, or to true if those steps are still right."
        )
    return False


def _has_steps(origin: Mapping[str, Any]) -> bool:
    if "training" not in origin:  # the buffer of an earlier fit, which is still in memory
        return True
    buffers = (rank["replay"] for rank in origin["training"]["ranks"])
    return any(x and (x["files"] or x["records"]) for x in buffers)
