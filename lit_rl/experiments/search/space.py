"""The keys that a search varies, each with its range."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import mode
from typing import Any

import yaml
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from lit_rl.experiments.pool import flag_value
from lit_rl.trainer.runs.changes import flat_settings
from lit_rl.utils.config_files import flag_key, read_config
from lit_rl.utils.config_values import as_data, whole, within
from lit_rl.utils.errors import InputError, check_choice, check_range, suggestion
from lit_rl.utils.secrets import masked

MAX_KEYS, MAX_CHOICES = 100, 100
_FIELDS = ("low", "high", "log", "step", "type", "choices")
_FORMS = "Write {low: 1e-5, high: 1e-2, log: true}, or {choices: [A, B]}."
_MIN_BATCHES = 20  # that a longer rollout must leave in a run


@dataclass(frozen=True)
class Range:
    """With `log: complement`, Optuna's parameter is 1 - x. A choice's parameter is its text."""

    distribution: Any
    is_complement: bool = False

    def name(self, key: str) -> str:
        return f"1 - {key}" if self.is_complement else key

    @property
    def scale(self) -> str:
        if isinstance(self.distribution, CategoricalDistribution):
            return "choices"
        return "complement" if self.is_complement else "log" if self.distribution.log else "linear"

    def value(self, parameter: Any) -> Any:
        if self.scale == "choices":
            return yaml.safe_load(parameter)
        if isinstance(parameter, float) and self.distribution.step is None:
            # Three digits are easy to read, and the rest make no difference to a run.
            low, high = self.distribution.low, self.distribution.high
            short = float(f"{parameter:.3g}")
            if low <= short <= high and abs(short - parameter) < 0.01 * (high - low):
                parameter = short
        if isinstance(parameter, float):  # round off floating-point error
            return float(f"{1 - parameter if self.is_complement else parameter:.14g}")
        return parameter

    def parameter(self, value: Any) -> Any:
        """None if the value lies outside the range."""
        found = self.distribution
        if self.scale == "choices":
            return next((x for x in found.choices if yaml.safe_load(x) == value), None)
        if not isinstance(value, int | float):
            return None
        value = float(f"{1 - value:.14g}") if self.is_complement else value
        steps = (value - found.low) / found.step if found.step else 0
        is_inside = found.low <= value <= found.high and math.isclose(steps, round(steps))
        return value if is_inside else None

    def extremes(self) -> list[Any]:
        found = self.distribution
        ends = found.choices if self.scale == "choices" else (found.low, found.high)
        return list(map(self.value, ends))


@dataclass(frozen=True)
class Space:
    ranges: dict[str, Range]

    @property
    def distributions(self) -> dict[str, Any]:
        return {x.name(key): x.distribution for key, x in self.ranges.items()}

    def settings(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        known = ((key, x) for key, x in self.ranges.items() if x.name(key) in parameters)
        return {key: x.value(parameters[x.name(key)]) for key, x in known}

    def parameters(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Optuna's parameters for those settings that lie in their ranges."""
        given = ((key, x) for key, x in self.ranges.items() if key in settings)
        found = {x.name(key): x.parameter(settings[key]) for key, x in given}
        return {name: x for name, x in found.items() if x is not None}


def read_space(space: str | os.PathLike[str] | Mapping[str, Any]) -> dict[str, Any]:
    """Each key, as a flag would name it, with its entry."""
    if isinstance(space, str | os.PathLike):
        space = read_config(Path(space).expanduser())
    if not isinstance(space, Mapping):
        raise InputError(f"space must be a file, or a dict of keys and ranges. {_FORMS}")
    entries: dict[str, Any] = {}
    for key, entry in _entries(space, ""):
        if key in entries:
            raise InputError(f"The space has {key} twice")
        choices = entry.get("choices") if isinstance(entry, Mapping) else None
        for choice in choices if isinstance(choices, list | tuple) else []:
            flag_value(choice)  # which refuses an object
            if masked(as_data(choice), key.rpartition(".")[2]) != as_data(choice):
                raise InputError(
                    f"A choice of {key} holds a secret, and a study stores its choices. "
                    "Give the secret in a key that is not searched."
                )
        entries[key] = as_data(entry)
    check_range("The number of keys in the space", len(entries), at_least=1, at_most=MAX_KEYS)
    return entries


