"""A user's code is traced only if every change to what it reads is noticed."""

import math
import os
import random
import sys
import threading
import time
from collections import deque
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from lightning import Callback, LightningModule
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import lit_rl
from lit_rl.networks.custom import CustomNetwork
from lit_rl.optim.compilation.graph import Traced
from lit_rl.optim.compilation.guard import _Snapshot
from lit_rl.optim.compilation.side_effects import Untraceable
from tests import envs
from tests.helpers import assert_same_weights, fit

SCALE, TABLE, LOG = 2.0, {"rates": [1.0, 2.0]}, []
ARRAY, TENSOR, TEACHER = np.ones(2), torch.ones(2), nn.Linear(2, 2).requires_grad_(False)
CLOCK, GENERATOR, NUMPY_GENERATOR = count(), torch.Generator(), np.random.default_rng(0)
THIS, CONSTANT = sys.modules[__name__], torch.ones(2)


class Schedule:
    factor = 1.0

    def __init__(self):
        self.steps, self.unread = 0, 0

    def __call__(self):
        return self.factor * math.exp(-self.steps)


@dataclass
class Options:
    inner: SimpleNamespace
    __replace__ = replace  # as Python 3.13 gives every dataclass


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


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.options = Options(SimpleNamespace(rate=1.0))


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
        self.network = CustomNetwork.__new__(CustomNetwork)
        nn.Module.__init__(self.network)
        self.network.module = Holder()
        self.register_buffer("average", torch.ones(2))

    def helper_of_base(self, x):
        return super().helper(x)

    @property
    def rate(self):
        return self.options.inner.rate

    @torch.no_grad()
    def decorated(self, x):
        return SCALE * x


def by_table(x, table=TABLE):
    return x * table["rates"][1]


def by_import(self, x):
    from tests import envs

    return x * envs.SCALE


def catches(self, x):
    try:
        return x * self.global_step
    except Exception:
        return x


def counts(self, x):
    global SCALE
    SCALE += 1
    return x


def counts_in_an_object(self, x):
    self.schedule.steps += 1
    return x


def guard_of(function, forced=False):
    model = Model()
    traced = Traced(model, partial(function, model), forced=forced)
    weights = [x.detach() for x in traced.tensors.values()]
    make_fx(lambda w, x: traced.call(w, x), tracing_mode="fake", _allow_non_fake_inputs=True)(
        weights, torch.ones(2)
    )
    traced.guard.arm()
    return traced.guard, model


def rescale(patch, _):
    patch.setattr(THIS, "SCALE", 3.0)


def retable(patch, _):
    TABLE["rates"][1] += 1


CHANGES = {
    "global": (lambda _, x: SCALE * x, rescale),
    "comprehension": (lambda _, x: sum([SCALE * x for _ in range(2)]), rescale),
    "layer": (lambda self, x: self.layers(x), rescale),
    "base class": (lambda self, x: self.helper_of_base(x), rescale),
    "decorated": (lambda self, x: self.decorated(x), rescale),
    "distribution": (lambda _, x: Stretched(x, x).entropy(), rescale),
    "backward": (lambda _, x: Reversed.apply(x), rescale),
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
    "policy.network": (
        lambda self, x: x * self.network.options.inner.rate,
        lambda patch, model: patch.setattr(model.network.options.inner, "rate", 3.0),
    ),
    "named tuple": (
        lambda self, x: x * self.pair.first,
        lambda patch, model: patch.setattr(model, "pair", Pair(3.0, 2.0)),
    ),
    "numpy": (lambda _, x: np.log(SCALE) * x.to(x.dtype).mean() / np.sqrt(x.shape[0]), rescale),
    "new tensor": (lambda _, x: x * torch.tensor([SCALE]).add_(1), rescale),
    "new layer": (lambda _, x: nn.MSELoss()(x, SCALE * x), rescale),
    "buffer": (lambda self, x: self.average.lerp_(x, 1 / SCALE), rescale),
    "array": (lambda _, x: x * float(np.log(ARRAY[0])), lambda *_: np.add(ARRAY, 1, out=ARRAY)),
    "tensor": (lambda _, x: x * TENSOR, lambda *_: TENSOR.data.add_(1)),
    "other network": (lambda _, x: TEACHER(x), lambda *_: TEACHER.bias.data.add_(1)),
}


