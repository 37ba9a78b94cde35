"""Scenarios: a list of cases, each of which is played once, and the env that plays them."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral
from pathlib import Path
from typing import Any

import gymnasium as gym
import yaml

from lit_rl.utils.config_files import parse_yaml
from lit_rl.utils.errors import InputError, first_line, suggestion
from lit_rl.utils.secrets import without_secrets
from lit_rl.utils.seeding import Stream, spawn_seed

Scenarios = str | os.PathLike | Sequence[Any]  # a YAML or JSON file, or the list in it


@dataclass(frozen=True)
class Scenario:
    name: str = ""
    seed: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict)  # for `reset`
    env_kwargs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def label(self) -> str:
        settings = without_secrets({**self.env_kwargs, **self.options})
        settings |= {} if self.seed is None else {"seed": self.seed}
        return self.name or ", ".join(f"{key} {x!s:.40}" for key, x in settings.items())

    def as_entry(self) -> dict[str, Any]:
        return {key: x for key, x in vars(self).items() if x not in ("", None, {})}


def read_scenarios(source: Scenarios, where: str = "scenarios") -> list[Scenario]:
    entries: Any = source
    if isinstance(source, str | os.PathLike):
        where = os.fspath(source)
        try:
            entries = parse_yaml(Path(source).expanduser().read_bytes())
        except (OSError, yaml.YAMLError) as error:
            raise InputError(f"Can't read the scenarios in {where}: {first_line(error)}") from None
    if isinstance(entries, str | Mapping) or not hasattr(entries, "__len__") or not len(entries):
        raise InputError(
            f"{where} must be a list, such as [{{seed: 1}}, {{options: {{week: 3}}}}], "
            "or a YAML or JSON file with one"
        )
    return [_scenario(x, f"{where}, scenario {number}") for number, x in enumerate(entries, 1)]


def seeded(scenarios: Sequence[Scenario], seed: int, stream: Stream) -> tuple[Scenario, ...]:
    """Each with a seed, so that every player meets the same luck."""
    return tuple(
        replace(x, name=x.label, seed=spawn_seed(seed, stream, number)) if x.seed is None else x
        for number, x in enumerate(scenarios)
    )


def _scenario(entry: Any, where: str) -> Scenario:
    entry = entry if isinstance(entry, Mapping) else {"seed": entry}
    entry = {key: x for key, x in entry.items() if x is not None}
    known = [x.name for x in fields(Scenario)]
    for key in entry.keys() - known:
        hint = suggestion(str(key), known) or " Put it under options, for reset, or env_kwargs."
        raise InputError(f"{where} has the unknown key {key}.{hint}")
    seed = entry.get("seed")
    if seed is not None and not (isinstance(seed, Integral) and int(seed) >= 0):
        raise InputError(f"{where}: a seed is a whole number from 0, not {seed!r:.40}")
    for key in ("options", "env_kwargs"):
        if not isinstance(entry.setdefault(key, {}), Mapping):
            raise InputError(f"{where}: {key} must have keys and values, such as {{week: 3}}")
    name, seed = str(entry.get("name", "")), None if seed is None else int(seed)
    return Scenario(name, seed, dict(entry["options"]), dict(entry["env_kwargs"]))


class ScenarioEnv(gym.Wrapper):
    """Takes the seed of a reset as a scenario's number, so that any back end can play them.

    A reset without a seed is a back end's own, after an episode. The env then rests.
    """

    def __init__(
        self, make: Callable[[Mapping[str, Any]], gym.Env], scenarios: Sequence[Scenario]
    ) -> None:
        self._make, self._scenarios, self._kwargs = make, scenarios, scenarios[0].env_kwargs
        super().__init__(make(self._kwargs))
        self._is_resting = False

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._is_resting = seed is None
        if seed is not None:
            scenario = self._scenarios[seed % len(self._scenarios)]
            if scenario.env_kwargs is not self._kwargs and (scenario.env_kwargs or self._kwargs):
                self._make_anew(scenario)
            options = copy.deepcopy(scenario.options) or None
            self._first = self.env.reset(seed=scenario.seed, options=options)
            self._first = copy.deepcopy(self._first[0]), self._first[1]
        return self._first

    def step(self, action: Any) -> Any:
        if self._is_resting:
            return self._first[0], 0.0, False, False, self._first[1]
        return self.env.step(action)

    def _make_anew(self, scenario: Scenario) -> None:
        actions = self.env.action_space
        self.env.close()
        self.env, self._kwargs = self._make(scenario.env_kwargs), scenario.env_kwargs
        if self.env.action_space != actions:
            raise InputError(
                f"The scenario {scenario.label} has the action space {self.env.action_space}, "
                f"but an earlier one has {actions}"
            )
