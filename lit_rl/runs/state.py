"""Everything that a run needs to go on, out of the live objects and back into them."""

from typing import TYPE_CHECKING, Any

from torch.nn import Module
from torch.optim import Optimizer

from lit_rl.errors import RunError
from lit_rl.notices import log
from lit_rl.processes import ranks
from lit_rl.random_state import global_state, restore_globals
from lit_rl.seeding import Stream, seed_globals, spawn_seed

if TYPE_CHECKING:
    from lit_rl.training.trainer import Trainer


def policy_checkpoint(trainer: "Trainer") -> dict[str, Any]:
    """Enough to act, evaluate and fine-tune."""
    algorithm = trainer.algorithm
    if name := algorithm.non_finite_weight():
        raise RunError(f"{name} is not finite, so it was not saved. The last checkpoint stands.")
    policy = algorithm.policy.to_checkpoint()
    return {"env_steps": algorithm.env_steps, "config": trainer.config, "policy": policy}


def full_checkpoint(trainer: "Trainer") -> dict[str, Any]:
    """Enough to resume. All ranks call this together."""
    algorithm = trainer.algorithm
    mine = {
        "random": global_state(algorithm.device),
        "data": trainer.data.state_dict(),
        "episodes": algorithm.episode_state,
        "algorithm": algorithm.rank_state(),
    }
    own_weights = algorithm.state_dict().items()
    training = {
        "algorithm": algorithm.progress(),
        "other_weights": {name: x for name, x in own_weights if not name.startswith("policy.")},
        "optimizers": [_state_by_name(algorithm, optimizer) for optimizer in trainer.optimizers],
        "precision": trainer.precision_plugin.state_dict(),
        "callbacks": trainer.unclaimed_state
        | {x.state_key: x.state_dict() for x in trainer.callbacks},
        "ranks": ranks.gather(mine),
    }
    checkpoint = policy_checkpoint(trainer) | {"training": training}
    for callback in trainer.callbacks:
        callback.on_save_checkpoint(trainer, algorithm, checkpoint)
    algorithm.on_save_checkpoint(checkpoint)
    return checkpoint


def restore_learner(trainer: "Trainer", checkpoint: dict[str, Any]) -> None:
    """Bring back what all ranks have in common."""
    algorithm, training = trainer.algorithm, checkpoint["training"]
    algorithm.policy.load_weights(checkpoint["policy"], same_spaces=True)
    algorithm.load_state_dict(training["other_weights"], strict=False)
    algorithm.load_progress(training["algorithm"])
    algorithm.on_load_checkpoint(checkpoint)
    for optimizer, state in zip(trainer.optimizers, training["optimizers"], strict=True):
        # Only the state: the optimiser's settings are those of today's config.
        _load_state_by_name(algorithm, optimizer, state)
    if training["precision"]:
        trainer.precision_plugin.load_state_dict(training["precision"])
    states = {key: state for key, state in training["callbacks"].items() if state}
    for callback in trainer.callbacks:
        callback.on_load_checkpoint(trainer, algorithm, checkpoint)
        if state := states.pop(callback.state_key, None):
            callback.load_state_dict(state)
    # Evaluation follows from keys of the config, whose changes are announced.
    trainer.unclaimed_state = {
        key: x for key, x in states.items() if not key.endswith("Evaluation")
    }
    for key in trainer.unclaimed_state if not trainer.finished else []:
        log.warning(f"{key} is not among the callbacks this time. Its state is kept.")


def _state_by_name(algorithm: Module, optimizer: Optimizer) -> dict[str, Any]:
    """torch numbers the weights instead, and their order changes with the optimiser's groups."""
    weights = algorithm.named_parameters()
    return {name: optimizer.state[weight] for name, weight in weights if weight in optimizer.state}


def _load_state_by_name(algorithm: Module, optimizer: Optimizer, saved: dict[str, Any]) -> None:
    names = {weight: name for name, weight in algorithm.named_parameters()}
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    state = {i: saved[names[x]] for i, x in enumerate(weights) if names.get(x) in saved}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def start_episodes(trainer: "Trainer") -> None:
    """Start this rank's envs and generators on streams that no earlier part of the run has used."""
    position = trainer.global_rank, trainer.algorithm.env_steps
    seed_globals(spawn_seed(trainer.seed, Stream.RANK, *position))
    trainer.data.start_episodes(spawn_seed(trainer.seed, Stream.ENVS, *position))
    trainer.algorithm.episode_state = {}


def restore_rank(trainer: "Trainer", checkpoint: dict[str, Any]) -> None:
    """Bring back what this rank has apart from its episodes, such as a replay buffer."""
    saved, rank = checkpoint["training"]["ranks"], trainer.global_rank
    trainer.algorithm.load_rank_state(saved[rank]["algorithm"] if rank < len(saved) else None)


def restore_episodes(trainer: "Trainer", checkpoint: dict[str, Any]) -> str | None:
    """Bring back this rank's envs and generators, or return why that can't be done."""
    saved = checkpoint["training"]["ranks"]
    if len(saved) != trainer.world_size:
        return f"the number of ranks changed from {len(saved)} to {trainer.world_size}"
    mine = saved[trainer.global_rank]
    obstacle = trainer.data.restore(mine["data"])
    if obstacle is None:
        trainer.algorithm.episode_state = mine["episodes"]
        restore_globals(mine["random"], trainer.algorithm.device)
    return obstacle
