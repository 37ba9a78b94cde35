"""The record of what a run has changed in its envs."""

from typing import Any, Literal, get_args

from lit_rl.envs.commands import Command
from lit_rl.policy.checkpoint import pack, unpack
from lit_rl.utils.errors import InputError, RunError, check_choice
from lit_rl.utils.transfers import CPU, moved

Which = Literal["training", "evaluation", "both"]


class EnvChanges:
    """Settings go into checkpoints. Method calls are queued only until the next evaluation."""

    def __init__(self, has_evaluation_envs: bool) -> None:
        self._has_evaluation_envs = has_evaluation_envs
        self.settings: dict[str, dict[str, Any]] = {"training": {}, "evaluation": {}}
        self.calls = {"training": 0, "evaluation": 0}  # each may have changed the task
        self._evaluation_calls: list[Command] = []

    def targets(self, on: Which) -> list[str]:
        check_choice("on", on, get_args(Which))
        if self._has_evaluation_envs:
            return ["training", "evaluation"] if on == "both" else [on]
        if on == "evaluation":
            raise InputError(
                "With data.eval_on_training_envs, there are no envs for evaluation alone"
            )
        return ["training"]

    def training_commands(self) -> list[Command]:
        return [Command.setting(*item) for item in self.settings["training"].items()]

    def queue_for_evaluation(self, call: Command) -> None:
        self._evaluation_calls.append(call)

    def take_evaluation_calls(self) -> list[Command]:
        calls, self._evaluation_calls = self._evaluation_calls, []
        return calls

    def of_the_task(self) -> dict[str, Any]:
        """The settings and the count of calls of the envs that are scored, and of the others."""
        each = {x: {"settings": dict(self.settings[x]), "calls": self.calls[x]} for x in self.calls}
        scored = each["evaluation" if self._has_evaluation_envs else "training"]
        return scored | {"training": each["training"]}

    def state_dict(self) -> dict[str, Any]:
        return {"settings": self.settings, "calls": self.calls}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.calls = dict(saved["calls"])
        for target, settings in saved["settings"].items():
            self.settings[target] |= settings


def as_saved(name: str, value: Any) -> Any:
    """A copy of a setting's value, as a resume would have it."""
    try:
        return unpack(pack(moved(value, CPU), name))
    except RunError as error:
        raise InputError(f"{error}. Hand it to the envs with call_envs.") from None
