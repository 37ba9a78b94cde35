"""Turning config values into objects: groups of settings, and classes named by path."""

import dataclasses
import os
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from numbers import Integral
from typing import Any, NoReturn, TypeVar, cast, dataclass_transform

from lit_rl.utils.errors import InputError, check_range, first_line, suggestion

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def settings_group(kind: type[T]) -> type[T]:
    """A frozen dataclass, which says what to do in place of assigning to a field."""

    def refuse(group: Any, name: str, value: Any) -> NoReturn:
        raise InputError(
            f"{name} is in a group of settings, which is changed as a whole. "
            f"Assign a dict to the group: model.GROUP = {{{name!r}: {value!r}}}."
        )

    kind = dataclasses.dataclass(frozen=True)(kind)
    kind.__setattr__ = refuse  # type: ignore[method-assign]
    return kind


def as_group(
    name: str, kind: type[T], value: Any, base: type | None = None, section: str = "model"
) -> T:
    """The group `<section>.<name>` as its dataclass, from a dict of some of its fields.

    For a group that has a `class_path`, a class or its path alone will do. Any instance of `base`
    is taken as it is, so that an algorithm's subclass can pass on a group of its own kind.
    """
    if isinstance(value, base or kind):
        return cast(T, value)
    known = [field.name for field in dataclasses.fields(kind)]  # type: ignore[arg-type]
    if "class_path" in known and not isinstance(value, Mapping):
        value = {"class_path": value}
    if not isinstance(value, Mapping):
        raise InputError(f"{section}.{name} must be a dict of settings, not {value!r:.60}")
    for key in value:
        if key not in known:
            raise InputError(f"Unknown key {section}.{name}.{key}.{suggestion(key, known)}")
    return kind(**value)


def name_the_class(group: Any, where: str) -> None:
    """Replace a class in `group.class_path` by its import path, so that it can be saved."""
    named = group.class_path
    if isinstance(named, type):
        object.__setattr__(group, "class_path", public_path(named))
        if "." in named.__qualname__:
            raise InputError(
                f"{where}: a checkpoint could not find {named.__qualname__} again. "
                "Define the class at the top level of a module."
            )
    elif named is not None and not isinstance(named, str):
        raise InputError(
            f"{where} takes a class or its path, not a {type(named).__name__} object, which a "
            "checkpoint could not rebuild. Give its arguments as init_args."
        )
    elif named is None and group.init_args:
        raise InputError(f"{where}.init_args needs {where}.class_path")


def whole(value: Any) -> Any:
    """A count such as `1e6` or `"1_000"` as an integer. Anything else comes back as it is."""
    with suppress(ValueError):
        if isinstance(value, str | float) and float(value).is_integer():
            return int(value) if str(value).isdigit() else int(float(value))
    return value


def within(key: str, *groups: str) -> bool:
    return any(key == group or key.startswith(f"{group}.") for group in groups)


def as_count(name: str, value: Any, at_least: int = 1) -> int:
    if not isinstance(count := whole(value), Integral):
        raise InputError(f"{name} must be a whole number, not {value!r}")
    check_range(name, int(count), at_least=at_least)
    return int(count)


def as_data(value: Any) -> Any:
    """A copy made of dicts, lists and primitives, for YAML and for checkpoints."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type | os.PathLike):
        return as_data(vars(value))
    if isinstance(value, Mapping):
        return {_as_key(key): as_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_data(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist") and not isinstance(value, type):
        return value.tolist()
    if value is None or type(value) in (bool, int, float, str):
        return value
    return f"<{path_of(value)}>"


def _as_key(key: Any) -> Any:
    return repr(key) if isinstance(plain := as_data(key), list | dict) else plain


def is_data(value: Any) -> bool:
    """Whether the value survives a round trip through YAML."""
    if type(value) is dict:
        return all(map(is_data, [*value, *value.values()]))
    if type(value) is list:
        return all(map(is_data, value))
    return value is None or type(value) in (bool, int, float, str)


def path_of(value: Any) -> str:
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}.{named.__qualname__}"


def is_ours(value: Any) -> bool:
    """Whether lit_rl defines this class or function, and not the user."""
    return value.__module__.startswith("lit_rl.")


def public_path(value: Any) -> str:
    """As `path_of`, but our own classes go by the names that `lit_rl` exports."""
    path = path_of(value)
    is_exported = path.startswith("lit_rl.") and not path.startswith("lit_rl.tasks.")
    return f"lit_rl.{path.rpartition('.')[2]}" if is_exported else path


def class_entry(where: str, entry: Any) -> tuple[Any, dict[str, Any]]:
    """What to call and with which arguments, from a name or from `class_path` and `init_args`."""
    if isinstance(entry, str) or callable(entry):
        return entry, {}
    if not isinstance(entry, Mapping) or set(entry) - {"init_args"} != {"class_path"}:
        raise InputError(f"{where}: {entry} needs class_path, and may have init_args")
    return entry["class_path"], dict(entry.get("init_args") or {})


def import_name(path: str) -> object:
    module, _, name = path.strip("<>").replace(":", ".").rpartition(".")  # see `as_data`
    try:
        return getattr(import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Can't import {path}: {first_line(error)}") from None


def import_class(path: str, base: type[T], *other_bases: type) -> type[T]:
    """The class at `package.module.Name`.

    It must derive from `base`, so that a checkpoint can't name an arbitrary function to call.
    """
    found = import_name(path)
    if not (isinstance(found, type) and issubclass(found, (base, *other_bases))):
        raise InputError(f"{path} is not a subclass of {public_path(base)}")
    return cast(type[T], found)
