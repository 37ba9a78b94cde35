"""A function of tensors as one compiled graph.

`torch.compile` on a module gains nothing with small networks, where the time goes on dispatch
around it. Here `make_fx` traces a whole step, and Inductor compiles that graph directly, which
also spares the guards of `torch.compile`.
"""

import logging
import shutil
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from lit_rl.optim.compilation import draws, kernels, products, scatters
from lit_rl.optim.compilation.cache import only_whole_builds, use_private_cache
from lit_rl.optim.compilation.program import Program
from lit_rl.optim.compilation.side_effects import Untraceable
from lit_rl.optim.compilation.varying_sizes import refuse_assumptions, stand_ins
from lit_rl.utils.notices import log
from lit_rl.utils.random_state import globals_kept
from lit_rl.utils.trees import tree_flatten, tree_unflatten


def is_being_traced(value: Any) -> bool:
    return isinstance(value, FakeTensor)


def compile_graph(
    function: Callable[..., list[Tensor]],
    inputs: list[Any],
    varying: Mapping[Tensor, Hashable] = {},
) -> Callable[..., list[Tensor]]:
    """Compile `function(*inputs)`, for these shapes, into a function of the flattened inputs.

    The result does not check the shapes that it is given. The caller must. The second axis of
    each tensor in `varying` may have any length, if those with equal labels agree on it.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    leaves, layout = tree_flatten(inputs)
    device, threads = leaves[0].device, torch.get_num_threads()
    options = {
        "cpp.threads": threads,
        "cpp.use_decompose_tanh": True,  # through exp, which is several times faster
        "compile_threads": 1,  # a pool of workers would each import torch
        "fallback_random": True,  # draw the same random numbers as the eager path
        "size_asserts": False,
        "alignment_asserts": False,
    }
    replacements = None
    if is_ours := kernels.suit(device):
        kernels.start_header()
        replacements = products.replacements(threads) | scatters.replacements(threads)
        replacements[torch.ops.aten.multinomial.default] = draws.multinomial
    leaves = [x.detach() if x.requires_grad else x for x in leaves]
    examples: Any = stand_ins(leaves, varying) if varying else leaves
    with globals_kept(device), _quietly():
        graph = make_fx(
            # Each output is memory of its own. Inductor drops the copies that it does not need.
            lambda *flat: [x.clone() for x in function(*tree_unflatten(flat, layout))],
            decomposition_table=replacements,
            tracing_mode="fake",
            _allow_non_fake_inputs=True,  # so that they can be named below
        )(*examples)
        for constant in graph.graph.find_nodes(op="get_attr"):
            # Only a literal, as from `torch.tensor`, may be part of the graph.
            if any(x.target is not torch.ops.aten.lift_fresh_copy.default for x in constant.users):
                raise Untraceable("your code reads a tensor in a way that can't be recorded")
        if varying:
            refuse_assumptions(examples[0])
        products.absorb_activations(graph)
        with torch.no_grad():
            return (Program if is_ours else _by_inductor)(graph, examples, options)


def _by_inductor(graph: Any, examples: Any, options: dict[str, Any]) -> Any:
    from torch._inductor import compile as inductor_compile

    log.info("Compiling a graph, which takes up to a minute or two unless it is cached.")
    use_private_cache()
    with only_whole_builds():
        return inductor_compile(graph, examples, options | {"cpp_wrapper": examples[0].is_cpu})


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide torch's warnings about operators that it does not compile. A user can't act on them."""
    logger = logging.getLogger("torch._inductor.ir")
    before, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.disabled = before


def missing_toolchain(device: torch.device) -> str | None:
    if device.type not in ("cpu", "cuda"):
        return f"the device is {device.type}"
    compiler = kernels.compiler()
    return None if shutil.which(compiler) else f"there is no C++ compiler ({compiler})"
