"""Time a ReLU layer in a compiled graph, by each way to multiply. Run it on an idle machine."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from lit_rl.optim.compilation import kernels
from lit_rl.optim.compilation.graph import compile_graph
from lit_rl.trainer.callbacks.cpu_setup import reuse_freed_memory
from lit_rl.utils.processes.cores import torch_threads

_LAYERS = 8


def layers(x: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    for _ in range(_LAYERS):
        x = torch.addmm(bias, x, weight).relu()
    return [x]


def onednn_layers(x: Tensor, weight: Tensor, bias: Tensor) -> None:
    """Eager: Inductor takes this operator only with constant weights."""
    for _ in range(_LAYERS):
        x = torch.ops.mkldnn._linear_pointwise(x, weight.T, bias, "relu", [], "")


def microseconds(ways: list[Callable[[], Any]]) -> list[float]:
    times: list[list[float]] = [[] for _ in ways]
    for _ in range(500):
        for way, own in zip(ways, times, strict=True):
            started = time.perf_counter()
            way()
            own.append(1e6 * (time.perf_counter() - started) / _LAYERS)
    return [median(own) for own in times]


def main() -> None:
    reuse_freed_memory()
    print("| Size | Threads | Ours | MKL, torch's default | oneDNN |\n|---|---|---|---|---|")
    for size, threads in ((64, 1), (256, 1), (256, 2)):
        inputs = [torch.randn(size, size), torch.randn(size, size) / size**0.5, torch.zeros(size)]
        with torch_threads(threads):
            ours = compile_graph(layers, inputs)
            with patch.object(kernels, "suit", return_value=False):
                default = compile_graph(layers, inputs)
            found = microseconds([partial(way, *inputs) for way in (ours, default, onednn_layers)])
        print(f"| {size} | {threads} | {' | '.join(f'{x:.1f}' for x in found)} |")


if __name__ == "__main__":
    main()
