"""A graph as a library of loops, and the Python that calls them in turn.

If that Python does nothing else, it is run only once, to make a `Tape`.
"""

import ast
import struct
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.graph import increment_version

from lit_rl.optim.compilation import draws, kernels, products, scatters
from lit_rl.optim.compilation.cache import is_whole, publish
from lit_rl.optim.compilation.lowering import Lowered, lower
from lit_rl.optim.compilation.tape import Tape, TapeRecorder
from lit_rl.utils.notices import log
from lit_rl.utils.trees import tree_leaves

Series = Callable[[int], list[Tensor]]
_MOST_BYTES_DRAWN_AHEAD = 2**22
_OPERATORS: dict[str, Any] = {"product": products.launch, "reduce_rows": scatters.launch}


class Program:
    """A graph for x86 Linux."""

    def __init__(
        self, graph: fx.GraphModule, examples: list[Tensor], options: dict[str, Any]
    ) -> None:
        lifted = self._lifted = draws.lift(graph)
        self._tables_of = lru_cache(2)(partial(draws.tables_of, lifted))
        mode = getattr(examples[0], "fake_mode", None)
        examples = [*examples, *(mode.from_tensor(x) if mode else x for x, _ in lifted)]
        lowered = _lowered(graph, examples, options)
        library = kernels.loops(lowered.source)
        self._written = lowered.written
        addresses = {name: kernels.address_of(library, name) for name in lowered.formats}
        addresses |= {name: kernels.address_of(kernels.library(), name) for name in _OPERATORS}
        self.tape = _taped(lowered, addresses, examples)
        self._call: Any = None if self.tape else _interpreted(lowered, addresses)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        outputs = self.series(inputs, [], 1)(0)
        return [x.clone() for x in outputs] if self.tape else outputs

    def draws_ahead(self, count: int) -> bool:
        """Whether a series of this length draws all its random numbers as it is made."""
        drawn = sum(x.tensor.nbytes for x in self._lifted if x.fill)
        return self.tape is not None and drawn * count <= _MOST_BYTES_DRAWN_AHEAD

    def series(self, first: Sequence[Tensor], tables: Sequence[Tensor], count: int) -> Series:
        """A function of an index below `count`: the graph on `first` and that row of each table.

        A call may overwrite the outputs of the one before. A new series ends the last.
        """
        # So that autograd still detects changes in place.
        increment_version([first[index] for index in self._written if index < len(first)])
        is_ahead = self.draws_ahead(count)
        lifted, fills = self._tables_of(count, count if is_ahead else 1)
        tables = [*tables, *lifted]

        def interpret(index: int) -> list[Tensor]:
            return list(self._call([*first, *(x[index] for x in tables)]))

        play = self.tape.bind(first, tables, count) if self.tape else interpret

        def draw() -> None:
            for fill, row in fills:
                fill(row)

        def draw_and_play(index: int) -> list[Tensor]:
            draw()
            return play(index)

        if is_ahead:
            draw()
        return play if is_ahead else draw_and_play


def _lowered(graph: fx.GraphModule, examples: list[Tensor], options: dict[str, Any]) -> Lowered:
    """From the cache, if it is there. Inductor is then not even imported."""
    storages: dict[Any, int] = {}
    forms: list[tuple] = [
        (x.shape, x.stride(), x.dtype, storages.setdefault(x.untyped_storage(), len(storages)))
        for x in examples
    ]
    modes = torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype()
    # The code of a user's own operator may change, and with it the shape of what it gives.
    values = tree_leaves([node.meta.get("val") for node in graph.graph.nodes])
    forms += [(x.shape, x.stride(), x.dtype) for x in values if isinstance(x, Tensor)]
    key = [graph.code, forms, options, modes, _lowering_code()]
    record = kernels.path_for(key).with_suffix(".pt")
    if is_whole(record):
        return Lowered(*torch.load(record, weights_only=True))
    log.info("Compiling a graph, which takes seconds to a minute. Later runs reuse it.")
    lowered = lower(graph, examples, options)
    publish(record, partial(torch.save, tuple(lowered)))
    return lowered


@cache
def _lowering_code() -> str:
    return files(__package__).joinpath("lowering.py").read_text()


def _taped(lowered: Lowered, addresses: dict[str, int], examples: list[Tensor]) -> Tape | None:
    """None if the sizes vary, or if torch has a part in the graph."""
    if not all(type(size) is int for x in examples for size in x.shape):
        return None
    recorder = TapeRecorder()
    names = _launchers(recorder.record, recorder.empty, addresses)
    names |= {"empty_strided_cpu": recorder.empty, "reinterpret_tensor": recorder.reinterpret}
    (call,) = (x for x in ast.parse(lowered.python).body if getattr(x, "name", "") == "call")
    scope: dict[str, Any] = names | {"torch": torch}
    exec(ast.unparse(call), scope)
    dtypes = (name for name, x in vars(torch).items() if isinstance(x, torch.dtype))
    if not {*scope, *dtypes, "clear"}.issuperset(scope["call"].__code__.co_names):
        return None
    return recorder.finish(scope["call"](recorder.inputs(examples)))


def _interpreted(lowered: Lowered, addresses: dict[str, int]) -> Callable[..., Any]:
    run = kernels.library().run_one
    formats = {addresses[name]: form for name, form in lowered.formats.items()}

    def launch(address: int, *arguments: Any) -> None:
        words = [x.data_ptr() if isinstance(x, Tensor) else x for x in arguments]
        if error := run(address, struct.pack(formats.get(address) or f"{len(words)}q", *words)):
            raise RuntimeError(error.decode())

    scope: dict[str, Any] = {"__name__": "graph"}
    exec(lowered.python, scope)
    empty = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
    scope |= lowered.constants | _launchers(launch, empty, addresses)
    return scope["call"]


def _launchers(
    launch: Callable[..., None], empty: Callable[..., Any], addresses: dict[str, int]
) -> dict[str, Any]:
    """The functions that Inductor's Python calls."""
    found = {name: partial(launch, address) for name, address in addresses.items()}
    return found | {name: partial(x, found[name], empty) for name, x in _OPERATORS.items()}
