"""An algorithm's constructor arguments, as its config and its checkpoints record them."""

import inspect
from functools import cache
from typing import Any, Self

from lit_rl.optim.compilation.compiler import Compile
from lit_rl.utils.config_values import as_data, public_path
from lit_rl.utils.sb3_names import refuse_sb3_names


def declares_all_keys(kind: type) -> bool:
    """Whether this very class sets `has_all_keys`: its constructor names all that it reads."""
    return vars(kind).get("has_all_keys", False)


@cache
def keys_of(kind: type) -> tuple[type, list[str]]:
    """The nearest class that `declares_all_keys`, and those keys."""
    base = next(filter(declares_all_keys, kind.__mro__))
    return base, list(inspect.signature(base).parameters)


def _has_declared_constructor(kind: Any) -> bool:
    return kind.__init__ is vars(keys_of(kind)[0])["__init__"]


class KeepsArguments:
    """Records the constructor's arguments. On `Algorithm`, `__new__` would hide its signature."""

    _arguments: dict[str, Any]  # as passed to the constructor
    compile_mode: Compile  # the argument `compile`, whose name is a method of torch's modules

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        made = super().__new__(cls)
        is_sb3_call = _has_declared_constructor(cls) and any(
            isinstance(x, str) and x.endswith("Policy") for x in arguments[:1]
        )
        refuse_sb3_names(cls, "model", ["policy"] if is_sb3_call else keywords)
        names = list(inspect.signature(cls.__init__).parameters)[1:]
        vars(made)["_arguments"] = dict(zip(names, arguments, strict=False)) | keywords
        return made

    def settings(self) -> dict[str, Any]:
        """The `model` section of the run's config."""
        values = self._arguments | vars(self) | {"compile": self.compile_mode}
        names: list[str] = []
        for kind in (x for x in type(self).__mro__ if issubclass(x, KeepsArguments)):
            names += inspect.signature(kind.__init__).parameters
            if declares_all_keys(kind):
                break
        arguments = {name: values[name] for name in names if name in values}
        return {"class_path": public_path(type(self)), "init_args": as_data(arguments)}

    def constructor_arguments(self) -> dict[str, Any]:
        """The arguments that rebuild this module. A subclass may hard-code some of its base's."""
        if _has_declared_constructor(type(self)):
            return self.settings()["init_args"]
        return as_data(self._arguments)
