"""A graph on x86 Linux: its tape, its random numbers, its place in the cache, and Adam after it."""

import copy
import os
from pathlib import Path

import pytest
import torch

from lit_rl.optim import fused_adam, native_adam
from lit_rl.optim.compilation import kernels, program
from lit_rl.optim.compilation.graph import compile_graph
from lit_rl.optim.compilation.side_effects import Untraceable
from lit_rl.utils.transfers import CPU

pytestmark = pytest.mark.skipif(not kernels.suit(CPU), reason="needs x86 Linux")


def noisy(weight, total, table, rows):
    hidden = (table[rows] @ weight).tanh()
    total.add_(hidden.sum(0) * torch.tensor([1.0, 2, 3, 4, 5, 6, 7, 8, 9]))
    noise = torch.randn_like(hidden.T) + torch.rand(9, 1) + torch.empty(7).normal_()
    return [torch.multinomial((hidden + noise.T).softmax(1), 1), noise, total, hidden[1:, ::2]]


def operands():
    return [torch.randn(5, 9), torch.zeros(9), torch.randn(30, 5), torch.randint(30, (4, 7))]


@pytest.mark.parametrize(("is_taped", "is_ahead"), [(True, True), (True, False), (False, False)])
def test_a_series_equals_eager_calls_and_draws_the_same_numbers(is_taped, is_ahead, monkeypatch):
    if not is_ahead:
        monkeypatch.setattr(program, "_MOST_BYTES_DRAWN_AHEAD", 0)
    if not is_taped:
        monkeypatch.setattr(program, "_taped", lambda *_: None)
    *first, rows = operands()
    graph = compile_graph(noisy, [*first, rows[0]])
    assert (graph.tape is not None, graph.draws_ahead(4)) == (is_taped, is_ahead)
    for _ in range(2):  # the inputs may move between two series
        *first, rows = operands()
        own, state = copy.deepcopy(first), torch.get_rng_state()
        series = graph.series(first, [rows], 4)
        found = [copy.deepcopy(series(index)) for index in range(4)]
        after = torch.get_rng_state()
        torch.set_rng_state(state)
        torch.testing.assert_close(found, [copy.deepcopy(noisy(*own, row)) for row in rows])
        torch.testing.assert_close(first, own)
        assert torch.equal(torch.get_rng_state(), after)
    with pytest.raises(IndexError):
        series(4)


def test_a_bad_index_or_probability_is_an_error_and_a_later_call_works():
    *first, rows = operands()
    graph = compile_graph(noisy, [*first, rows[0]])
    with pytest.raises(RuntimeError, match="out of bounds"):
        graph(*first, rows[0] + 30)
    with pytest.raises(RuntimeError, match="NaN"):
        graph(first[0] * torch.nan, *first[1:], rows[0])
    kept = graph(*first, rows[0])
    graph(*first, rows[1])
    torch.testing.assert_close(kept[3], noisy(*first, rows[0])[3])


def test_draws_keep_their_order_beside_one_that_stays_in_the_graph():
    def dropped(x):
        return [torch.rand(20), torch.bernoulli(x), torch.randn(20)]

    def reshaped(x):
        return [torch.rand(20), torch.randn(20).unsqueeze_(0) * x]

    x = torch.full((20,), 0.5)
    for function in (dropped, reshaped):
        graph, state = compile_graph(function, [x]), torch.get_rng_state()
        found = graph(x)
        torch.set_rng_state(state)
        torch.testing.assert_close(found, function(x), atol=0, rtol=0)


def test_weights_that_torch_would_not_draw_from_are_an_error():
    graph = compile_graph(lambda x: [torch.multinomial(x, 1)], [torch.ones(2, 2)])
    assert graph(torch.eye(2))[0].tolist() == [[0], [1]]
    for row in ([0, 0], [torch.inf, 1], [-1, 2], [torch.nan, 1]):
        with pytest.raises(RuntimeError, match="probability"):
            graph(torch.tensor([[1.0, 1], row]))


def test_a_product_is_not_moved_past_a_write_to_its_operand():
    def overwritten(x, weight, bias):
        product = (kept := x.sin()) @ weight
        kept.copy_(x)
        return [(product + bias).tanh(), kept]

    inputs = [torch.randn(9, 8), torch.randn(8, 8), torch.randn(8)]
    torch.testing.assert_close(compile_graph(overwritten, inputs)(*inputs), overwritten(*inputs))


