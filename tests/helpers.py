import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning import Callback, LightningModule
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lit_rl

ROOT = Path(__file__).parents[1]
TRAIN = [sys.executable, str(ROOT / "train.py")]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT)}
TIMINGS = ("elapsed_s", "sps")
SMALL = {
    "PPO": {"rollout_steps": 32, "epochs": 2},
    "off-policy": {
        "rollout_steps": 4,
        "hidden_sizes": [32],
        "buffer_size": 2000,
        "batch_size": 32,
        "learning_starts": 64,
    },
}


def slow(*values):
    """A case of a parametrised test that runs only with --all."""
    return pytest.param(*values, marks=pytest.mark.slow)


def fit(env="CartPole-v1", steps=256, *, model=None, data=None, algorithm=lit_rl.PPO, **trainer):
    """A small eager run. Returns the run and the trained algorithm."""
    if not isinstance(model, LightningModule):
        small = SMALL["off-policy" if algorithm.reuses_data else "PPO"]
        small = (
            small
            if algorithm.reuses_data or issubclass(algorithm, lit_rl.PPO)
            else {"rollout_steps": 32}
        )
        model = algorithm(**small | {"compile": False} | (model or {}))
    envs = lit_rl.EnvDataModule(env, **{"num_envs": 4} | (data or {}))
    defaults = {"eval_every": 0, "threads": 1, "accelerator": "cpu"}
    return lit_rl.Trainer(steps, **defaults | trainer).fit(model, envs), model


def command(*arguments, **environment):
    return subprocess.run(
        [*TRAIN, *map(str, arguments)],
        env=ENVIRONMENT | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )


def curve(run):
    """The run's metrics, without those that depend on the clock."""
    return [{k: v for k, v in row.items() if k not in TIMINGS} for row in run.metrics()]


def weights(run):
    return lit_rl.load(run.last_checkpoint).state_dict()


def assert_same_weights(first, second, tolerance=0):
    torch.testing.assert_close(first, second, atol=tolerance, rtol=0)


def assert_same_run(run, reference):
    assert curve(run) == curve(reference)
    assert_same_weights(weights(run), weights(reference))
    assert_same_weights(lit_rl.load(run).state_dict(), lit_rl.load(reference).state_dict())
    events = EventAccumulator(str(run.dir)).Reload().Scalars("loss")
    assert [event.step for event in events] == [row["env_steps"] for row in run.metrics()]


class Batches(Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.seen.append(batch.clone())


class Watched(lit_rl.PPO):
    """Keeps the samples and the per-step terms of every epoch."""

    def on_train_start(self):
        self.seen = []

    def optimize(self, samples, minibatches):
        terms = super().optimize(samples, minibatches)
        self.seen.append((samples, terms))
        return terms


def snapshot(run):
    """The contents of a run folder, but for its lock."""
    files = [path for path in run.dir.rglob("*") if path.is_file() and path.name != ".lock"]
    return {path: path.read_bytes() for path in files}
