"""Recording a function's kernels once, so that each later call is one launch."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from lit_rl.utils.errors import first_line
from lit_rl.utils.random_state import globals_kept

_WARM_UPS = 2  # calls before capture, in which kernels are autotuned and libraries initialise


class CudaGraph:
    """A captured CUDA graph. Tensors that it uses, other than inputs, must keep their addresses.

    Args:
        inputs: Example inputs. The graph has buffers of their shapes, which `load` fills.
        written: What the function changes in place. Recording leaves these as they were.
    """

    def __init__(
        self,
        function: Callable[..., list[Tensor]],
        inputs: Sequence[Tensor],
        written: Sequence[Tensor] = (),
    ) -> None:
        self._inputs = [tensor.clone() for tensor in inputs]
        before = [tensor.clone() for tensor in written]
        try:
            with torch.no_grad(), globals_kept(inputs[0].device):
                self._replay, self._outputs = record(lambda: function(*self._inputs))
        finally:
            for tensor, value in zip(written, before, strict=True):
                tensor.copy_(value)

    def load(self, inputs: Sequence[Tensor]) -> None:
        """Replace the first inputs. The others keep their values."""
        for buffer, tensor in zip(self._inputs, inputs, strict=False):
            buffer.copy_(tensor)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        self.load(inputs)
        self._replay()
        return [tensor.clone() for tensor in self._outputs]  # the next replay overwrites them


def can_record(device: torch.device) -> bool:
    return device.type == "cuda"


def record(function: Callable[[], list[Tensor]]) -> tuple[Callable[[], None], list[Tensor]]:
    """Capture `function`. Return a function that replays it, and the tensors it writes to."""
    side, graph, pool = torch.cuda.Stream(), torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    # Other threads, such as NCCL's watchdog or a simulator's, may use CUDA meanwhile.
    capture = partial(torch.cuda.graph, stream=side, capture_error_mode="thread_local")
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(side):
            for _ in range(_WARM_UPS):
                function()
            try:
                with capture(graph, pool):
                    outputs = function()
            except RuntimeError as error:
                # torch leaves its allocator and its generator capturing, so eager code would fail.
                with suppress(RuntimeError):
                    torch._C._cuda_endAllocateToPool(side.device.index, pool)
                with capture(torch.cuda.CUDAGraph()):
                    torch.zeros(1, device=side.device)
                cause = first_line(error.__context__ or error)
                raise RuntimeError(f"CUDA could not record it: {cause}") from error
    finally:
        torch.cuda.synchronize()
    return graph.replay, outputs
