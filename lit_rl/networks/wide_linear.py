"""A dense layer whose large products run through oneDNN, on the eager path.

torch sends float32 products to MKL, which on AMD processors leaves AVX-512 unused and so takes
more than twice as long.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

_LEAST_WORK = 8_000_000  # multiply-adds; below this, oneDNN's set-up outweighs its gain


class WideLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        # While a graph is traced, the weight is a stand-in.
        plain_call = type(self.weight) is nn.Parameter and not torch.is_autocast_enabled("cpu")
        suits = plain_call and input.is_cpu and input.dtype == torch.float32 and input.ndim == 2
        if suits and len(input) * self.weight.numel() >= _LEAST_WORK and onednn_is_faster():
            return _Affine.apply(input, self.weight, self.bias)
        return super().forward(input)


@cache
def onednn_is_faster() -> bool:
    cpu = torch.cpu.get_capabilities()
    is_wide_amd = "AMD" in str(cpu.get("cpu_name")) and cpu.get("avx512_f", False)
    return is_wide_amd and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def _product(rows: Tensor, columns: Tensor, bias: Tensor | None = None) -> Tensor:
    """rows @ columns.T + bias"""
    return torch.ops.mkldnn._linear_pointwise.default(rows, columns, bias, "none", [], "")


class _Affine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (gradient,) = ctx.saved_tensors, upstream
        if torch.is_grad_enabled():  # for a second derivative, which `_product` does not have
            return gradient @ weight, gradient.T @ x, gradient.sum(0)
        for_x = _product(gradient, weight.T) if ctx.needs_input_grad[0] else None
        return for_x, _product(gradient.T, x.T), gradient.sum(0)
