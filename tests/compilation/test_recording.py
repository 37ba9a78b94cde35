"""A graph is used only while it does what the Python would, whatever that Python contains."""

import contextlib
import enum
import logging
import math
import os
import random
import sys
import time
from collections import deque
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from lightning import LightningModule
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from lit_rl.optim.compilation.recording import Recording
from lit_rl.optim.compilation.side_effects import Untraceable
from tests import envs

SCALE, TABLE, LOG = 2.0, {"rates": [1.0, 2.0]}, []
ARRAY, TENSOR, TEACHER = np.ones(2), torch.ones(2), nn.Linear(2, 2).requires_grad_(False)
CLOCK, GENERATOR, NUMPY_GENERATOR = count(), torch.Generator(), np.random.default_rng(0)
THIS, OWN_RANDOM, STUDENT = sys.modules[__name__], random.Random(0), nn.Linear(2, 2)


class Schedule:
    factor = 1.0

    def __init__(self):
        self.steps, self.unread = 0, 0

    def __call__(self):
        return self.factor * math.exp(-self.steps)


@dataclass
class Options:
    inner: SimpleNamespace


@dataclass(slots=True)
class Slotted:
    steps: int = 0


class Term(enum.Enum):
    BONUS = 1

    def weight(self):
        return TABLE["rates"][self.value]


class Stretched(torch.distributions.Normal):
    def entropy(self):
        return SCALE * super().entropy()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -SCALE * gradient


class Scaled(nn.Module):
    def forward(self, x):
        return SCALE * x


class Pair(NamedTuple):
    first: float
    second: float


class Base(LightningModule):
    def helper(self, x):
        return SCALE * x


class Model(Base):
    weight_of_term = 1.0

    def __init__(self):
        super().__init__()
        self.schedule, self.options = Schedule(), Options(SimpleNamespace(rate=1.0))
        self.layers = nn.Sequential(nn.Linear(2, 2), Scaled())
        self.bound, self.recent = partial(by_table, table=TABLE), deque()
        self.hparams["table"], self.pair = TABLE, Pair(1.0, 2.0)
        self.slotted, self.offset, self.is_new = Slotted(), torch.zeros(2), True
        self.register_buffer("average", torch.ones(2))

    def helper_of_base(self, x):
        return super().helper(x)

    @property
    def rate(self):
        return self.options.inner.rate

    @cached_property
    def lazy(self):
        return torch.arange(2.0)

    @torch.no_grad()
    def decorated(self, x):
        return SCALE * x


def by_table(x, table=TABLE):
    return x * table["rates"][1]


def by_import(self, x):
    from tests import envs

    return x * envs.SCALE


def counts(self, x):
    global SCALE
    SCALE += 1
    return x


def counts_in_an_object(self, x):
    self.schedule.steps += 1
    return x


def counts_in_a_slot(self, x):
    self.slotted.steps += 1
    return x


def counts_in_a_class(self, x):
    Schedule.factor += 1
    return x


def counts_in_a_buffer(self, x):
    self.average += 1
    return x * self.average


def keeps_a_result(self, x):
    self.latest = 2 * x
    return x


def starts_from_the_data(self, x):
    if self.is_new:
        self.is_new = False
        self.average.copy_(x)
    return x - self.average


def hides_a_print(self, x):
    with contextlib.suppress(BaseException):
        print(x)
    return x


def fails_half_way(self, x):
    self.layers.eval()
    x = x * int(x[0] > 0)
    self.layers.train()
    return x


def hooks_a_gradient(self, x):
    (y := self.layers(x)).register_hook(torch.neg)
    return y


def maybe_without_gradient(self, x):
    with torch.set_grad_enabled(SCALE == 2):
        return self.layers[0](x)


def maybe_in_bf16(self, x):
    with torch.autocast("cpu", enabled=SCALE != 2):
        return self.layers[0](x)


def recorded(function):
    """Returns the recording, its graph, and the function on a model."""
    bound, x = partial(function, model := Model()), torch.ones(2)
    recorded.model = model
    recording = Recording(bound, [x], list(model.parameters()))
    trace = make_fx(lambda inputs, x: recording.trace(bound, [x], inputs), tracing_mode="fake")
    graph = trace([x.detach() for x in recording.inputs], x)
    recording.confirm(bound, None)
    return recording, graph, bound


def rescale(patch, _):
    patch.setattr(THIS, "SCALE", 2.0 + 1e-12)


def retable(patch, _):
    TABLE["rates"][1] += 1e-12


