"""`fit`'s configs, flags and Python arguments, in the form that the parser needs."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import get_loader

from lit_rl.experiments.keys import as_meant, is_group
from lit_rl.utils.config_files import as_yaml, find_config, flag_key, read_config, with_settings
from lit_rl.utils.config_values import as_data, path_of, within
from lit_rl.utils.errors import InputError
from lit_rl.utils.trees import tree_leaves

AUTO = "auto"
_BUDGETS = "total_steps", "minutes"
ENV_ARGUMENTS = ("data.env_kwargs", "data.eval_env_kwargs")
# The parser mistakes a group with only `class_path` and `init_args` for a subclass of the group's
# dataclass. So it gets those two once, together with the key and default given here.
_GROUPS_WITH_A_CLASS: dict[str, tuple[str, Any]] = {
    "model.network": ("model.network.encoders", {}),
    "model.optimizer": ("model.optimizer.lr_scheduler", None),
}
# The parser would replace these dicts whole. We merge them at every depth.
_MERGED = (
    *ENV_ARGUMENTS, "data.agents.groups", "data.agents.frozen", "model.network.encoders",
    "model.network.layouts", "model.network.class_path", "model.network.init_args",
    "model.optimizer.lr_scheduler", "model.optimizer.class_path", "model.optimizer.init_args",
    "model.constraints", "data.columns",
)  # fmt: skip


class Arguments:
    """Reads the configs in their order, then the flags, and then the overrides.

    Attributes:
        flags: For the parser, with each config inlined as YAML.
        last: The overrides, and the final values of the keys that are merged here.
        files: The config files.
        algorithms: The names given for the model's class.
        printing: `--print_config` or `--model.help`, which must come last: the first would print
            at the next config, and the second takes what follows as its own.
        given: The latest value of each key that was given.
        is_auto: Whether `auto` is to choose the other keys.
    """

    def __init__(
        self,
        arguments: Sequence[str],
        overrides: Mapping[str, Any],
        first: Mapping[str, Any] | None = None,
        without_model: bool = False,
    ) -> None:
        """`first` is read before all else, as a config would be."""
        self._without_model, self.is_auto = without_model, False
        self.printing: list[str] = []
        self.given: dict[str, Any] = {}
        self._budgets: dict[str, Any] = {}  # the source of each that is set: a config, or None
        self._replaced_budgets: set[str] = set()
        self.files: list[Path] = []
        self.algorithms: list[str] = []
        self.names_run_dir = "run_dir" in overrides  # other than in a file
        self._merged: dict[str, Any] = {}
        self._env: Any = None
        self._of_another_env: set[str] = set()  # a whole dict replaces these
        self.flags = [config_flag(self._read(first, "first"))] if first else []
        # Or `--env X --config C` would silently train on the config's env.
        for pair in sorted(_pairs(arguments), key=lambda x: x[0] not in ("--config", "-c")):
            if pair[0] in ("--print_config", "--model.help"):
                self.printing = [] if without_model else ["=".join(pair)]
            else:
                self.flags += pair if len(pair) == 1 else self._read_flag(*pair)
        self.last = self._read(overrides) | self._merged_settings()
        self.last |= dict.fromkeys(self._replaced_budgets)
        wants_help = any(x.startswith("--model.help") for x in arguments)
        self.is_auto = not wants_help and (self.is_auto or not (self.files or self.algorithms))
        self.is_auto |= first is not None

    def _read_flag(self, flag: str, text: str) -> list[str]:
        key = flag_key(flag.lstrip("-"))
        self.names_run_dir |= key == "run_dir"
        # Inside a group of the model, the parser would turn null into the string "None".
        is_null = text == "null" and key.startswith("model.")
        is_dict = text.startswith("{") and is_group(key)
        if is_null and key in _GROUPS_WITH_A_CLASS:
            key += ".class_path"
        if flag in ("--config", "-c"):
            self.files.append(find_config(text))
            settings = self._read(read_config(self.files[-1]), len(self.files))
        elif is_null or is_dict or key in _GROUPS_WITH_A_CLASS or within(key, *_MERGED):
            settings = self._read({key: _value_of(text)})
        else:
            flag = "--data.env" if flag == "--env" else flag
            return [f"{flag}={value}" for value in self._read({key: text}).values()]
        return [config_flag(settings)] if settings else []

    def _read(self, config: Mapping[str, Any], source: Any = None) -> dict[str, Any]:
        """Merge the keys that are merged here, and return the others by dotted keys."""
        entries, others = dict(_entries(config, "")), {}
        if entries.get("model.class_path") == AUTO:
            self.is_auto = bool(entries.pop("model.class_path"))
        self.given |= entries
        self._note_budgets(entries, source)
        if isinstance(named := entries.get("model.class_path"), str):
            self.algorithms.append(named)
        if self._without_model:
            entries = {key: x for key, x in entries.items() if not within(key, "model")}
        if entries.get("data.env", self._env) != self._env:
            self._env, self._of_another_env = entries["data.env"], set(ENV_ARGUMENTS)
        for group in _GROUPS_WITH_A_CLASS:
            if (key := f"{group}.class_path") in entries:
                self._name_class(group, entries.pop(key))
        for key, value in entries.items():
            if owner := next((x for x in _MERGED if within(key, x)), None):
                is_replaced = key in self._of_another_env
                self._of_another_env.discard(owner)
                for name in reversed(key.removeprefix(owner).split(".")[1:]):
                    value = {name: value}
                self._merged[owner] = _merge(
                    None if is_replaced else self._merged.get(owner), value
                )
            else:
                others[key] = as_meant(key, value)
        return others

    def _note_budgets(self, entries: Mapping[str, Any], source: Any) -> None:
        """A budget of one kind replaces an earlier config's, if that has only the other kind."""
        named = [key for key in _BUDGETS if key in entries]
        self._replaced_budgets -= set(named)
        for key in named:
            other = _BUDGETS[key == _BUDGETS[0]]
            if entries[key] in (None, "null"):
                self._budgets.pop(key, None)
                continue
            is_alone = key not in self._budgets and other not in named
            if is_alone and self._budgets.get(other, source) != source:
                del self._budgets[other]
                self._replaced_budgets.add(other)
            self._budgets[key] = source

    def _name_class(self, group: str, named: Any) -> None:
        named = path_of(named) if isinstance(named, type) else named
        if self._merged.get(f"{group}.class_path") not in (None, named):
            self._merged.pop(f"{group}.init_args", None)  # they were another class's
        self._merged[f"{group}.class_path"] = named

    def _merged_settings(self) -> dict[str, Any]:
        settings = dict(self._merged)
        for group, (filler, default) in _GROUPS_WITH_A_CLASS.items():
            keys = f"{group}.class_path", f"{group}.init_args"
            named, arguments = (as_data(settings.pop(key, None)) for key in keys)
            if not isinstance(arguments := arguments or {}, dict):
                raise InputError(f"{group}.init_args must be a dict, not {arguments!r:.60}")
            for value in tree_leaves([named, arguments]):
                if isinstance(value, str) and value.startswith("<"):
                    raise InputError(f"{group} takes a class and plain data, not an object {value}")
            if named or arguments:
                settings = {keys[0]: named, keys[1]: arguments, filler: default} | settings
        return {key: x if key in ENV_ARGUMENTS else as_meant(key, x) for key, x in settings.items()}