def test_a_users_operator_whose_result_changes_size_gets_a_new_graph():
    x = torch.arange(32.0)
    for size in (32, 8):

        def first(x: torch.Tensor, size: int = size) -> torch.Tensor:
            return x[:size].clone()

        operator = torch.library.custom_op(
            "users::first", mutates_args=(), schema="(Tensor x) -> Tensor"
        )(first)
        operator.register_fake(first)
        assert compile_graph(lambda x, f=operator: [f(x).sum()], [x])(x)[0] == x[:size].sum()


def test_graphs_that_differ_only_in_a_literal_or_a_layout_are_not_confused():
    x = torch.arange(9.0).view(3, 3)
    for factors, given in [([1.0, 2, 3], x), ([4.0, 5, 6], x), ([4.0, 5, 6], x.T)]:
        graph = compile_graph(lambda x, factors=factors: [x * torch.tensor(factors)], [given])
        assert torch.equal(graph(given)[0], given * torch.tensor(factors))


def test_writing_to_memory_that_two_inputs_share_is_refused():
    x = torch.zeros(6)
    with pytest.raises(Untraceable):
        compile_graph(lambda a, b: [a.add_(1).sum() + b], [x[:4], x[2:]])


@pytest.mark.parametrize("suffix", [".so", ".pt"])
def test_a_cached_file_that_was_cut_short_is_built_again(suffix, monkeypatch):
    usual, x = kernels.path_for, torch.arange(3.0)

    def own_path(content):  # the shared header and kernels stay where they are
        is_the_graphs = isinstance(content, list) or "cpp_fused" in content
        return Path(os.getcwd(), "graph") if is_the_graphs else usual(content)

    monkeypatch.setattr(kernels, "path_for", own_path)
    compile_graph(lambda x: [x * x], [x])
    whole = (path := Path("graph" + suffix)).read_bytes()
    path.unlink()  # this process has the old one mapped
    path.write_bytes(whole[: len(whole) // 2])
    assert compile_graph(lambda x: [x * x], [x])(x)[0].tolist() == [0, 1, 4]
    assert path.stat().st_size == len(whole)


@pytest.mark.parametrize("threads", [1, 3])
def test_our_adam_equals_torchs_with_clipping_decay_a_skip_and_targets(threads):
    torch.set_num_threads(threads)
    theirs = [torch.randn(shape) for shape in [(), (7, 3), (64,), (301, 203), (5,)]]
    ours, targets = copy.deepcopy(theirs), [torch.zeros_like(x) for x in theirs]
    their_targets = copy.deepcopy(targets)
    members = [[0, 1], [2, 3], [4]]
    keys = [{"lr": 0.1}, {"weight_decay": 0.3, "betas": (0.5, 0.9)}, {"weight_decay": 0.2}]
    groups = [x | {"params": [theirs[i] for i in y]} for x, y in zip(keys, members, strict=True)]
    groups[1]["decoupled_weight_decay"] = True
    adam = torch.optim.Adam(groups, lr=0.02, eps=1e-4)
    weights = [
        fused_adam.AdamWeight(
            ours[i],
            [torch.zeros(()), torch.zeros_like(ours[i]), torch.zeros_like(ours[i])],
            clip_group=int(i > 2),
            group=number,
            decay=fused_adam.decay_of(group),
        )
        for number, group in enumerate(adam.param_groups)
        for i in members[number]
    ]
    taus, settings = [0.1, 0, 0.7, 0.1, 1], map(fused_adam.settings_of, adam.param_groups)
    shared = [2.0, *(x for row in settings for x in row)]
    numbers, table = torch.tensor([[x, *shared] for x in taus], dtype=float), torch.zeros(5, 2)
    step = native_adam.series(weights, list(zip(targets, ours, strict=True)), numbers, table)
    for index, (tau, size) in enumerate(zip(taus, [1, 1e-3, torch.inf, 30, 1], strict=True)):
        for weight in theirs:
            weight.grad = size * torch.randn_like(weight)
        gradients = torch.cat([x.grad.flatten() for x in theirs])
        step(index, torch.tensor([float(index)]), gradients)
        assert table[index].tolist() == pytest.approx([index, gradients.double().norm().item()])
        if size < torch.inf:
            for clipped in (theirs[:3], theirs[3:]):
                torch.nn.utils.clip_grad_norm_(clipped, 2.0)
            adam.step()
        torch._foreach_lerp_(their_targets, theirs, tau)
        torch.testing.assert_close([ours, targets], [theirs, their_targets])
    assert [x.state[0] for x in weights] == [4] * 5
    assert all(map(torch.equal, targets, ours))
