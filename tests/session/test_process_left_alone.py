"""Training leaves the caller's process as it found it."""

import gc
import os
import random
import weakref

import lightning
import numpy as np
import psutil
import pytest
import torch

import lit_rl
from tests.helpers import fit
from tests.jobs import SendSignal, write_config


def flags():
    workspace = os.environ.get("CUBLAS_WORKSPACE_CONFIG")
    return torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark, workspace


class NoteFlags(lightning.Callback):
    def on_train_start(self, *_):
        self.flags = flags()


@pytest.mark.parametrize(("key", "place"), [("deterministic", 0), ("benchmark", 1)])
def test_torchs_flags_hold_for_their_own_fit_alone(key, place):
    before = flags()
    trainer = lit_rl.Trainer(32, eval_every=0, callbacks=[own := NoteFlags()], **{key: True})
    fit(steps=128, callbacks=[other := NoteFlags()])
    trainer.fit(lit_rl.PPO(rollout_steps=8, epochs=1), lit_rl.EnvDataModule("CartPole-v1", 4))
    assert own.flags[place]
    assert other.flags == flags() == before


def stopped():
    with pytest.raises(KeyboardInterrupt):
        fit(callbacks=[SendSignal("SIGINT", 128)])


def under_lightnings_trainer():
    trainer = lightning.Trainer(max_steps=1, accelerator="cpu", logger=False)
    trainer.fit(lit_rl.PPO(rollout_steps=8), lit_rl.EnvDataModule("CartPole-v1", 2))


def from_a_config():
    lit_rl.train(write_config(algorithm="DQN", total_steps=128))


def draws_after(function):
    random.seed(5), np.random.seed(5), torch.manual_seed(5)
    function()
    return random.random(), np.random.random(), torch.rand(1).item()


@pytest.mark.parametrize("training", [fit, stopped, under_lightnings_trainer, from_a_config])
def test_the_callers_generators_go_on_where_they_were(training, monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "1")  # or Lightning's Trainer draws its seed from them
    assert draws_after(training) == draws_after(lambda: None)


def test_so_do_they_after_a_run_is_used():
    run, _ = fit(steps=128)
    for use in (lambda: lit_rl.load(run), lambda: lit_rl.evaluate(run, 2)):
        assert draws_after(use) == draws_after(lambda: None)


@pytest.mark.parametrize("replay", [{}, {"folder": "mapped"}], ids=["in memory", "on disk"])
def test_earlier_runs_leave_no_buffers_and_no_open_files(replay):
    models, files = [], []

    class Note(lightning.Callback):
        def on_train_start(self, trainer, pl_module):
            models.append(weakref.ref(pl_module))

    gc.disable()  # as if no full collection came, and they are rare
    try:
        for index in range(4):
            config = write_config(f"job{index}", algorithm="DQN", model={"replay": replay})
            lit_rl.train(config, total_steps=128, eval_every=0, trainer={"callbacks": [Note()]})
            files.append(psutil.Process().num_fds())
    finally:
        gc.enable()
    assert not any(x() for x in models[:-1])  # each holds its buffer
    assert files[-1] <= files[0] + 1  # one may still be closing, on a thread
