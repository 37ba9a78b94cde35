"""What we add to Lightning's checkpoint so that `load` reads it, and restoring a run from that."""

import copy
from typing import Any
from weakref import WeakKeyDictionary

import torch

from lit_rl.algorithms import changes, weights
from lit_rl.algorithms.base import Algorithm, Past
from lit_rl.data.base import BatchSource
from lit_rl.optim.saving import OptimizerSaver
from lit_rl.policy.checkpoint import packed
from lit_rl.trainer import task
from lit_rl.trainer.callbacks.divergence import non_finite_weight
from lit_rl.trainer.runs.changes import Changes
from lit_rl.utils import internals
from lit_rl.utils.errors import InputError, RunError
from lit_rl.utils.notices import log
from lit_rl.utils.processes import ranks
from lit_rl.utils.random_state import global_state, restore_globals
from lit_rl.utils.transfers import CPU, moved

SNAPSHOT_ENTRIES = (
    "state_dict", "env_steps", "config", "fingerprints", "hyper_parameters", "policy",
    "has_trained_critic", "files", "envs",
)  # fmt: skip
_NOT_AVERAGED = ("_extra_state", weights.BLUEPRINT)
_OF_THE_EPISODES = (*task.OF_THE_ENVS, "data.num_envs", "data.collector")
# For a model that is fitted again, the `origin` of the steps in its replay buffer.
_EARLIER_FITS: WeakKeyDictionary[Algorithm, dict[str, Any]] = WeakKeyDictionary()


