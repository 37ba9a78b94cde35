"""Clipping, Adam and the Polyak update as one call of `kernels.cpp`.

In a graph they are repeated for each weight, and take longer to compile than the loss does.
"""

from array import array
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from lit_rl.optim.compilation import kernels
from lit_rl.optim.fused_adam import AdamWeight

_DECAYS = None, "L2", "decoupled"


def suits(tensors: Sequence[Tensor]) -> bool:
    are_plain = all(x.dtype == torch.float32 and x.is_contiguous() for x in tensors)
    return are_plain and kernels.suit(tensors[0].device)


def series(
    weights: Sequence[AdamWeight],
    targets: Sequence[tuple[Tensor, Tensor]],
    numbers: Tensor,
    table: Tensor,
) -> Callable[[int, Tensor, Tensor], None]:
    """A function of an index, the terms of a loss, and the weights' gradients laid end to end.

    It takes a step with that row of `numbers`, and writes the terms and the gradient's norm to that
    row of `table`.
    """
    increment_version([*(x.weight for x in weights), *(target for target, _ in targets)])
    words = [0, 0, 0, numbers.data_ptr(), numbers.shape[1], table.data_ptr(), table.shape[1]]
    words += [torch.get_num_threads(), len(weights), len(targets)]
    for x in weights:
        words += [item.data_ptr() for item in (x.weight, *x.state)]
        words += [x.weight.numel(), x.clip_group, x.group, _DECAYS.index(x.decay)]
    for target, source in targets:
        words += [target.data_ptr(), source.data_ptr(), target.numel()]
    packed, library = array("q", words), kernels.library()
    run, arguments = library.run_one, (kernels.address_of(library, "adam"), packed.buffer_info()[0])

    def step(index: int, terms: Tensor, gradients: Tensor) -> None:
        packed[0], packed[1], packed[2] = index, terms.data_ptr(), gradients.data_ptr()
        run(*arguments)

    return step
