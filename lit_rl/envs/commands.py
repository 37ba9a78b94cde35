"""Calling a method or setting an attribute of an env, through any wrappers."""

import copy
import inspect
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np

from lit_rl.utils.errors import InputError, suggestion


class NeedsPlainEnvs(InputError):
    """A native back end has no env objects to command, or can't simulate this model."""


class Command(NamedTuple):
    """`name` may be dotted, as `model.opt.gravity` is."""

    name: str
    arguments: tuple[Any, ...] = ()
    keywords: Mapping[str, Any] = {}
    is_setting: bool = False  # the only argument is a value, which a resume may set again
    in_place: bool = False  # write into an existing array or tensor, so that views see it
    may_call: bool = True  # whether a setting may go through a method
    asks_for_float: bool = False  # change nothing, and answer with `takes_floats`

    @classmethod
    def setting(cls, name: str, value: Any) -> "Command":
        return cls(name, (value,), {}, is_setting=True)

    def owner_in(self, env: Any) -> Any | None:
        """The outermost wrapper or env that has the first part of the dotted name."""
        first, (*wrappers, innermost) = self.name.partition(".")[0], layers_of(env)
        # `hasattr` would match a wrapper that forwards reads, but not writes, to its env.
        owners = [x for x in wrappers if inspect.getattr_static(x, first, self) is not self]
        return owners[0] if owners else innermost if hasattr(innermost, first) else None

    def apply(self, env: Any) -> Any:
        *path, last = self.name.split(".")
        owner = self.owner_in(env)
        owner = [*layers_of(env)][-1] if owner is None else owner
        for name in path:
            owner = self._member(owner, name)
        present = self._member(owner, last)
        if self.asks_for_float:
            return takes_floats(present)
        if callable(present):
            self.check_may_call()
            return present(*self.arguments, **self.keywords)
        if not self.is_setting:
            raise InputError(f"The env's {self.name} is not a method. Use set_env_attr.")
        try:
            value = _like(present, self.arguments[0])
            if self.in_place and _can_be_filled(present):
                present[...] = value
            else:
                _assign(owner, last, value)
        except (AttributeError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"Can't set the env's {self.name}: {error}") from None
        return None

    def check_may_call(self) -> None:
        if not self.may_call:
            raise InputError(
                f"The run called its env's {self.name} with text, which a checkpoint can't ask "
                f"for. If you trust it, give env_attrs {{{self.name}: {self.arguments[0]!r}}}"
            )

    def refusal(self, known: Any = (), missing: str = "") -> InputError:
        kind = "attribute" if self.is_setting else "method"
        return InputError(f"The env has no {kind} {self.name}.{suggestion(missing, known)}")

    def _member(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Mapping) and name in owner:
            return owner[name]
        if not hasattr(owner, name):
            raise self.refusal(map(str, owner) if isinstance(owner, Mapping) else dir(owner), name)
        return getattr(owner, name)


def layers_of(env: Any) -> Iterator[Any]:
    """From the outermost wrapper to the env itself, for Gymnasium, PettingZoo and TorchRL."""
    while env is not None:
        yield env
        if getattr(type(env), "unwrapped", None) and env.unwrapped is not env:
            env = vars(env).get("env", vars(env).get("aec_env"))
        elif getattr(type(env), "holds_agents", False):
            env = env.env
        elif hasattr(type(env), "_build_env"):  # TorchRL's wrapper of another library's env
            env = vars(env).get("_env")
        else:
            env = vars(env).get("_modules", {}).get("base_env")


def takes_floats(present: Any) -> bool:
    """Whether an attribute holds floats, or a setter says that it takes them."""
    if not callable(present):
        return "float" in str(getattr(present, "dtype", type(present).__name__))
    return any("float" in str(x) for x in getattr(present, "__annotations__", {}).values())


def _like(present: Any, value: Any) -> Any:
    """Copy `value`, with the shape, dtype and device of `present` if that is an array or tensor.

    `present` is not modified, because other envs may share it.
    """
    is_array = hasattr(present, "new_tensor") or getattr(present, "ndim", 0) > 0
    if is_array and "int" in str(present.dtype) and np.any(np.asarray(value) % 1):
        raise ValueError(f"{value} does not fit its dtype, {present.dtype}")
    if hasattr(present, "new_tensor"):
        return present.new_tensor(value).expand_as(present).clone()
    if is_array:
        filled = present.copy()
        filled[...] = value
        return filled
    return copy.deepcopy(value)


def _can_be_filled(present: Any) -> bool:
    """Whether it can be written in place. An expanded tensor can't: its elements share memory."""
    if hasattr(present, "new_tensor"):
        return 0 not in present.stride()
    return isinstance(present, np.ndarray) and present.flags.writeable


def _assign(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, MutableMapping) and name in owner:
        owner[name] = value
    else:
        setattr(owner, name, value)
