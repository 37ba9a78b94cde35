"""Errors that need no traceback, and the checks that raise them."""

import difflib
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from numbers import Real


class InputError(ValueError):
    """A config, environment or file is wrong. The command line prints it and exits with 2."""


class RunError(RuntimeError):
    """A run can't go on, for a known cause. The command line prints it and exits with 1."""


class CannotRestore(Exception):
    """The saved episodes can't be restored, for the reason given. The envs then need a reset."""


def check_range(
    name: str,
    value: float | None,
    *,
    above: float | None = None,
    at_least: float | None = None,
    at_most: float | None = None,
) -> None:
    """Refuse a number that is not finite or lies outside the limits. None, for "off", passes."""
    if value is None:
        return
    if not isinstance(value, Real) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite number, not {value!r}")
    if above is not None and value <= above:
        raise InputError(f"{name} must be above {above:,}, not {value}")
    if at_least is not None and value < at_least:
        raise InputError(f"{name} must be at least {at_least:,}, not {value}")
    if at_most is not None and value > at_most:
        raise InputError(f"{name} must be at most {at_most:,}, not {value}")


def check_choice(name: str, value: object, choices: Iterable[object]) -> None:
    allowed = list(choices)
    if value not in allowed:
        raise InputError(f"{name} must be one of {', '.join(map(str, allowed))}, not {value!r}")


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing if none is near."""
    by_lower_case = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


@contextmanager
def blamed_on(setting: str) -> Iterator[None]:
    """Begin the message of an `InputError` with the setting that led to it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{setting}: {error}") from None
