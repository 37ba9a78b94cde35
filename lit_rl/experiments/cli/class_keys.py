"""The `class_path` and `init_args` of the model's `network` and `optimizer`.

The parser mistakes a group with only those two keys for a subclass of the group's dataclass.
So we collect them from every config and flag, and pass them once, together with another key.
"""

from collections.abc import Mapping
from typing import Any

import yaml

from lit_rl.experiments.cli.dict_keys import merged, nested
from lit_rl.utils.config_files import as_yaml, parse_yaml
from lit_rl.utils.config_values import as_data, path_of
from lit_rl.utils.errors import InputError
from lit_rl.utils.trees import tree_leaves

_FILLER_KEYS: dict[str, dict[str, Any]] = {
    "network": {"encoders": {}},
    "optimizer": {"lr_scheduler": None},
}
_KEYS = ("class_path", "init_args")


class ClassKeys:
    def __init__(self) -> None:
        self._groups: dict[str, dict[str, Any]] = {}

    def take_from(self, config: dict[str, Any]) -> None:
        """Move the class keys out of a config. They override those taken earlier."""
        model = config.get("model")
        sections = [model, model.get("init_args")] if isinstance(model, dict) else []
        for section in (x for x in sections if isinstance(x, dict)):
            for group in _FILLER_KEYS.keys() & section:
                if not isinstance(section[group], dict):
                    section[group] = {"class_path": section[group]}
                self._add(group, {x: section[group].pop(x) for x in _KEYS if x in section[group]})
                if not section[group]:
                    del section[group]

    def take_flag(self, flag: str, text: str) -> dict[str, Any] | None:
        """Take a flag's class keys and return the rest as a config; None if it can't have any."""
        keys = flag.replace("--model.init_args.", "--model.").split(".")
        if keys[0] != "--model" or keys[1:2] not in (["network"], ["optimizer"]):
            return None
        if keys[2:] and keys[2] not in _KEYS:
            return None
        try:
            config = parse_yaml(text.encode())
        except yaml.YAMLError:
            raise InputError(f"{flag}: can't read {text}") from None
        config = nested(["model", "init_args", *keys[1:]], config)
        self.take_from(config)
        return config if config["model"]["init_args"] else {}

    def as_arguments(self) -> list[str]:
        """Arguments to put first, so that later ones override the filler keys in them."""
        groups = {
            name: _FILLER_KEYS[name] | x for name, x in self._groups.items() if any(x.values())
        }
        return [f"--config={as_yaml({'model': {'init_args': groups}})}"] if groups else []

    def _add(self, group: str, keys: Mapping[str, Any]) -> None:
        entry = self._groups.setdefault(group, {"class_path": None, "init_args": {}})
        named = keys.get("class_path", entry["class_path"])
        named = path_of(named) if isinstance(named, type) else named
        if entry["class_path"] not in (None, named):  # the arguments were another class's
            entry["init_args"] = {}
        if not isinstance(arguments := keys.get("init_args") or {}, Mapping):
            raise InputError(f"model.{group}.init_args must be a dict, not {arguments!r:.60}")
        entry["class_path"] = as_data(named)
        entry["init_args"] = merged(entry["init_args"], as_data(arguments)) or entry["init_args"]
        for value in tree_leaves(entry):
            if isinstance(value, str) and value.startswith("<"):
                raise InputError(
                    f"model.{group} takes a class and plain data, not an object {value}"
                )
