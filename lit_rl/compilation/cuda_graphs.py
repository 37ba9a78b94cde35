"""Recording a function's kernels once, so that each later call is one launch."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lit_rl.random_state import globals_kept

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
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(_WARM_UPS):
            function()
    torch.cuda.current_stream().wait_stream(side)
    # Other threads, such as NCCL's watchdog or a simulator's, may use CUDA meanwhile.
    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
        outputs = function()
    return graph.replay, outputs
