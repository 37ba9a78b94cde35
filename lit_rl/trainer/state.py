"""What we add to Lightning's checkpoint, so that `load` reads it and a resume is exact."""

import copy
from collections.abc import Mapping
from os import PathLike
from typing import Any

import torch

from lit_rl.algorithms.weights import BLUEPRINT
from lit_rl.data.base import BatchSource
from lit_rl.data.replay.experience import LATEST
from lit_rl.trainer.callbacks.divergence import non_finite_weight
from lit_rl.trainer.learner import Learner
from lit_rl.utils.errors import RunError
from lit_rl.utils.notices import log
from lit_rl.utils.processes import ranks
from lit_rl.utils.random_state import global_state, restore_globals
from lit_rl.utils.transfers import CPU, moved

_NOT_AVERAGED = ("_extra_state", BLUEPRINT)
SNAPSHOT_ENTRIES = (
    "state_dict", "env_steps", "config", "fingerprints", "hyper_parameters", "policy",
    "has_trained_critic", "files", "envs",
)  # fmt: skip


def snapshot(module: Any, origin: dict[str, Any]) -> dict[str, Any]:
    """A copy of the weights, with enough beside them to act, evaluate and fine-tune."""
    state = {
        name: item.detach().to("cpu", copy=True) if torch.is_tensor(item) else item
        for name, item in module.state_dict().items()
    }
    return with_policy(module, origin, {"state_dict": state})


def with_policy(module: Any, origin: dict[str, Any], checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return the checkpoint with a loadable policy, built from its `state_dict`."""
    if name := non_finite_weight(module):
        raise RunError(f"{name} is not finite, so it was not saved. The last checkpoint stands.")
    policy, state = module.policy, checkpoint["state_dict"]
    if current := checkpoint.get("current_model_state"):
        # WeightAveraging's copy of the module still has the normalisers that it was made with.
        state |= {name: x for name, x in current.items() if name.endswith(_NOT_AVERAGED)}
        policy = copy.deepcopy(policy)
        policy.load_state_dict(_of_the_policy(state))
    saved = policy.to_checkpoint()
    # The file stores a tensor once, however many entries name it.
    state |= {f"policy.{name}": item for name, item in saved["weights"].items()}
    return checkpoint | {
        "env_steps": module.run_clock.env_steps,
        **origin,
        "hyper_parameters": module.constructor_arguments(),
        "policy": saved,
        "has_trained_critic": module.trains_critic,
        "files": module.trainer.datamodule.files,
        "envs": module.trainer.datamodule.for_evaluation(),
    }


def rank_states(module: Learner, data: BatchSource, is_collecting: bool) -> list[dict[str, Any]]:
    """Gather each rank's RNG state, episodes and replay buffer. All ranks call this together."""
    has_replay = hasattr(module, "experience")
    return ranks.gather(
        {
            "random": global_state(module.device),
            "data": data.episodes_in_progress() if is_collecting else None,
            "episodes": moved(data.episode_state, CPU),
            "replay": module.experience.checkpoint() if has_replay else None,
            "tally": module.row_tally.state_dict(),
        }
    )


def restore_episodes(
    data: BatchSource, saved: list[dict[str, Any]], world_size: int, device: torch.device
) -> str | None:
    """Restore this rank's envs and RNG state, or return why that can't be done."""
    if not saved or saved[0]["data"] is None:
        return "the checkpoint was saved after training had ended"
    if len(saved) != world_size:
        return f"the number of ranks changed from {len(saved)} to {world_size}"
    mine = saved[data.rank]
    if mine["random"].keys() != global_state(device).keys():  # each kind of device has its own RNGs
        return "the run has moved to another kind of device"
    if (obstacle := data.restore(mine["data"])) is None:
        data.episode_state.clear()
        data.episode_state.update(mine["episodes"])
        restore_globals(mine["random"], device)
    return obstacle


def restore_replay(module: Learner, saved: dict[str, Any] | None, folder: PathLike | None) -> None:
    """Restore as much of the replay buffer as was saved. All ranks call this together."""
    buffer = module.experience.buffer
    reason = "this rank saved none" if saved is None else module.experience.restore(saved, folder)
    if len(buffer) == 0:
        module.episode_state.pop(LATEST, None)
    if (reason := ranks.first_of(reason)) is None:
        return
    effect, sizes = "has lost its oldest steps", ranks.gather(buffer.transitions)
    if min(sizes) * len(sizes) <= module.learning_starts:
        module.run_clock.filling_since = module.run_clock.env_steps
        effect = f"refills for {module.learning_starts:,} steps before updates go on"
    log.warning(f"This resume is not exact: the replay buffer {effect}, because {reason}.")


def _of_the_policy(state: Mapping[str, Any]) -> dict[str, Any]:
    return {k.removeprefix("policy."): x for k, x in state.items() if k.startswith("policy.")}
