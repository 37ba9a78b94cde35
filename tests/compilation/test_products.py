import numpy as np
import pytest
import torch

from lit_rl.optim.compilation import kernels
from lit_rl.optim.compilation.graph import compile_graph
from lit_rl.utils.transfers import CPU

pytestmark = pytest.mark.skipif(not kernels.suit(CPU), reason="needs x86 Linux")


def operands(rng):
    """Sizes on both sides of every tile and panel, in any layout."""
    batch = [[], [1], [3]][rng.integers(3)]
    rows, depth, columns = rng.choice([1, 2, 5, 7, 16, 17, 64, 65, 130, 256, 300], 3).tolist()

    def matrix(height, width):
        return [
            torch.randn(*batch, height, width),
            torch.randn(*batch, width, height).mT,
            torch.randn(*batch, height, 2 * width)[..., ::2],
            torch.randn(height, width).expand(*batch, -1, -1),
        ][rng.integers(4)]

    return [matrix(rows, depth), matrix(depth, columns), torch.randn(*batch, 1, columns)]


def layers(*cases):
    results = []
    for a, b, bias in cases:
        multiply = torch.mm if a.ndim == 2 else torch.bmm
        hidden = (multiply(a, b) + bias).relu()
        results += [hidden, torch.ops.aten.threshold_backward(multiply(a, b), hidden, 0)]
        if a.shape[-1] < 64:  # a longer sum would saturate it
            hidden = (multiply(a, b) + bias).tanh()
            results += [hidden, torch.ops.aten.tanh_backward(multiply(a, b), hidden)]
    return [*results, multiply(a, b)]


def test_the_kernel_equals_torchs_products():
    torch.set_num_threads(2)
    rng = np.random.default_rng(0)
    cases = [operands(rng) for _ in range(24)]
    cases.append([torch.randn(70, 600), torch.randn(600, 100), torch.randn(100)])
    cases[-1][0][3, 5] = torch.nan
    graph = compile_graph(layers, cases)
    found = graph(*[tensor for case in cases for tensor in case])
    expected = layers(*[[tensor.double() for tensor in case] for case in cases])
    assert found[-3][3].isnan().all()
    torch.testing.assert_close(
        found, expected, atol=1e-4, rtol=0, equal_nan=True, check_dtype=False
    )


def test_a_graph_calls_the_kernel_and_is_found_in_the_cache_the_second_time(monkeypatch):
    case = [torch.randn(8, 8), torch.randn(8, 8), torch.randn(8)]
    compile_graph(layers, [case])
    monkeypatch.delattr("torch._inductor.compile_fx.compile_fx")
    graph = compile_graph(layers, [case])
    with torch.profiler.profile() as profile:
        graph(*case)
    assert not [event.name for event in profile.events() if event.name.endswith("mm")]


def test_the_kernels_tanh_is_exact_to_a_few_units_in_the_last_place():
    def squashed(x, identity, zeros):
        return [torch.addmm(zeros, x, identity).tanh()]

    sizes = torch.logspace(-30, 3, 11 * 5000).view(-1, 11)
    inputs = [torch.cat([sizes, -sizes, 0 * sizes]), torch.eye(11), torch.zeros(11)]
    inputs[0][-1, 0] = torch.nan
    (found,) = compile_graph(squashed, inputs)(*inputs)
    (expected,) = squashed(*(x.double() for x in inputs))
    torch.testing.assert_close(found.double(), expected, atol=0, rtol=4e-7, equal_nan=True)
