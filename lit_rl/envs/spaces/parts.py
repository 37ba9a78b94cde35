"""The parts that an observation is made of, each turned into named arrays."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from lit_rl.envs.spaces.images import ImageLayout
from lit_rl.envs.spaces.layouts import guess_layout, image_of
from lit_rl.envs.spaces.nesting import Path, name_of, pick, walk
from lit_rl.utils.errors import InputError, first_line, suggestion
from lit_rl.utils.limits import check_size

Arrays = dict[str, np.ndarray]
ASSUMED_ROWS = 16  # the assumed size of a set or graph in estimates; spaces don't state it
FIXED_SIZE = (spaces.Box, spaces.MultiBinary, spaces.Discrete, spaces.MultiDiscrete)


class Leaf:
    """One array of fixed shape: numbers in their own dtype, or ids counted from 0."""

    def __init__(self, key: str, path: Path, space: Any, present: str | None = None) -> None:
        self.key, self.path, self.space = key, path, space
        self.present = present  # in a set or graph, the key of the padding mask
        self.shape: tuple[int, ...] = space.shape
        check_size(key, math.prod(self.shape))
        self.choices: np.ndarray | None = None  # the number of values of each id
        self.layout, self.layout_is_guessed = "vector", True
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            choices = space.n if isinstance(space, spaces.Discrete) else space.nvec
            self.choices = np.asarray(choices, np.int64)
            check_size(key, int(self.choices.sum(dtype=float)))
        elif isinstance(space, spaces.Box) and present is None:
            self.layout = guess_layout(space)
        self.dtype = space.dtype if self.choices is None else np.dtype(np.int64)
        self.leaves = [self]
        self.padded: dict[str, str] = {}

    @property
    def name(self) -> str:
        return part_name(self)

    @property
    def image(self) -> ImageLayout | None:
        return image_of(self.layout, self.shape)

    def encode(self, value: Any) -> Arrays:
        return {self.key: self.array(value, self.shape)}

    def array(self, value: Any, shape: tuple[int, ...]) -> np.ndarray:
        """Copies, because an env may write its next observation into the same array."""
        try:
            array = np.array(value, order="C")
            if array.dtype != self.dtype:
                array = _cast(array, self.dtype)
        except (TypeError, ValueError, OverflowError):
            raise InputError(
                f"{self.key} has values that do not fit the dtype of {self.space}"
            ) from None
        except RuntimeError as error:  # for example, a tensor that requires grad
            raise InputError(f"{self.key} is no array: {first_line(error)}") from None
        if array.shape != shape:
            if array.size or math.prod(shape):
                raise InputError(f"{self.key} has shape {array.shape}, not {shape}")
            array = array.reshape(shape)
        if self.choices is not None:
            array -= np.asarray(self.space.start, np.int64)
            if ((array < 0) | (array >= self.choices)).any():
                raise InputError(f"{self.key} is {value!r:.60}, which is outside {self.space}")
        return array


class Table:
    """Any number of rows from one fixed-size space: a column for each leaf, and `present`."""

    def __init__(self, key: str, row_space: Space) -> None:
        self.present = f"{key}:present"
        self.leaves: list[Leaf] = []
        for path, space in walk(row_space):
            name = unique_key(name_of((key, *path)), [leaf.key for leaf in self.leaves])
            if not isinstance(space, FIXED_SIZE):
                raise InputError(f"{name}: a set or graph can't hold a {type(space).__name__}")
            self.leaves.append(Leaf(name, path, space, self.present))
        if not self.leaves:
            raise InputError(f"{key}: its members have no features")
        keys = [self.present, *(leaf.key for leaf in self.leaves)]
        self.padded = dict.fromkeys(keys, self.present)

    def encode(self, rows: Any, stacked: bool) -> Arrays:
        arrays, count = {}, None
        for leaf in self.leaves:
            if rows is None:
                column = []
            elif stacked or not leaf.path:
                column = pick(rows, leaf.path)
            else:
                column = [pick(row, leaf.path) for row in rows]
            count = len(column) if count is None else count
            check_size(leaf.key, count * math.prod(leaf.shape))
            arrays[leaf.key] = leaf.array(column, (count, *leaf.shape))
        return arrays | {self.present: np.ones(count or 0, dtype=bool)}


class SetPart:
    def __init__(self, key: str, path: Path, space: spaces.Sequence) -> None:
        self.key, self.path, self.space = key, path, space
        self.items = Table(key, space.feature_space)
        self.leaves, self.padded = self.items.leaves, self.items.padded

    def encode(self, value: Any) -> Arrays:
        return self.items.encode(value, self.space.stack)


class GraphPart:
    def __init__(self, key: str, path: Path, space: spaces.Graph) -> None:
        self.key, self.path, self.space = key, path, space
        self.nodes = Table(f"{key}:nodes", space.node_space)
        self.edges = None if space.edge_space is None else Table(f"{key}:edges", space.edge_space)
        self.links, self.linked = f"{key}:links", f"{key}:edges:present"
        self.leaves = self.nodes.leaves + (self.edges.leaves if self.edges else [])
        self.padded = self.nodes.padded | (self.edges.padded if self.edges else {})
        self.padded |= dict.fromkeys([self.links, self.linked], self.linked)

    def encode(self, value: Any) -> Arrays:
        nodes, edges, links = value
        arrays = self.nodes.encode(nodes, stacked=True)
        links = np.array([] if links is None else links, dtype=np.int64, order="C")
        if links.size and (links.ndim != 2 or links.shape[1] != 2):
            raise InputError(f"{self.key} has edge_links of shape {links.shape}, not (edges, 2)")
        links = links.reshape(-1, 2)
        check_size(self.links, links.size)
        if ((links < 0) | (links >= len(arrays[self.nodes.present]))).any():
            raise InputError(f"{self.key} has an edge to a node that does not exist")
        if self.edges is not None:
            arrays |= self.edges.encode(edges, stacked=True)
            if (count := len(arrays[self.linked])) != len(links):
                raise InputError(f"{self.key} has {count} edges but {len(links)} edge_links")
        return arrays | {self.links: links, self.linked: np.ones(len(links), dtype=bool)}


Part = Leaf | SetPart | GraphPart


def part_name(part: Part) -> str:
    """The part's name in a config."""
    return name_of(part.path) if part.path else "observation"


def check_part_names(where: str, names: Iterable[Any], parts: Sequence[Part], what: str) -> None:
    known = list(map(part_name, parts))
    for name in map(str, names):
        if name not in known:
            hint = suggestion(name, known) or f" It has {', '.join(known) or 'none'}."
            raise InputError(f"{where}: the observation has no {what} {name}.{hint}")


def _cast(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Only floats may round: a 0..1 image declared as uint8 must raise, and not turn black."""
    with np.errstate(invalid="ignore"):
        cast = array.astype(dtype)
    if dtype.kind != "f" and not (cast == array).all():
        raise ValueError
    return cast


def unique_key(name: str, taken: list[str]) -> str:
    """Avoid collisions: `"a/b"` and `"b"` inside `"a"` have one name, and a key may match ours."""
    name = name.replace(":present", ";present")
    while any(
        name == key or name.startswith(f"{key}:") or key.startswith(f"{name}:") for key in taken
    ):
        name = name.replace(":", ";") + "~"
    return name
