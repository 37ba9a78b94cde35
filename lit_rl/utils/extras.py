"""Packages that only some features need."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from lit_rl.utils.errors import InputError


def import_extra(module: str, extra: str) -> Any:
    with require_extra(extra):
        return import_module(module)


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(install_hint(str(error.name), extra)) from None


def install_hint(package: str, extra: str) -> str:
    return (
        f"This needs {package}, which comes with lit_rl's `{extra}` extra. "
        f"In the checkout: pip install '.[{extra}]'"
    )
