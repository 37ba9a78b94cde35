"""The settings that `auto` has chosen so far, with their reasons. The user's own keys win."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from lit_rl.trainer.runs.changes import flat_settings
from lit_rl.utils.config_files import find_config, read_config
from lit_rl.utils.config_values import within

_OF_A_SHIPPED_TASK = ("data.env", "data.env_kwargs", "data.wrappers")
_OF_A_SEPARATE_CRITIC = (
    "model.critic_lr", "model.network.layer_norm", "model.network.critic_hidden_sizes",
    "model.network.critic_activation", "model.network.critic_only",
)  # fmt: skip
_SECONDS_TO_START = 20


class Budget(NamedTuple):
    steps: float  # infinite if there is no such limit
    minutes: float
    cores: int

    def steps_at(self, seconds_a_step: float) -> float:
        seconds = 60 * self.minutes
        return min(self.steps, max(seconds / 2, seconds - _SECONDS_TO_START) / seconds_a_step)


class Draft:
    """Keys are dotted, as flags name them."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given, self.reasons = given, list[str]()
        self.settings: dict[str, Any] = {}

    def start_from(self, shipped: str) -> None:
        """Take what a shipped config says of the learner and of the number of envs."""
        config = flat_settings(read_config(find_config(shipped, only_shipped=True)))
        kept = {
            key: value
            for key, value in config.items()
            if within(key, "model", "data", "checkpoint_every")
            and not within(key, *_OF_A_SHIPPED_TASK)
        }
        self.settings = kept | self.settings

    def set(self, settings: Mapping[str, Any]) -> None:
        self.settings |= settings

    def unset(self, *keys: str) -> None:
        self.settings = {key: x for key, x in self.settings.items() if not within(key, *keys)}

    def say(self, choice: str, reason: str, settings: Mapping[str, Any] | None = None) -> None:
        """Make a choice and note why, unless the user has made it."""
        first = next(iter(settings or {}), "")
        has_own_network = self.given.get("model.network.class_path") and "network" in first
        if first not in self.given and not has_own_network:
            self.reasons.append(f"{choice}: {reason}.")
            self.set(settings or {})

    def value(self, key: str, chosen: Any) -> Any:
        """Choose a number that other choices depend on. Returns the user's, if they gave one."""
        self.settings[key] = chosen
        try:
            given = float(self.given.get(key, chosen))
        except (TypeError, ValueError):  # the parser will name the fault
            return chosen
        return chosen if not 0 < given < math.inf else int(given) if given.is_integer() else given

    def finished(self) -> dict[str, Any]:
        """The settings, without those that the user's would make wrong or useless."""
        merged = self.settings | dict(self.given)
        if merged.get("model.network.class_path"):
            self.unset("model.network", "model.critic_lr")
        if str(merged.get("model.network.shared")).lower() == "true":
            self.unset(*_OF_A_SEPARATE_CRITIC)
        if str(merged.get("model.network.layer_norm")).lower() == "false":
            self.unset("model.network.unit_weights")
        if any(within(key, *_OF_A_SEPARATE_CRITIC) for key in self.given):
            self.unset("model.network.shared")
        return {key: x for key, x in self.settings.items() if key not in self.given}