def config_flag(settings: Mapping[str, Any]) -> str:
    return f"--config={as_yaml(with_settings({}, settings))}"


def _pairs(arguments: Sequence[str]) -> list[list[str]]:
    """Each flag with its value, if it has one."""
    pairs: list[list[str]] = []
    for argument in arguments:
        if pairs and len(pairs[-1]) == 1 and not argument.startswith("--"):
            pairs[-1].append(argument)
        else:
            pairs.append(argument.split("=", 1))
    return pairs


def _entries(config: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """The keys of a config and of its groups, as flags name them, with their values."""
    for name, value in config.items():
        key = flag_key(flag_key(f"{prefix}{name}.").removesuffix("."))
        is_a_name = isinstance(value, str) and re.fullmatch(r"(?!.*\.ya?ml$)[\w.]+", value)
        if isinstance(value, Mapping) and is_group(key):
            yield from _entries(value, f"{key}.")
        elif (key == "model" and is_a_name) or (key in _GROUPS_WITH_A_CLASS and value is not None):
            yield f"{key}.class_path", value
        else:
            yield key, value


def _merge(old: Any, new: Any) -> Any:
    """Merge dicts at every depth. An empty one, or one that names another class, replaces."""
    if not (isinstance(old, dict) and isinstance(new, dict) and new):
        return new
    is_one_value = any(str(key).startswith("<") for key in old | new)  # a recorded tuple, say
    if is_one_value or new.get("class_path", old.get("class_path")) != old.get("class_path"):
        return new
    return old | {key: _merge(old.get(key), value) for key, value in new.items()}


def _value_of(text: str) -> Any:
    """Text stays text, unless it is plainly a number, a flag, null, a list or a dict."""
    if text.isdecimal() and str(int(text)) != text:  # a code with leading zeros
        return text
    with suppress(yaml.YAMLError):
        value = get_loader("yaml")(text)
        if isinstance(value, int | float) or text == "null" or text.startswith(tuple("{['\"")):
            return value
    return text
