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
    """A compiled graph as a CUDA graph, which uses tensors at fixed addresses.

    The inputs that it only reads are copied to buffers of its own. It works on the others in place,
    and is recorded again if one of them moves. Recording leaves the inputs as they were.
    """

    def __init__(self, function: Callable[..., list[Tensor]], inputs: Sequence[Tensor]) -> None:
        self._function, self._buffers = function, [x.detach().clone() for x in inputs]
        versions = [x._version for x in self._buffers]
        with torch.no_grad(), globals_kept(inputs[0].device):
            function(*self._buffers)
        self._written = {i for i, x in enumerate(self._buffers) if x._version != versions[i]}
        self._record(inputs)

    def bind(self, *first: Tensor) -> Callable[..., list[Tensor]]:
        """Load the first inputs, and return a function of the others."""
        in_place = [i for i in self._written if i < len(first)]
        if any(first[i].data_ptr() != self._buffers[i].data_ptr() for i in in_place):
            self._record(first)
        for index, tensor in enumerate(first):
            if index not in self._written:
                self._buffers[index].copy_(tensor.detach())
        return self._call

    def _call(self, *last: Tensor) -> list[Tensor]:
        for buffer, tensor in zip(self._buffers[-len(last) :], last, strict=True):
            buffer.copy_(tensor)
        self._replay()
        return [tensor.clone() for tensor in self._outputs]  # the next replay overwrites them

    def _record(self, inputs: Sequence[Tensor]) -> None:
        before = {i: x.detach().clone() for i, x in enumerate(inputs) if i in self._written}
        buffers = [inputs[i].detach() if i in before else x for i, x in enumerate(self._buffers)]
        self._buffers = buffers
        try:
            with torch.no_grad(), globals_kept(inputs[0].device):
                self._replay, self._outputs = record(lambda: self._function(*buffers))
        finally:
            for index, value in before.items():
                buffers[index].copy_(value)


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
