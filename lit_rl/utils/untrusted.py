"""What a name in a checkpoint stands for, found by reading its module and not by running it."""

import ast
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from lit_rl.utils.errors import InputError

# We import these ourselves, so a checkpoint gains nothing by naming them.
_LIBRARIES = {
    "ale_py", "gymnasium", "gymnasium_robotics", "lightning", "lit_rl", "minigrid", "mpe2",
    "pettingzoo", "tensordict", "torch", "torch_geometric", "torchrl",
}  # fmt: skip
_MOST_LOOKUPS = 200


def check_class(path: str, bases: set[str], remedy: str = "") -> None:
    """Refuse a path unless it leads to a subclass of a class with one of these names."""
    module, _, name = path.strip("<>").replace(":", ".").rpartition(".")
    if not may_run(module) and is_installed(module) and not bases & ancestors(module, name):
        kinds = " or ".join(sorted(bases))
        raise InputError(
            f"The checkpoint names {path}, which does not read as a subclass of {kinds}, so "
            f"its module was not run. If you trust it, import {module} first{remedy}."
        )


def check_classes_in(settings: Any) -> None:
    """Check each network, encoder, optimiser and scheduler that a model's settings name."""
    for key, value in settings.items() if isinstance(settings, Mapping) else ():
        named = value.values() if key == "encoders" and isinstance(value, Mapping) else [value]
        for path in named if key in ("encoders", "class_path", "lr_scheduler") else ():
            if isinstance(path, str) and ("." in path or ":" in path):
                check_class(path, {"Module", "Optimizer", "LRScheduler"})
        check_classes_in(value)


def may_run(module: str) -> bool:
    parts = module.split(".")
    return module in sys.modules or (parts[0] in _LIBRARIES and "__main__" not in parts)


def is_installed(module: str) -> bool:
    """Whether importing it would run anything, if only a package above it."""
    return _spec(module.partition(".")[0]) is not None


def registers_envs(module: str) -> bool:
    """Whether the module, or one that it imports from its own package, mentions a registration."""
    waiting, seen = [module], {module}
    while waiting and len(seen) < _MOST_LOOKUPS:
        for node in _nodes(name := waiting.pop()):
            if "register" in getattr(node, "id", getattr(node, "attr", "")) and _knows_gym(name):
                return True
            modules = [x for _, *place in _imports(name, node) for x in _modules_at(*place)]
            if isinstance(node, ast.Import):  # `import a.b` binds only `a`, but runs both
                modules += [alias.name for alias in node.names]
            for found in modules:
                if found not in seen and found.split(".")[0] == module.split(".")[0]:
                    seen.add(found)
                    waiting.append(found)
    return False


def ancestors(module: str, name: str) -> set[str]:
    """The names of a class and its bases, as far as the source shows them."""
    names: set[str] = set()
    waiting, seen = [(module, name)], set[tuple[str, str]]()
    while waiting and len(seen) < _MOST_LOOKUPS:
        if (place := waiting.pop()) in seen:
            continue
        seen.add(place)
        module, name = place
        first, dot, rest = name.partition(".")
        if dot:  # it may be a submodule
            waiting.append((f"{module}.{first}", rest))
        if may_run(module):
            with suppress(ImportError, AttributeError):
                found: Any = import_module(module)
                for part in name.split("."):
                    found = getattr(found, part)
                names |= {x.__name__ for x in getattr(found, "__mro__", ())}
            continue
        for node in _nodes(module):
            if isinstance(node, ast.ClassDef) and node.name == name:
                waiting += [(module, ast.unparse(x).partition("[")[0]) for x in node.bases]
            elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
                waiting.append((module, ast.unparse(node.value)))
            for bound, home, own in _imports(module, node):
                if bound == "*":
                    waiting.append((home, name))
                elif bound == first:
                    waiting.append((home, f"{own}{dot}{rest}".lstrip(".")))
    return names


def _knows_gym(module: str) -> bool:
    homes = (home for node in _nodes(module) for _, home, _ in _imports(module, node))
    return any("gym" in home for home in homes)


def _modules_at(home: str, name: str) -> list[str]:
    return [home, f"{home}.{name}"] if name else [home]


def _imports(module: str, node: ast.AST) -> Iterator[tuple[str, str, str]]:
    """For an import statement: each name that it binds, its module, and its name there, if any."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            top = alias.name.partition(".")[0]
            yield (alias.asname or top), (alias.name if alias.asname else top), ""
    elif isinstance(node, ast.ImportFrom) and (spec := _spec(module)):
        package = str(spec.parent).rsplit(".", node.level - 1)[0] if node.level else None
        home = ".".join(filter(None, [package, node.module]))
        yield from ((x.asname or x.name, home, x.name) for x in node.names)


def _nodes(module: str) -> list[ast.AST]:
    with suppress(OSError, SyntaxError, ValueError):
        if (spec := _spec(module)) and spec.origin:
            return list(ast.walk(ast.parse(Path(spec.origin).read_bytes())))
    return []


def _spec(module: str) -> ModuleSpec | None:
    """As `importlib.util.find_spec`, which would run the packages above the module."""
    path = None
    if package := module.rpartition(".")[0]:
        above = _spec(package)
        if above is None or above.submodule_search_locations is None:
            return None
        path = list(above.submodule_search_locations)
    with suppress(ImportError, KeyError):
        specs = (finder.find_spec(module, path) for finder in sys.meta_path)
        return next(filter(None, specs), None)
    return None
