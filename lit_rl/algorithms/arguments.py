"""An algorithm's constructor arguments, as its config and its checkpoints record them."""

import inspect
from typing import Any, Self

from lit_rl.optim.compilation.compiler import Compile
from lit_rl.utils.config_values import as_data, is_ours, public_path
from lit_rl.utils.sb3_names import refuse_sb3_names


class KeepsArguments:
    """Records the constructor's arguments. On `Algorithm`, `__new__` would hide its signature."""

    _arguments: dict[str, Any]  # as passed to the constructor
    compile_mode: Compile  # the argument `compile`, whose name is a method of torch's modules

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        made = super().__new__(cls)
        is_sb3_call = is_ours(cls.__init__) and any(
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
            parameters = inspect.signature(kind.__init__).parameters
            names += parameters
            if is_ours(kind) and "lr" in parameters:
                break
        arguments = {name: values[name] for name in names if name in values}
        return {"class_path": public_path(type(self)), "init_args": as_data(arguments)}

    def constructor_arguments(self) -> dict[str, Any]:
        """The arguments that rebuild this module. A subclass may hard-code some of its base's."""
        if is_ours(type(self).__init__):
            return self.settings()["init_args"]
        return as_data(self._arguments)
