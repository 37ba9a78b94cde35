"""The keys whose value is a dict, such as `data.env_kwargs`.

The parser replaces such a dict whole. We merge it at every depth, so that setting one entry, in a
flag, a later config or an override, keeps those beside it.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import yaml
from jsonargparse import get_loader

ENV_ARGUMENTS = ("data.env_kwargs", "data.eval_env_kwargs")
_KEYS = (
    *ENV_ARGUMENTS, "data.agents.groups", "data.agents.frozen", "model.network.encoders",
    "model.network.layouts", "model.optimizer.lr_scheduler",
)  # fmt: skip


class DictKeys:
    def __init__(self) -> None:
        self._so_far: dict[str, Any] = {}
        self._env: Any = None
        self._of_another_env: set[str] = set()  # a whole dict replaces these

    def complete(self, config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        """The config, with what earlier ones had in each dict that it sets."""
        if prefix == "data." and "env" in config:
            self._note_env(config["env"])
        result = {}
        for name, value in config.items():
            key = f"{prefix}{name}".replace("model.init_args.", "model.")
            if (owner := _owner_of(key)) is not None:
                entry = key.removeprefix(owner)
                result[name.removesuffix(entry)] = self._set(owner, entry.split(".")[1:], value)
            elif isinstance(value, Mapping) and key.startswith(("data", "model")):
                result[name] = self.complete(value, f"{prefix}{name}.")
            else:
                result[name] = value
        return result

    def as_config(self, flag: str, text: str) -> dict[str, Any] | None:
        """A flag that sets such a dict or an entry, as a config for `complete`; or else None."""
        key = flag.lstrip("-").replace("model.init_args.", "model.")
        if key == "data.env":
            self._note_env(text)
        is_group = key in ("data", "data.agents") and text.startswith("{")
        if (owner := key if is_group else _owner_of(key)) is None:
            return None
        *groups, last = owner.replace("model.", "model.init_args.").split(".")
        return nested([*groups, last + key.removeprefix(owner)], _value_of(text))

    def value(self, key: str) -> dict[str, Any]:
        return self._so_far.get(key) or {}

    def _note_env(self, env: Any) -> None:
        if env != self._env:
            self._env, self._of_another_env = env, set(ENV_ARGUMENTS)

    def _set(self, key: str, path: list[str], value: Any) -> Any:
        earlier = None if key in self._of_another_env and not path else self._so_far.get(key)
        self._of_another_env.discard(key)
        self._so_far[key] = merged(earlier, nested(path, value))
        return self._so_far[key]


def nested(path: list[str], value: Any) -> Any:
    return {path[0]: nested(path[1:], value)} if path else value


def merged(old: Any, new: Any) -> Any:
    """Merge dicts at every depth. An empty one, or one that names another class, replaces."""
    if not (isinstance(old, dict) and isinstance(new, dict) and new):
        return new
    is_one_value = any(str(key).startswith("<") for key in old | new)  # a recorded tuple, say
    if is_one_value or new.get("class_path", old.get("class_path")) != old.get("class_path"):
        return new
    return old | {key: merged(old.get(key), value) for key, value in new.items()}


def _owner_of(key: str) -> str | None:
    return next((x for x in _KEYS if f"{key}.".startswith(f"{x}.")), None)


def _value_of(text: str) -> Any:
    """Text stays text, unless it is plainly a number, a flag, null, a list or a dict."""
    if text.isdecimal() and str(int(text)) != text:  # a code with leading zeros
        return text
    with suppress(yaml.YAMLError):
        value = get_loader("yaml")(text)
        if isinstance(value, int | float) or text == "null" or text.startswith(tuple("{['\"")):
            return value
    return text