CHANGES = {
    "global": (lambda _, x: SCALE * x, rescale),
    "comprehension": (lambda _, x: sum([SCALE * x for _ in range(2)]), rescale),
    "layer": (lambda self, x: self.layers(x), rescale),
    "base class": (lambda self, x: self.helper_of_base(x), rescale),
    "decorated": (lambda self, x: self.decorated(x), rescale),
    "distribution": (lambda _, x: Stretched(x, x).entropy(), rescale),
    "rare branch": (lambda _, x: torch.where(x > 1e9, SCALE * x, x), rescale),
    "only the gradient": (lambda _, x: x + SCALE * (x - x.detach()), rescale),
    "grad mode": (maybe_without_gradient, rescale),
    "autocast": (maybe_in_bf16, rescale),
    "another tensor": (lambda self, x: x * (self.layers(x), x)[SCALE == 2], rescale),
    "fewer calls": (lambda _, x: x.exp() if SCALE == 2 else x, rescale),
    "an error": (lambda _, x: x * {2.0: 1}[SCALE], rescale),
    "enum": (lambda _, x: x * Term.BONUS.weight(), retable),
    "getattr": (lambda _, x: x * getattr(THIS, "scale".upper()), rescale),
    "environment": (
        lambda _, x: x * float(os.environ.get("SCALE_OF_A_TEST", 1)),
        lambda patch, _: patch.setenv("SCALE_OF_A_TEST", "2"),
    ),
    "array argument": (lambda _, x: x * torch.tensor(ARRAY), lambda *_: ARRAY.__iadd__(1)),
    "hook": (
        lambda self, x: self.layers(x),
        lambda _, model: model.layers.register_forward_hook(lambda _, __, output: -output),
    ),
    "swapped layer": (
        lambda self, x: self.layers(x),
        lambda _, model: model.layers.__setitem__(0, nn.Linear(2, 2)),
    ),
    "shape": (lambda self, x: x + self.offset, lambda _, model: model.offset.resize_(1)),
    "nested": (lambda _, x: x * TABLE["rates"][1], retable),
    "default": (lambda _, x: by_table(x), retable),
    "partial": (lambda self, x: self.bound(x), retable),
    "module": (lambda _, x: x * envs.SCALE, lambda patch, _: patch.setattr(envs, "SCALE", 3.0)),
    "import": (by_import, lambda patch, _: patch.setattr(envs, "SCALE", 3.0)),
    "class": (
        lambda self, x: x * self.weight_of_term,
        lambda patch, _: patch.setattr(Model, "weight_of_term", 3.0),
    ),
    "object": (
        lambda self, x: x * self.schedule(),
        lambda patch, model: patch.setattr(model.schedule, "steps", 1),
    ),
    "shadowed": (
        lambda self, x: x * self.schedule(),
        lambda patch, model: patch.setattr(model.schedule, "factor", 3.0),
    ),
    "property": (
        lambda self, x: x * self.rate,
        lambda patch, model: patch.setattr(model.options.inner, "rate", 3.0),
    ),
    "hparams": (lambda self, x: x * self.hparams.table["rates"][1], retable),
    "named tuple": (
        lambda self, x: x * self.pair.first,
        lambda patch, model: patch.setattr(model, "pair", Pair(3.0, 2.0)),
    ),
    "numpy": (lambda _, x: np.log(SCALE) * x.to(x.dtype).mean() / np.sqrt(x.shape[0]), rescale),
    "new tensor": (lambda _, x: x * torch.tensor([SCALE]).add_(1), rescale),
    "new layer": (lambda _, x: nn.MSELoss()(x, SCALE * x), rescale),
    "buffer": (lambda self, x: self.average.lerp_(x, 1 / SCALE), rescale),
    "array": (lambda _, x: x * float(np.log(ARRAY[0])), lambda *_: np.add(ARRAY, 1, out=ARRAY)),
}


@pytest.mark.parametrize("case", CHANGES)
def test_a_change_is_noticed(case, monkeypatch):
    monkeypatch.setattr(envs, "SCALE", 2.0, raising=False)
    function, change = CHANGES[case]
    recording, _, bound = recorded(function)
    recorded.model.schedule.unread += 1
    assert recording.matches(bound)
    change(monkeypatch, recorded.model)
    assert not recording.matches(bound)
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("case", ["global", "nested", "class", "object", "shadowed", "property"])
def test_a_change_to_a_variable_is_noticed_within_a_batch(case, monkeypatch):
    function, change = CHANGES[case]
    recording, _, bound = recorded(function)
    assert recording.matches(bound, always_replay=False)
    change(monkeypatch, recorded.model)
    assert not recording.matches(bound, always_replay=False)


def test_side_effects_that_begin_later_are_noticed():
    recording, _, bound = recorded(lambda self, x: (self.is_new or self.recent.append(1), x)[1])
    recorded.model.is_new = False
    assert not recording.matches(bound)
    recording, _, bound = recorded(lambda self, x: self.layers(x))
    recorded.model.layers[0].register_forward_hook(lambda *_: None)
    assert not recording.matches(bound)


