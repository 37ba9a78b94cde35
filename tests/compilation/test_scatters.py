import pytest
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.nn import functional

from lit_rl.optim.compilation import kernels
from lit_rl.optim.compilation.graph import compile_graph
from lit_rl.optim.compilation.side_effects import Untraceable
from lit_rl.utils.transfers import CPU

pytestmark = pytest.mark.skipif(not kernels.suit(CPU), reason="needs x86 Linux")
GROUPS, WIDTH = 40, 33
aten = torch.ops.aten


def scatters(x, places, present, weight):
    """Of the rows that are present, in each way that torch has."""
    x, places = x[present], places[present]
    zeros, index = x.new_zeros(GROUPS, WIDTH), places[:, None].expand_as(x)
    with torch.enable_grad():
        table = weight.detach().requires_grad_()
        looked_up = table[places - GROUPS] + functional.embedding(places, table, padding_idx=3)
        (gradient,) = torch.autograd.grad((looked_up * x).sum(), table)
    return [
        zeros.scatter_add(0, index, x),
        weight.clone().index_add_(0, places, x, alpha=2),
        weight.T.index_add(1, places, x.T),
        zeros.index_put((places, places % WIDTH), x[:, 0], accumulate=True),
        aten.index_put(weight.T, [None, places], x.T, True),
        aten.index_put(weight.view(-1, 3, 11), [places, None, places % 11], x[:, :3], True),
        weight.scatter_reduce(0, index, x, "amax", include_self=False),
        weight.scatter_reduce(0, index, x, "amax"),
        gradient,
        (x @ weight.T).T @ x,
    ]


def operands(length, share):
    shape = 30, length
    places, present = torch.randint(GROUPS - 2, shape), torch.rand(shape) < share
    return [torch.randn(*shape, WIDTH), places, present, torch.randn(GROUPS, WIDTH)]


def test_one_graph_equals_torch_at_every_length_and_always_rounds_alike():
    torch.set_num_threads(2)
    torch.manual_seed(0)
    example = operands(5, 0.5)
    graph = compile_graph(scatters, example, dict.fromkeys(example[:3], "items"))
    for length, share in [(5, 0.5), (1, 0.1), (2, 0), (WIDTH, 1), (300, 0.9)]:
        inputs = operands(length, share)
        if length == WIDTH:
            inputs[0][0, 0, 1] = torch.nan
        expected, found = scatters(*inputs), graph(*inputs)
        torch.testing.assert_close(found, expected, atol=2e-2, rtol=1e-4, equal_nan=True)
        torch.testing.assert_close(found[:-1], expected[:-1], atol=2e-4, rtol=0, equal_nan=True)
        for _ in range(5):
            torch.testing.assert_close(graph(*inputs), found, atol=0, rtol=0, equal_nan=True)

    inputs[1][0, 0], inputs[2][0, 0] = 10**9, True
    with pytest.raises(RuntimeError):
        graph(*inputs)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x.sum() if x.shape[1] > 3 else x.mean(), GuardOnDataDependentSymNode),
        (lambda x: x + torch.ones(5), Untraceable),
        (lambda x: x @ torch.ones(5, 4), Untraceable),
        (lambda x: x[x > 0] + torch.ones(10), Untraceable),
    ],
)
def test_code_that_depends_on_a_length_is_not_compiled(function, cause):
    x = torch.ones(2, 5)
    with pytest.raises(cause):
        compile_graph(lambda x: [function(x)], [x], {x: "items"})