def parse_space(entries: Mapping[str, Any], settings: Mapping[str, Any]) -> Space:
    """The config's `settings` show whether a key is an integer or a float."""
    for key in entries:
        if key in ("seed_everything", "run_dir"):
            raise InputError(f"{key} can't be searched, because tune sets it for each run")
        if key == "model.class_path":
            raise InputError("model.class_path can't be searched. Tune each algorithm by itself.")
        if wider := next((x for x in entries if x != key and within(key, x)), None):
            raise InputError(f"The space has both {wider} and {key}")
    return Space({key: _range(key, entry, settings.get(key)) for key, entry in entries.items()})


def default_space(resolved: Mapping[str, Any]) -> dict[str, Any]:
    """Nearly all these keys are inputs of the compiled update, so trials can share its graph."""
    settings, algorithm = flat_settings(resolved["config"]), resolved["algorithm"]
    is_built_in = settings.get("model.network.class_path") is None
    entries: dict[str, Any] = {
        "model.lr": {"low": 3e-5, "high": 3e-3, "log": True},
        "model.gamma": {"low": 0.9, "high": 0.9999, "log": "complement"},
    }
    if algorithm == "PPO":
        epochs = settings.get("model.epochs", 10)
        entries |= {
            "model.advantages.gae_lambda": {"low": 0.8, "high": 0.995, "log": "complement"},
            "model.objective.entropy_coef": {"low": 1e-4, "high": 0.05, "log": True},
            "model.objective.clip": {"low": 0.1, "high": 0.4},
            "model.epochs": {"low": max(1, epochs // 3), "high": 2 * epochs},
        }
        steps = settings.get("model.rollout_steps", 1)
        batch = steps * settings["data.num_envs"] * resolved["ranks"]
        if 4 * batch * _MIN_BATCHES <= settings["total_steps"]:
            entries["model.rollout_steps"] = {"choices": [steps, 4 * steps]}
        if resolved["has_box_actions"] and is_built_in:
            entries["model.network.log_std_init"] = {"low": -2.0, "high": 0.5}
    elif resolved["is_off_policy"]:
        entries["model.gamma"]["high"] = 0.999
        entries["model.replay.n_step"] = {"low": 1, "high": 10, "log": True}
    if algorithm == "DQN":
        total = max(50, settings["total_steps"])
        steps = {"low": total // 50, "high": total // 2, "log": True}
        entries |= {
            "model.target.every_updates": {"low": 20, "high": 5000, "log": True},
            "model.epsilon_end": {"low": 0.005, "high": 0.2, "log": True},
            "model.epsilon_steps": steps | {"type": "int"},
        }
    if algorithm == "SAC":
        entries["model.target.tau"] = {"low": 1e-3, "high": 0.05, "log": True}
        entries["model.network.temperature_init"] = {"low": 0.01, "high": 1.0, "log": True}
    if algorithm == "TD7":
        entries["model.target.every_updates"] = {"low": 20, "high": 1000, "log": True}
        entries["model.exploration.noise"] = {"low": 0.05, "high": 0.5, "log": True}
    # A subclass may lack some of its base's keys.
    usable = settings.keys() - resolved["unused_keys"]
    return {key: _widened(x, settings[key]) for key, x in entries.items() if key in usable}


def _entries(section: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, entry in section.items():
        key = f"{prefix}{name}"
        is_section = key in ("model", "model.init_args", "data", "trainer")
        has_dicts = isinstance(entry, Mapping) and any(
            isinstance(x, Mapping) for x in entry.values()
        )
        if has_dicts or (is_section and isinstance(entry, Mapping)):
            yield from _entries(entry, f"{key}.")
        else:
            yield flag_key(key), entry


def _widened(entry: dict[str, Any], value: Any) -> dict[str, Any]:
    """Widen the range to include the config's own value, unless its log scale can't hold it."""
    has_no_log = value == (1 if entry.get("log") == "complement" else 0) and entry.get("log")
    if "choices" in entry or value is None or has_no_log:
        return entry
    return entry | {"low": min(entry["low"], value), "high": max(entry["high"], value)}


def _range(key: str, entry: Any, present: Any) -> Range:
    if not isinstance(entry, Mapping):
        raise InputError(f"The space gives {key} no range, but {entry!r:.60}. {_FORMS}")
    for field in entry:
        if field not in _FIELDS:
            hint = suggestion(str(field), _FIELDS) or f" {_FORMS}"
            raise InputError(f"The range of {key} has the unknown field {field}.{hint}")
    if "choices" in entry:
        return _choices(key, entry)
    if entry.get("low") is None or entry.get("high") is None:
        raise InputError(f"The range of {key} needs low and high. {_FORMS}")
    low, high, log, step = entry["low"], entry["high"], entry.get("log", False), entry.get("step")
    check_choice(f"log of {key}", log, (True, False, "complement"))
    check_range(f"low of {key}", low, above=0 if log is True else None)
    check_range(f"high of {key}", high, above=low)
    check_range(f"step of {key}", step, above=0, at_most=high - low)
    if log and step:
        raise InputError(f"The range of {key} can't have both log and step")
    numbers = [x for x in (low, high, step) if x is not None]
    are_whole = all(isinstance(whole(x), int) for x in numbers)
    kind = entry.get("type") or _type_of(key, numbers, present)
    if kind not in ("int", "float"):
        raise InputError(f"type of {key} must be int or float, not {kind!r:.60}. {_FORMS}")
    if log == "complement":
        if high >= 1:
            raise InputError(f"high of {key} must be below 1, for log: complement")
        least, most = (float(f"{1 - x:.14g}") for x in (high, low))
        return Range(FloatDistribution(least, most, log=True), is_complement=True)
    if step and not math.isclose((high - low) / step, round((high - low) / step)):
        raise InputError(f"step of {key} must lead from low to high, which {step} does not")
    if kind == "float":
        return Range(FloatDistribution(low, high, log=bool(log), step=step))
    if not are_whole:
        raise InputError(f"The range of {key} is of type int, so it needs whole numbers")
    return Range(IntDistribution(int(low), int(high), log=bool(log), step=int(step or 1)))


def _type_of(key: str, numbers: list[float], present: Any) -> str:
    """Infer int or float. For a user's env or class, a config value of 0 may mean 0.0."""
    if isinstance(present, int) and "kwargs." not in key and "init_args." not in key:
        return "int" if all(isinstance(whole(x), int) for x in numbers) else "float"
    if any(isinstance(x, float) for x in (*numbers, present)):
        return "float"
    raise InputError(f"The range of {key} may be of whole or real numbers. Add type: int or float.")


def _choices(key: str, entry: Mapping[str, Any]) -> Range:
    check_choice(f"type of {key}", entry.get("type", "categorical"), ("categorical",))
    if extra := entry.keys() - {"choices", "type"}:
        raise InputError(f"The range of {key} can't have both choices and {min(extra)}")
    choices = entry["choices"]
    if not isinstance(choices, list | tuple) or not 0 < len(choices) <= MAX_CHOICES:
        raise InputError(f"choices of {key} must be a list of 1 to {MAX_CHOICES} values")
    texts = [yaml.safe_dump([x], default_flow_style=True, width=math.inf)[1:-2] for x in choices]
    if len(set(texts)) < len(texts):
        raise InputError(f"choices of {key} has a value twice: {mode(texts)}")
    return Range(CategoricalDistribution(texts))