@pytest.mark.parametrize("forced", [False, True])
@pytest.mark.parametrize("case", CHANGES)
def test_a_change_is_noticed(case, forced, monkeypatch):
    monkeypatch.setattr(envs, "SCALE", 2.0, raising=False)
    function, change = CHANGES[case]
    guard, model = guard_of(function, forced)
    model.schedule.unread += 1
    assert guard.holds()
    change(monkeypatch, model)
    assert not guard.holds()


def test_what_another_thread_reads_meanwhile_is_not_watched():
    def reports(model, x):
        thread = threading.Thread(target=getattr, args=(model, "progress", 0))
        thread.start()
        thread.join()
        return x

    guard, model = guard_of(reports, forced=True)
    model.progress = 1
    assert guard.holds()


def test_an_item_that_moves_between_two_lists_is_noticed():
    on, off = ["a"], ["b", "c"]
    snapshot = _Snapshot(list, [on, off])
    assert snapshot.holds()
    on.append(off.pop(0))
    assert not snapshot.holds()


def test_a_change_to_a_closure_is_noticed():
    scale = 2.0
    guard, _ = guard_of(lambda _, x: scale * x)
    assert guard.holds()
    scale = 3.0
    assert not guard.holds()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda _, x: x * time.time(), "uses time"),
        (lambda _, x: x * random.random(), "uses random"),
        (lambda _, x: x * np.random.rand(), "uses random"),
        (lambda _, x: x * NUMPY_GENERATOR.random(), "uses NUMPY_GENERATOR"),
        (lambda _, x: x * torch.rand(2, generator=GENERATOR), "uses GENERATOR"),
        (lambda _, x: x * next(CLOCK), "uses CLOCK"),
        (lambda _, x: x * len(os.environ), "uses os"),
        (lambda self, x: x * getattr(self.schedule, "steps", 0), "calls getattr"),
        (lambda _, x: print(x), "calls print"),
        (lambda _, x: LOG.append(x), "changes LOG"),
        (lambda self, x: self.recent.append(x), "changes recent"),
        (lambda _, x: CONSTANT.mul_(0.9).add_(x), "not a buffer"),
        (lambda _, x: CONSTANT[0].add_(x[0]), "not a buffer"),
        (lambda self, x: self.register_buffer("average", 2 * x), "replaces one of its buffers"),
        (lambda self, x: self.layers.eval()(x), "mode"),
        (catches, "catches errors in catches"),
        (counts, "sets SCALE"),
        (counts_in_an_object, "sets steps"),
    ],
)
def test_what_cannot_be_watched_is_refused_and_leaves_no_trace(function, reason, capsys):
    with pytest.raises(Untraceable, match=reason):
        guard_of(function)
    assert (LOG, SCALE, CONSTANT.tolist(), capsys.readouterr().out) == ([], 2.0, [1, 1], "")


class Gaussian(lit_rl.Network):
    def __init__(self, spec):
        super().__init__()
        self.encoder = spec.encoder()
        self.mean = nn.Linear(self.encoder.width, spec.action_size)

    def actor(self, observation):
        return torch.distributions.Normal(self.mean(self.encoder(observation)), 0.5)


class Cautious(lit_rl.PPO):
    def loss(self, minibatch):
        terms = super().loss(minibatch)
        return terms | {"loss": terms["loss"] + SCALE * terms["approx_kl"]}


class ChangesTheGlobal(Callback):
    def __init__(self, patch):
        self.patch, self.obstacles = patch, []

    def on_train_batch_end(self, trainer, ppo, outputs, batch, batch_idx):
        self.obstacles.append(ppo.compiler.obstacle)
        self.patch.setattr(THIS, "SCALE", 2.0 if batch_idx == 0 else 500.0)
        trainer.should_stop = batch_idx == 3


@pytest.mark.usefixtures("without_inductor")
def test_auto_compiles_a_users_code_until_a_value_changes(monkeypatch):
    def trained(mode):
        monkeypatch.setattr(THIS, "SCALE", 2.0)
        model = {"compile": mode, "lr": 3e-3, "network": {"class_path": Gaussian}}
        callback = ChangesTheGlobal(monkeypatch)
        _, ppo = fit("Aim-v0", 10**7, algorithm=Cautious, model=model, callbacks=[callback])
        return list(ppo.parameters()), callback.obstacles

    compiled, obstacles = trained("auto")
    assert [x is None for x in obstacles] == [True, True, False, False]
    assert_same_weights(compiled, trained(False)[0], tolerance=3e-5)
