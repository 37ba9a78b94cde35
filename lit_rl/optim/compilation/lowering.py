"""Inductor's code for a graph on the CPU: loops in C++, and a Python function that calls them.

Inductor would build a Python extension for each loop. Here they all go into one plain library.
"""

import ast
import re
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, fx

from lit_rl.optim.compilation import kernels
from lit_rl.optim.compilation.cache import use_private_cache
from lit_rl.optim.compilation.side_effects import Untraceable

_MOST_THREADS = 'extern "C" { int64_t most_threads = INT64_MAX; }\n'


class Lowered(NamedTuple):
    source: str  # the loops, each of which takes its arguments as an array of 64-bit words
    python: str  # a module whose function `call` takes the list of inputs
    formats: dict[str, str]  # for each loop, the `struct` format of its arguments
    constants: dict[str, Tensor]
    written: list[int]  # the inputs that it changes


def lower(graph: fx.GraphModule, examples: list[Tensor], options: dict[str, Any]) -> Lowered:
    result = _run_inductor(graph, examples, options)
    module, formats, sources = ast.parse(result.source_code), {}, []
    for statement in module.body[:]:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(_, "cpp_pybinding"), given)):
                types, source = map(ast.literal_eval, given)
                formats[name] = "".join("d" if _is_real(x) else "q" for x in types)
                sources.append(_with_words(name, types, source))
                module.body.remove(statement)
    python = re.sub(r"torch\.ops\.lit_rl\.(\w+)\.default", r"\1", ast.unparse(module))
    constants, written = dict(result.constants or {}), sorted(result.mutated_input_idxs)
    return Lowered("".join([_MOST_THREADS, *sources]), python, formats, constants, written)


def _run_inductor(graph: fx.GraphModule, examples: list[Tensor], options: dict[str, Any]) -> Any:
    from torch._inductor import compile_fx, cpu_vec_isa
    from torch._inductor.async_compile import AsyncCompile

    use_private_cache()
    found, outputs = [], len(graph.graph.output_node().args[0])  # type: ignore[arg-type]

    def keep(inner: fx.GraphModule, inputs: list[Any], **keywords: Any) -> Any:
        # torch may rearrange a graph's arguments, in wrappers that we leave out.
        if (len(inputs), len(inner.graph.output_node().args[0])) != (len(examples), outputs):  # type: ignore[arg-type]
            raise Untraceable("your code writes to a tensor that it also reads under another name")
        found.append(compile_fx.compile_fx_inner(inner, inputs, **keywords))
        return found[-1]

    class Supported(getattr(cpu_vec_isa, f"Vec{kernels.instructions()}")):  # type: ignore[misc]
        def __bool__(self) -> bool:
            return True  # Inductor's own test builds a library and imports torch in a new process

    # Its caches would hold only what ours does.
    options = options | {"fx_graph_cache": False, "graph_partition": False}
    with (
        torch._functorch.config.patch(enable_autograd_cache=False),
        patch.object(cpu_vec_isa, "valid_vec_isa_list", return_value=[Supported()]),
        patch.object(AsyncCompile, "cpp_pybinding", return_value=None),
    ):
        compile_fx.compile_fx(graph, examples, keep, options)
    return found[0]


def _is_real(kind: str) -> bool:
    return kind.split()[-1] in ("float", "double")


def _with_words(name: str, types: list[str], source: str) -> str:
    words = (f"({x}) words[{i}].{'real' if _is_real(x) else 'whole'}" for i, x in enumerate(types))
    loop = re.sub(r'#include .*|extern "C"', "", source)
    # A sum that threads share, by their `tid`, would round differently with fewer of them.
    if "[tid]" not in loop:
        loop = re.sub(r"num_threads\((\d+)\)", r"num_threads(std::min(\1L, most_threads))", loop)
    return (
        f"namespace {name}_ {{{loop}}}\n"
        f'extern "C" void {name}(const Word* words) {{ {name}_::kernel({", ".join(words)}); }}\n'
    )
