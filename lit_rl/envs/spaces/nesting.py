"""Walking Dict and Tuple spaces, and their members."""

from collections.abc import Iterator, Sequence
from typing import Any

from gymnasium import Space, spaces

from lit_rl.utils.errors import InputError, suggestion
from lit_rl.utils.limits import MAX_DEPTH

Path = tuple[Any, ...]


def children(space: Space) -> list[tuple[Any, Space]] | None:
    """None for a space that is neither a Dict nor a Tuple."""
    if isinstance(space, spaces.Dict):
        return list(space.spaces.items())
    return list(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else None


def walk(space: Space, path: Path = ()) -> Iterator[tuple[Path, Space]]:
    """Each innermost space, with the keys that lead to it."""
    if len(path) > MAX_DEPTH:
        raise InputError(f"Spaces may be nested {MAX_DEPTH} deep, and {name_of(path)} is deeper")
    members = children(space)
    if members is None:
        yield path, space
    for key, child in members or []:
        yield from walk(child, (*path, key))


def name_of(path: Path) -> str:
    return "/".join(map(str, path))


def part_names(space: Space) -> set[str]:
    """The names of the space's parts, at every depth."""
    return {name_of(path[:end]) for path, _ in walk(space) for end in range(1, len(path) + 1)}


def pick(member: Any, path: Path) -> Any:
    for key in path:
        member = member[key]
    return member


def assemble(space: Space, values: Iterator[Any]) -> Any:
    """A member of the space, from values in the order of `walk`."""
    members = children(space)
    if members is None:
        return next(values)
    built = {key: assemble(child, values) for key, child in members}
    return built if isinstance(space, spaces.Dict) else tuple(built.values())


def without(space: Space, names: Sequence[str]) -> Space:
    """The space without the parts that have these names.

    A Tuple that loses a part becomes a Dict of the other indices, so that raw members still fit.
    """
    if not names:
        return space
    known = part_names(space)
    for name in names:
        if name not in known:
            hint = suggestion(name, known)
            raise InputError(f"data.ignore_keys: the observation has no key {name}.{hint}")

    def prune(space: Space, path: Path) -> Space:
        members = children(space)
        if members is None:
            return space
        kept = [(k, prune(x, (*path, k))) for k, x in members if name_of((*path, k)) not in names]
        if isinstance(space, spaces.Tuple) and len(kept) == len(members):
            return spaces.Tuple([child for _, child in kept])
        return spaces.Dict(kept)

    return prune(space, ())
