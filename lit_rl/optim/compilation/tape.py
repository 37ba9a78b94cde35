"""A graph's calls to its loops, recorded once and then played by one call of C++.

This is to the CPU what a CUDA graph is to a GPU. Playing allocates nothing, and makes no tensor.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_rl.optim.compilation import kernels

_OWN = -1  # the source of a word that is a number, or an address in the tape's own memory


class Tape:
    """For each call: the function's address, the number of its arguments, and the arguments.

    Args:
        sources: For each word, the input whose address is to be added to it.
        memory: All that the words and the outputs point into.
    """

    def __init__(
        self, words: list[int], sources: list[int], outputs: list[Tensor], memory: list[Tensor]
    ) -> None:
        self._words, self._sources = np.array(words, np.int64), np.array(sources, np.int64)
        self.outputs, self._memory = outputs, memory

    def bind(
        self, first: Sequence[Tensor], tables: Sequence[Tensor], rows: int
    ) -> Callable[[int], list[Tensor]]:
        """A function that plays the tape on `first` and one row of each table."""
        inputs = [*first, *tables]
        addresses = np.array([*(x.data_ptr() for x in inputs), 0])
        row_bytes = np.zeros_like(addresses)
        row_bytes[len(first) : -1] = [x.stride(0) * x.itemsize for x in tables]
        bound = np.stack([self._words + addresses[self._sources], row_bytes[self._sources]])
        arguments = bound[0].ctypes.data, bound[1].ctypes.data, len(self._words)
        run, outputs = kernels.library().run, self.outputs

        def play(index: int, _alive: Any = (self, bound, inputs)) -> list[Tensor]:
            if not 0 <= index < rows:
                raise IndexError(index)
            if error := run(*arguments, index):
                raise RuntimeError(error.decode())
            return outputs

        return play


class _Block:
    """Memory that is in use for as long as this object lives."""

    def __init__(self, source: int, memory: Tensor | None = None) -> None:
        self.source, self.memory = source, memory


class _View(NamedTuple):
    """Stands for a tensor while the calls are recorded."""

    block: _Block
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype
    offset: int = 0

    def stride(self) -> Sequence[int]:
        return self.strides


class TapeRecorder:
    """Stands in for allocating, viewing and launching, as Inductor's Python runs."""

    def __init__(self) -> None:
        self._words: list[int] = []
        self._sources: list[int] = []
        self._memory: list[Tensor] = []
        self._free: dict[int, list[Tensor]] = defaultdict(list)  # by size

    def inputs(self, examples: Sequence[Tensor]) -> list[_View]:
        return [_View(_Block(i), x.shape, x.stride(), x.dtype) for i, x in enumerate(examples)]

    def empty(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> _View:
        reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        free = self._free[size := 64 * math.ceil((max(0, reach) + 1) * dtype.itemsize / 64)]
        if not free:
            self._memory.append(torch.empty(size, dtype=torch.uint8))
            free.append(self._memory[-1])
        memory = free.pop()  # the latest to be freed is the likeliest to be in the cache
        weakref.finalize(block := _Block(_OWN, memory), free.append, memory)
        return _View(block, shape, strides, dtype)

    def reinterpret(
        self, view: _View, shape: Sequence[int], strides: Sequence[int], offset: int
    ) -> _View:
        return _View(view.block, shape, strides, view.dtype, view.offset + offset)

    def record(self, function: int, *arguments: _View | int) -> None:
        for word in (function, len(arguments), *arguments):
            if isinstance(word, _View):
                start = 0 if word.block.memory is None else word.block.memory.data_ptr()
                self._words.append(start + word.offset * word.dtype.itemsize)
            else:
                self._words.append(word)
            self._sources.append(word.block.source if isinstance(word, _View) else _OWN)

    def finish(self, outputs: Sequence[Any]) -> Tape:
        tensors = [
            x.block.memory.view(x.dtype).as_strided(x.shape, x.strides, x.offset) for x in outputs
        ]
        return Tape(self._words, self._sources, tensors, self._memory)