def test_a_change_to_a_closure_is_noticed():
    scale = 2.0
    recording, _, bound = recorded(lambda _, x: scale * x)
    scale = 3.0
    assert not recording.matches(bound, always_replay=False)


@pytest.mark.parametrize(
    ("function", "change"),
    [
        (lambda _, x: x * TENSOR, lambda _: TENSOR.data.add_(1)),
        (lambda _, x: TEACHER(x), lambda _: TEACHER.bias.data.add_(1)),
        (lambda _, x: x * torch.from_numpy(ARRAY), lambda _: ARRAY.__iadd__(1)),
        (lambda self, x: x + self.offset, lambda model: setattr(model, "offset", torch.ones(2))),
        (lambda self, x: x * self.lazy, lambda model: model.lazy.add_(1)),
    ],
)
def test_a_tensor_may_change_or_be_replaced(function, change):
    recording, graph, bound = recorded(function)
    change(recorded.model)
    assert recording.matches(bound)
    assert graph(recording.inputs, x := torch.randn(2)).equal(bound(x))


def test_only_the_graph_writes_to_tensors_or_draws_random_numbers():
    before = torch.get_rng_state()
    Model()
    expected = torch.get_rng_state()
    torch.set_rng_state(before)
    recording, graph, bound = recorded(lambda *x: counts_in_a_buffer(*x) + torch.randn(2))
    assert recording.matches(bound)
    assert torch.get_rng_state().equal(expected)
    assert recorded.model.average.tolist() == [1, 1]
    graph(recording.inputs, torch.ones(2))
    assert recorded.model.average.tolist() == [2, 2]


def counts_in_a_closure():
    calls = 0

    def function(_, x):
        nonlocal calls
        calls += 1
        return x

    return function


def everything_in_reach(model):
    generators = OWN_RANDOM, NUMPY_GENERATOR.bit_generator, np.random.random.__self__
    return repr(
        [
            (SCALE, LOG, ARRAY, CLOCK, Schedule.factor, random.getstate()),
            ([x.__getstate__() for x in generators], GENERATOR.get_state().sum()),
            (model.schedule.steps, model.slotted, model.recent, model.average, model.is_new),
            (model.layers.training, hasattr(model, "latest")),
        ]
    )


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda _, x: x * time.time(), "each time"),
        (lambda _, x: x * (random.random() < 2), "generator"),
        (lambda _, x: x * (np.random.rand() < 2), "generator"),
        (lambda _, x: x * (OWN_RANDOM.random() < 2), "OWN_RANDOM"),
        (lambda _, x: x * (NUMPY_GENERATOR.random() < 2), "NUMPY_GENERATOR"),
        (lambda _, x: x * torch.rand(2, generator=GENERATOR), "Generator"),
        (lambda _, x: (torch.manual_seed(0), x)[1], "manual_seed"),
        (lambda _, x: x * (next(CLOCK) < 1000), "CLOCK"),
        (lambda _, x: print(x), "print"),
        (hides_a_print, "print"),
        (lambda _, x: logging.getLogger("of a user").error("hello"), "stream"),
        (lambda _, x: LOG.append(x), "LOG"),
        (lambda _, x: (ARRAY.__iadd__(1), x)[1], "ARRAY"),
        (lambda self, x: self.recent.append(x), "recent"),
        (lambda self, x: self.register_buffer("average", 2 * x), "buffers"),
        (counts, "global"),
        (counts_in_an_object, "schedule"),
        (counts_in_a_slot, "slotted"),
        (counts_in_a_class, "Schedule"),
        (counts_in_a_closure(), "changes"),
        (keeps_a_result, "attribute"),
        (starts_from_the_data, "first time"),
        (fails_half_way, "data-dependent"),
        (lambda self, x: Reversed.apply(self.layers(x)), "backward"),
        (lambda self, x: Reversed.apply(self.layers[0].bias), "weight|backward"),
        (hooks_a_gradient, "builtin_function"),
        (lambda self, x: self.layers(x).sum().backward(), "backward"),
        (lambda self, x: setattr(self.average, "data", x), "data"),
        (lambda self, x: torch.vmap(self.layers)(x[None]), "vmap"),
        (lambda _, x: torch.Tensor([0.0, 0.0]).add_(x), "writes"),
        (lambda _, x: STUDENT(x), "not a parameter"),
    ],
)
def test_what_a_graph_would_not_repeat_is_refused_and_leaves_no_trace(function, named, capsys):
    before = everything_in_reach(Model())
    with pytest.raises((Untraceable, RuntimeError), match=named):
        recorded(function)
    assert everything_in_reach(recorded.model) == before
    assert capsys.readouterr() == ("", "")
