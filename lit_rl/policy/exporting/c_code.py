"""Writing C that works on arrays. Every operation is one statement in a nest of loops."""

import math
import textwrap
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

FLOAT, INTEGER = "float", "long long"
_NARROW = {torch.uint8: "unsigned char", torch.int8: "signed char", torch.int16: "short"}
_BYTES = {FLOAT: 4, INTEGER: 8}


@dataclass
class Buffer:
    name: str
    kind: str  # its type in C


@dataclass
class Array:
    """A tensor whose values are known only when the C code runs."""

    buffer: Buffer
    view: Tensor  # on the meta device: a shape, strides and an offset into the buffer

    @property
    def shape(self) -> torch.Size:
        return self.view.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.view.dtype


Value = Any  # an `Array`, or else a tensor or a number that is known now


def meta(shape: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device="meta")


def kind_of(dtype: torch.dtype) -> str:
    return FLOAT if dtype.is_floating_point else INTEGER


def viewed(value: Value, change: Any) -> Value:
    """Apply a function that gives a view of a tensor, such as a slice."""
    return Array(value.buffer, change(value.view)) if isinstance(value, Array) else change(value)


def converted(expression: str, target: Array) -> str:
    """C for the value as `target` holds it. Narrow integers wrap around, as torch's do."""
    if target.dtype == torch.bool:
        return f"({expression}) != 0"
    narrow = target.buffer.kind != FLOAT and _NARROW.get(target.dtype)
    return (
        f"({narrow})({INTEGER})({expression})"
        if narrow
        else f"({target.buffer.kind})({expression})"
    )


def literals(values: Any) -> list[str]:
    """Each reads back as exactly the same float32 or integer."""
    values = np.ravel(values)
    if values.dtype.kind != "f":
        return values.astype(np.int64).astype(str).tolist()
    words = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}
    with np.errstate(over="ignore"):
        return [words.get(x, f"{x}f") for x in values.astype(np.float32).astype(str)]


def constant_array(kind: str, name: str, values: Any) -> str:
    items = literals(values)
    lines = (", ".join(items[x : x + 6]) for x in range(0, len(items), 6))
    return f"static const {kind} {name}[{len(items)}] = {{\n    " + ",\n    ".join(lines) + "};"


class Code:
    """The body of one function. Constants are static, and all else is on the stack."""

    def __init__(self) -> None:
        self._statements: list[str] = []
        self._constants: dict[tuple[str, bytes], Buffer] = {}
        self._declarations: list[str] = []
        self._sizes: dict[tuple[str, str], int] = {}  # by type and name
        self._free: set[tuple[str, str]] = set()

    @property
    def stack_bytes(self) -> int:
        return sum(_BYTES[kind] * size for (kind, _), size in self._sizes.items())

    def text(self) -> str:
        buffers = [f"{kind} {name}[{size}];" for (kind, name), size in self._sizes.items()]
        uses = " ".join(f"(void){name};" for _, name in self._sizes)  # one may never be read
        return "\n".join([*self._declarations, *buffers, "", *self._statements, uses])

    def new(self, shape: Any, dtype: torch.dtype, value: Value = None) -> Array:
        """An array, filled with any `value`. It reuses a buffer that no other array refers to."""
        kind, size = kind_of(dtype), max(1, math.prod(shape))
        free = sorted(x for x in self._free if x[0] == kind)
        slot = min(free, key=lambda x: abs(self._sizes[x] - size), default=None)
        slot = slot or (kind, f"t{len(self._sizes)}")
        self._free.discard(slot)
        self._sizes[slot] = max(size, self._sizes.get(slot, 0))
        array = Array(Buffer(slot[1], kind), meta(shape, dtype))
        weakref.finalize(array.buffer, self._free.add, slot)
        if value is not None:
            self.assign(array, value)
        return array

    def stored(self, value: Value) -> Array:
        """As an array in memory, laid out in the order of its axes."""
        if isinstance(value, Array):
            return value
        kind, values = kind_of(value.dtype), value.detach().contiguous().numpy()
        if (key := (str(values.dtype), values.tobytes())) not in self._constants:
            self._constants[key] = Buffer(f"w{len(self._constants)}", kind)
            self._declarations.append(constant_array(kind, self._constants[key].name, values))
        return Array(self._constants[key], meta(value.shape, value.dtype))

    def assign(self, target: Array, value: Value) -> None:
        self.loop(f"{{0}} = {converted('{1}', target)};", target, value)

    def loop(self, statement: str, *operands: Value) -> None:
        """Run a statement, in which `{n}` is an element of operand n, over their broadcast shape.

        An operand that is written to and has length 1 on some axis thus gathers a sum along it.
        """
        shape = torch.broadcast_shapes(*(getattr(x, "shape", ()) for x in operands))
        if 0 in shape:
            return
        placed = [self._placed(x) for x in operands]
        views = [x.view.expand(shape) for x in placed if isinstance(x, Array)]
        axes = _merged([(size, [x.stride(axis) for x in views]) for axis, size in enumerate(shape)])
        strides = iter(zip(*(steps for _, steps in axes), strict=True))
        elements = [_element(x, next(strides, ())) if isinstance(x, Array) else x for x in placed]
        text = statement.format(*elements)
        for axis, (size, _) in reversed(list(enumerate(axes))):
            inner = textwrap.indent(text, "    ")
            text = f"for (long i{axis} = 0; i{axis} < {size}; i{axis}++)\n{inner}"
        self._statements.append(text)

    def _placed(self, value: Value) -> Array | str:
        """A number, or a tensor that has only one, becomes a literal."""
        if isinstance(value, Array):
            return value
        tensor = torch.as_tensor(value)
        if (tensor != tensor.flatten()[0]).any():
            return self.stored(tensor)
        return f"({literals(tensor.flatten()[0].item())[0]})"


def _merged(axes: list[tuple[int, list[int]]]) -> list[tuple[int, list[int]]]:
    """Fewer and longer loops, which compilers turn into vector instructions."""
    merged: list[tuple[int, list[int]]] = []
    for size, strides in (axis for axis in axes if axis[0] > 1):
        if merged and merged[-1][1] == [size * x for x in strides]:
            size *= merged.pop()[0]
        merged.append((size, strides))
    return merged


def _element(array: Array, strides: Any) -> str:
    terms = [f"i{axis}" + f" * {x}" * (x > 1) for axis, x in enumerate(strides) if x]
    offset = array.view.storage_offset()
    return f"{array.buffer.name}[{' + '.join(terms + [str(offset)] * bool(offset)) or 0}]"