class RunState:
    """A session's checkpoints. A resume calls the methods from `begin` on, in their order here."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self._saver: OptimizerSaver | None = None
        self._unclaimed: dict[str, Any] = {}  # the state of callbacks that a resume left out

    def origin(self) -> dict[str, Any]:
        """The entries of a checkpoint that say which run and task it is of."""
        return {"config": self._session.plan.config, "fingerprints": self._fingerprints}

    def snapshot(self) -> dict[str, Any]:
        """A copy of the weights, with enough beside them to act, evaluate and fine-tune."""
        state = self._module.state_dict()
        for name, item in state.items():
            if torch.is_tensor(item) and not name.startswith("policy."):  # those are copied next
                state[name] = item.to("cpu", copy=True)
        return self._with_policy({"state_dict": dict(state)})

    def complete_checkpoint(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """All ranks call this together."""
        session, module, data = self._session, self._module, self._data
        self._fingerprints |= data.fingerprints()  # in place, since `_EARLIER_FITS` has them too
        checkpoint = self._with_policy(checkpoint)
        if "optimizer_states" not in checkpoint or self._saver is None:
            return packed(checkpoint)
        mine = module.rank_state() | {
            "random": global_state(module.device),
            "data": data.episodes_in_progress() if session.is_collecting else None,
            "episodes": moved(data.episode_state, CPU),
        }
        checkpoint["callbacks"] = self._unclaimed | checkpoint["callbacks"]
        checkpoint["training"] = {
            "clock": session.clock.state_dict(),
            "optimizers": self._saver.describe(),
            "changed_settings": module.changed_settings,
            "followed_lr": session.rates.last_lr,
            "schedulers_left_at": list(session.rates.left_at),
            "precision": session.trainer.precision_plugin.state_dict(),
            "ranks": ranks.gather(mine),
            "stopped_early": session.plan.stopped_early,
            "hook_failed": session.hook_failed,
        }
        if session.scheduled_epochs < session.clock.epochs:  # a save at an epoch's last batch
            checkpoint["training"]["unscheduled_epoch"] = session.monitors.scheduler_columns()
        return packed(checkpoint)

    def _with_policy(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Return the checkpoint with a loadable policy, built from its `state_dict`."""
        module, policy, state = self._module, self._module.policy, checkpoint["state_dict"]
        if name := non_finite_weight(module):
            raise RunError(
                f"{name} is not finite, so it was not saved. The last checkpoint stands."
            )
        if current := checkpoint.get("current_model_state"):
            # WeightAveraging's copy of the module still has the normalisers that it was made with.
            state |= {name: x for name, x in current.items() if name.endswith(_NOT_AVERAGED)}
            own = {
                k.removeprefix("policy."): x for k, x in state.items() if k.startswith("policy.")
            }
            policy = copy.deepcopy(policy)
            policy.load_state_dict(own)
        saved = policy.to_checkpoint()
        # The file stores a tensor once, however many entries name it.
        state |= {f"policy.{name}": item for name, item in saved["weights"].items()}
        return checkpoint | {
            "env_steps": module.env_steps,
            **self.origin(),
            "hyper_parameters": module.constructor_arguments(),
            "policy": saved,
            "has_trained_critic": module.trains_critic,
            "files": self._data.files,
            "envs": self._data.for_evaluation(),
        }

    # Restoring.

    def begin(self) -> None:
        """Call this once the envs are open."""
        self._module: Algorithm = self._session.module
        self._data: BatchSource = self._session.data
        self._fingerprints = self._data.fingerprints()
        self.resumed: dict[str, Any] | None = None
        self.changes: Changes = {}  # since the checkpoint that is resumed

    def checkpoint_to_resume(self, path: Any) -> dict[str, Any] | None:
        return self._session.plan.checkpoint_to_resume(path)

    def changes_since(self, origin: dict[str, Any]) -> Changes:
        """All ranks take the first one's, since only its config is saved."""
        return ranks.on_first(lambda: task.changes_between(origin, self.origin()))

    @property
    def has_other_envs(self) -> bool:
        return task.change_of_task(self.changes, task.OF_THE_ENVS) is not None

    def meet_another_task(self) -> None:
        """Forget the returns of the old one, which would mislead the means and the scales."""
        self._session.counters.forget_episodes()
        for policy in self._module.policy.learners:
            policy.reward_scale.expect_another_task()

    def restore_module(self, checkpoint: dict[str, Any]) -> None:
        session, trainer, clock = self._session, self._session.trainer, self._session.clock
        weights.restore(self._module, checkpoint)
        if trainer.state.fn != "fit":
            return
        if "training" not in checkpoint:
            raise InputError("That checkpoint holds only weights. Use load_from_checkpoint.")
        self.resumed = checkpoint
        clock.load_state_dict(checkpoint["training"]["clock"])
        internals.set_progress(trainer, checkpoint["global_step"], clock.epochs)
        session.scheduled_epochs = clock.epochs
        present, states = {x.state_key for x in trainer.callbacks}, checkpoint["callbacks"]
        if self.has_other_envs:
            states.pop("HealthChecks", None)  # they would compare returns across the change
        absent = {key: states.pop(key) for key in states.keys() - present}
        # Evaluation is set by config keys, whose changes are already reported.
        self._unclaimed = {k: x for k, x in absent.items() if not k.endswith("Evaluation")}
        for key in self._unclaimed if not session.plan.is_finished() else []:
            log.warning(f"{key} is not among the callbacks this time. Its state is kept.")
        session.plan.after_restoring()

    def note_optimizers(self) -> None:
        """Call this while they are as configured, before their state is restored."""
        self._saver = OptimizerSaver(self._module)

    def restore_envs(self) -> None:
        """Restore what outlasts episodes, such as a curriculum's level."""
        if (saved := self._ranks) and saved[0]["data"] is not None:
            self._data.restore_envs(saved[self._data.rank % len(saved)]["data"])

    def past(self) -> Past:
        """What the algorithm may go on from. Steps of another task are refused or dropped."""
        module, data, earlier, keeps = self._module, self._data, self.resumed, False
        if module.is_off_policy:
            if earlier is None and (earlier := _EARLIER_FITS.get(module)):
                self.changes = self.changes_since(earlier)
            self._fingerprints = data.fingerprints()  # now with the demonstrations
            keeps = earlier is not None and task.keeps_replay(
                earlier, self.origin(), self.changes, data.keep_replay
            )
            _EARLIER_FITS[module] = self.origin()
        if self.resumed is None:
            has_buffer = module.is_off_policy and module.replay_buffer is not None
            return Past(keeps_steps=keeps and has_buffer)
        mine = self._ranks[data.rank] if data.rank < len(self._ranks) else {}
        return Past(mine, keeps, self._session.plan.replay_folder() if keeps else None)

    def start_episodes(self) -> None:
        """Go on with the saved episodes where that can be done, and otherwise start new ones."""
        data, steps = self._data, self._module.env_steps
        if self.resumed is None:
            data.start_episodes(steps)
            return
        if self.has_other_envs:
            self.meet_another_task()
        changed = (f"{key} changed" for key in self.changes if key.startswith(_OF_THE_EPISODES))
        if why_not := next(changed, None) or self._restore_episodes():
            data.start_episodes(steps)
        if reason := ranks.first_of(why_not):
            log.warning(f"This resume is not exact: episodes restart, because {reason}.")

    def _restore_episodes(self) -> str | None:
        """Restore this rank's envs and RNG state, or return why that can't be done."""
        saved, data, device = self._ranks, self._data, self._module.device
        if not saved or saved[0]["data"] is None:
            return "the checkpoint was saved after training had ended"
        if len(saved) != (world_size := self._session.trainer.world_size):
            return f"the number of ranks changed from {len(saved)} to {world_size}"
        mine = saved[data.rank]
        if mine["random"].keys() != global_state(device).keys():  # each kind has its own RNGs
            return "the run has moved to another kind of device"
        if (why_not := data.restore(mine["data"])) is None:
            data.episode_state.clear()
            data.episode_state.update(mine["episodes"])
            restore_globals(mine["random"], device)
        return why_not

    def restore_optimizers(self) -> None:
        if self.resumed is None or self._saver is None:
            return
        checkpoint, self.resumed = self.resumed, None
        session, module, training = self._session, self._module, checkpoint["training"]
        if self._saver.restore(checkpoint):
            session.rates.left_at = training["schedulers_left_at"]
        changes.restore_changes(module, training["changed_settings"])
        if "lr" in module.changed_settings.keys() & training["changed_settings"].keys():
            session.rates.last_lr = training["followed_lr"]
        if (columns := training.get("unscheduled_epoch")) is not None:
            session.rates.step_schedulers("epoch", session.clock.epochs, columns.get)
        if training["precision"]:
            session.trainer.precision_plugin.load_state_dict(training["precision"])
        session.trainer.precision_plugin.on_load_checkpoint(checkpoint)

    @property
    def _ranks(self) -> list[dict[str, Any]]:
        return self.resumed["training"]["ranks"] if self.resumed else []
