"""A user's loss and network are compiled, and the run still does what their Python says."""

import sys
from itertools import cycle, islice

import numpy as np
import pytest
import torch
from lightning import Callback
from torch import nn
from torch.utils.checkpoint import checkpoint

import lit_rl
from tests.helpers import assert_same_weights, fit
from tests.jobs import SendSignal

pytestmark = pytest.mark.usefixtures("without_inductor")
THIS, SCALE, SPREAD = sys.modules[__name__], 2.0, 0.5
TINY = {"hidden_sizes": [], "lr": 3e-3, "rollout_steps": 8, "minibatch_size": 16}
BATCH = 32


class Gaussian(lit_rl.Network):
    def __init__(self, spec):
        super().__init__()
        self.encoder = spec.encoder()
        self.mean = nn.Linear(self.encoder.width, spec.action_size)

    def actor(self, observation):
        return torch.distributions.Normal(self.mean(self.encoder(observation)), SPREAD)


class Cautious(lit_rl.PPO):
    def loss(self, minibatch):
        terms = super().loss(minibatch)
        return terms | {"loss": terms["loss"] + self.penalty() * terms["approx_kl"]}

    def penalty(self):
        return SCALE


class Batches(Callback):
    """Sets globals at each batch's start or end, and stops after `last` batches."""

    def __init__(self, last, at_start={}, at_end={}):  # noqa: B006
        self.last, self.at_start, self.at_end, self.compiled = last, at_start, at_end, []

    def on_train_batch_start(self, trainer, ppo, *_):
        globals().update(self.at_start.get(ppo.env_steps // BATCH + 1, {}))

    def on_train_batch_end(self, trainer, ppo, *_):
        self.compiled.append(ppo.compiler.fallback_reason is None)
        globals().update(self.at_end.get(ppo.env_steps // BATCH, {}))
        if ppo.env_steps == self.last * BATCH:
            trainer.should_stop = True


@pytest.fixture(autouse=True)
def _globals_kept(monkeypatch):
    for name in ("SCALE", "SPREAD"):
        monkeypatch.setattr(THIS, name, globals()[name])


def train(algorithm, mode, batches, model={}, **keys):  # noqa: B006
    globals().update(SCALE=2.0, SPREAD=0.5)
    model = TINY | {"compile": mode} | model
    callbacks = [batches, *keys.pop("callbacks", [])]
    return fit("Aim-v0", 10**7, algorithm=algorithm, model=model, callbacks=callbacks, **keys)[1]


def assert_alike(first, second, tolerance=3e-5):
    assert_same_weights(list(first.parameters()), list(second.parameters()), tolerance)


@pytest.mark.parametrize("change", [{"SCALE": 500.0}, {"SPREAD": 2.0}], ids=["loss", "acting"])
def test_auto_compiles_a_users_code_until_a_value_changes(change):
    def trained(mode):
        batches = Batches(4, at_end={2: change})
        return train(Cautious, mode, batches, {"network": Gaussian}), batches.compiled

    ppo, compiled = trained("auto")
    assert compiled == [True, True, False, False]
    assert_alike(ppo, trained(False)[0])


class ByEpoch(Cautious):
    """Each batch begins with the same value."""

    def optimize(self, samples, minibatches):
        self.weight = 500.0 * (self.updates % 4 > 0)
        return super().optimize(samples, minibatches)

    def penalty(self):
        return self.weight


class ByHook(ByEpoch):
    def on_before_optimizer_step(self, optimizer):
        self.weight = 500.0


class ByCount(Cautious):
    def penalty(self):
        return 500.0 * (self.global_step % 2)


class Counting(Cautious):
    calls = 0

    def penalty(self):
        self.calls += 1
        return 500.0 * (self.calls > 5)


class Recomputed(Cautious):
    def penalty(self):
        head, features = self.policy.network.value_head, torch.ones(self.width)
        return checkpoint(lambda x: head(x).exp() * SCALE, features, use_reentrant=False)[0]

    @property
    def width(self):
        return self.policy.network.value_head.in_features


class InAnArray(Cautious):
    def build_modules(self):
        self.weights = np.zeros(1)

    def optimize(self, samples, minibatches):
        self.weights[0] = 500.0 * (self.updates % 4 > 0)
        return super().optimize(samples, minibatches)

    def penalty(self):
        return float(self.weights[0])


class ByName(ByEpoch):
    def penalty(self):
        return getattr(self, "".join(["wei", "ght"]))


class Cycling(Cautious):
    def build_modules(self):
        self.gen = cycle(torch.tensor([0.0, 500.0, 50.0]))

    def penalty(self):
        return sum(islice(self.gen, 1))


class KeepsAView(Cautious):
    def penalty(self):
        if not hasattr(self, "view"):
            self.view = self.policy.network.value_head.bias.detach()
        return 1e5 * self.view[0].abs()


class CountsLater(Cautious):
    calls, is_counting = 0, False

    def on_train_batch_end(self, *_):
        self.is_counting = True

    def penalty(self):
        if self.is_counting:
            self.calls += 1
        return 2.0


WITHIN_A_BATCH = [ByEpoch, ByHook, ByCount, Counting, Recomputed, InAnArray, ByName, Cycling]


@pytest.mark.parametrize("algorithm", [*WITHIN_A_BATCH, KeepsAView, CountsLater])
def test_python_that_differs_within_a_batch_is_obeyed(algorithm):
    ppo, eager = (train(algorithm, mode, Batches(2)) for mode in (True, False))
    assert ppo.compiler.fallback_reason
    assert_alike(ppo, eager)
    assert vars(ppo).get("calls") == vars(eager).get("calls")


def test_a_change_just_after_a_stop_ends_the_graph_as_in_an_unbroken_run():
    before, after = (Batches(3, at_start={2: {"SCALE": 2.002}}) for _ in range(2))
    with pytest.raises(KeyboardInterrupt):
        train(Cautious, True, before, run_dir="job", callbacks=[SendSignal("SIGINT", BATCH)])
    train(Cautious, True, after, run_dir="job")
    assert before.compiled + after.compiled == [True, False, False]


def test_a_resume_with_another_setting_stays_compiled():
    for last, delta in ((1, 1.0), (2, 0.5)):
        model = TINY | {"compile": True, "objective": {"huber_delta": delta}}
        _, ppo = fit("Aim-v0", last * BATCH, model=model, run_dir="job")
    assert (ppo.updates, ppo.compiler.fallback_reason) == (8, None)
