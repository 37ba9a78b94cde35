"""What decides an env's task without showing in a config: bound values, and files' contents."""

import dis
import hashlib
import inspect
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from gymnasium.envs.registration import EnvSpec

from lit_rl.envs.arguments import fingerprint
from lit_rl.utils.config_values import is_data, path_of
from lit_rl.utils.secrets import public_part

Fingerprints = dict[str, str | None]  # None where the value is not known
DEMONSTRATIONS = "data.demonstrations's episodes"
_MOST_BYTES = 1_000_000_000  # of a larger file or folder, only the size counts
_MOST_FILES = 1000
_MAX_DEPTH = 8


def fingerprints(settings: Mapping[str, Any]) -> Fingerprints:
    """A hash of each value that these config entries bind or name, by a key for messages."""
    return {
        f"{key}'s {name}": hashed
        for key, value in settings.items()
        for name, hashed in _found_in(value, "", set(), _MAX_DEPTH)
    }


def _found_in(value: Any, name: str, seen: set[int], depth: int) -> Iterator[tuple[str, Any]]:
    """`name` is empty while the value is one that the config itself records."""
    if depth == 0 or (callable(value) and id(value) in seen):
        return
    seen.add(id(value))
    if isinstance(value, str | Path) and os.path.exists(value):
        yield f"file {Path(value).name}", _of_path(Path(value))
    if (bound := _bound_into(value)) is not None:
        for key, item in bound.items():
            yield from _found_in(item, f"{name}.{key}".lstrip("."), seen, depth - 1)
    elif name:
        yield name, _of_value(name.rpartition(".")[2], value)
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            for found, hashed in _found_in(item, "", seen, depth - 1):
                yield f"{key}: {found}", hashed


def _bound_into(maker: Any) -> Mapping[Any, Any] | None:
    """The values that a function, or the like, brings with it. None for anything else."""
    if isinstance(maker, EnvSpec):
        return maker.kwargs | {"max_episode_steps": maker.max_episode_steps}
    if isinstance(maker, partial):
        return {"function": maker.func, **dict(enumerate(maker.args)), **maker.keywords}
    if inspect.ismethod(maker) and isinstance(maker.__func__, FunctionType):
        return _bound_into_function(maker.__func__, {"self": maker.__self__})
    if isinstance(maker, FunctionType):
        return _bound_into_function(maker, {})
    is_object = callable(maker) and not isinstance(maker, type)
    return _bound_into(maker.__call__) if is_object and inspect.ismethod(maker.__call__) else None


def _bound_into_function(function: FunctionType, owner: dict[str, Any]) -> Mapping[Any, Any]:
    if {"site-packages", "dist-packages"} & set(Path(function.__code__.co_filename).parts):
        return {"name": path_of(function)}  # a library's code changes with its version alone
    words = [x for x in _words_in(function.__code__) if x != function.__doc__]
    read = (x for x in _globals_in(function.__code__) if x in function.__globals__)
    values = owner | {x: function.__globals__[x] for x in read}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value yet
            values[name] = cell.cell_contents
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.default is not parameter.empty:
            values[name] = parameter.default
    texts = [x for x in words if isinstance(x, str)]
    if {"environ", "getenv"} & set(texts):
        values |= {x: os.environ[x] for x in texts if x in os.environ}
    # Comments and layout are not in the bytecode.
    code = {"code": [function.__code__.co_code, *(public_part(None, x) or x for x in words)]}
    files = {f"named file {x}": x for x in texts if os.path.isfile(x)}
    return code | files | {name: _as_used(value, words) for name, value in values.items()}


def _globals_in(code: CodeType) -> Iterator[str]:
    """Not `co_names`, where `env.data` would stand for a script's own `data` too."""
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield step.argval
        elif isinstance(step.argval, CodeType):
            yield from _globals_in(step.argval)


def _words_in(code: CodeType) -> Iterator[Any]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _words_in(constant) if isinstance(constant, CodeType) else [constant]


def _as_used(value: Any, words: list[Any]) -> Any:
    """Of a script's settings, only those that the function names: it may hold the budget too."""
    if isinstance(value, FunctionType | partial):
        return value
    if isinstance(value, ModuleType | type):  # it may hold settings, as in `config.LEVEL`
        used = {x: vars(value)[x] for x in words if isinstance(x, str) and x in vars(value)}
        plain = {name: x for name, x in used.items() if is_data(x) and not name.startswith("__")}
        return {"name": value.__name__, **plain}
    parts = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    return {key: x for key, x in parts.items() if isinstance(key, str) and key in words} or value


def _of_value(name: str, value: Any) -> str | None:
    if isinstance(value, ModuleType | type):
        return value.__name__
    return None if name == "render_mode" else fingerprint(public_part(name, value) or value)


def _of_path(path: Path) -> str | None:
    with suppress(OSError):
        inside = sorted(islice(path.rglob("*"), _MOST_FILES + 1)) if path.is_dir() else [path]
        files = {x: x.stat() for x in inside if x.is_file()}
        size = sum(x.st_size for x in files.values())
        if len(inside) <= _MOST_FILES and not Path.cwd().is_relative_to(path.resolve()):
            each = (_of_file(x, y.st_size, y.st_mtime_ns) for x, y in files.items())
            return str(size) if size > _MOST_BYTES else fingerprint(list(each))
    return None


@cache
def _of_file(path: Path, size: int, modified: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha1").hexdigest()
