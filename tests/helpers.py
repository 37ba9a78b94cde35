import logging
import os
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from lightning import Callback, LightningModule
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lit_rl
from tests.space_envs import AnySpaces

ROOT = Path(__file__).parents[1]
TRAIN = [sys.executable, str(ROOT / "train.py")]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT)}
RAW = {"normalize": {"observations": False}}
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
        small = SMALL["off-policy" if algorithm.is_off_policy else "PPO"]
        small = (
            small
            if algorithm.is_off_policy or issubclass(algorithm, lit_rl.PPO)
            else {"rollout_steps": 32}
        )
        model = algorithm(**small | {"compile": False} | (model or {}))
    envs = lit_rl.EnvDataModule(env, **{"num_envs": 4} | (data or {}))
    defaults = {"eval_every": 0, "threads": 1, "accelerator": "cpu"}
    return lit_rl.Trainer(steps, **defaults | trainer).fit(model, envs), model


def untrained(algorithm, observation_space, action_space, **model):
    """An algorithm that has its networks for these spaces, from a run too short to change them."""
    model = {"lr": 1e-30, "rollout_steps": 1} | model
    env = partial(AnySpaces, observation_space, action_space)
    return fit(env, 1, algorithm=algorithm, model=model, data={"num_envs": 1})[1]


def cli(*arguments):
    """Run a command in this process."""
    with patch.object(sys, "argv", ["lit-rl", *map(str, arguments)]):
        runpy.run_module("lit_rl", run_name="__main__")


def command(*arguments, **environment):
    return subprocess.run(
        [*TRAIN, *map(str, arguments)],
        env=ENVIRONMENT | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )


def warnings_in(notices, *names):
    """The warnings so far that mention all of `names`."""
    warnings = (x.getMessage() for x in notices.records if x.levelno >= logging.WARNING)
    return [warning for warning in warnings if all(name in warning for name in names)]


def says_inexact(text):
    """Whether this output tells the user that a resume is not exact."""
    return "not exact" in text


def says_eager(text):
    """Whether this output tells the user that the update is not compiled."""
    return "eager" in text


def saved_steps(run_or_checkpoint):
    """The env steps of a checkpoint, or of a run's last one."""
    path = Path(run_or_checkpoint)
    return torch.load(lit_rl.Run(path).last_checkpoint if path.is_dir() else path)["env_steps"]


def curve(run):
    """The run's metrics, without those that depend on the clock."""
    return [{k: v for k, v in row.items() if k not in TIMINGS} for row in run.metrics()]


def weights(run):
    return lit_rl.load(run.last_checkpoint).state_dict()


def in_the_rewards_unit(policy):
    """PPO's weights. It rescales its critic's last layer as the unit of the values changes."""
    head, unit = set(policy.network.value_head.parameters()), policy.value_scale.std.item()
    named = policy.network.named_parameters()
    return {name: x.detach() * (unit if x in head else 1) for name, x in named}


def assert_same_weights(first, second, tolerance=0):
    torch.testing.assert_close(first, second, atol=tolerance, rtol=0)


def assert_compiled_equals_eager(notices, env, steps, *, model, **keys):
    """Train both ways. Returns the eager run and algorithm, and the compiled ones."""
    eager = fit(env, steps, model=model, **keys)
    assert says_eager(notices.text)
    notices.clear()
    compiled = fit(env, steps, model=model | {"compile": True}, **keys)
    assert not says_eager(notices.text)
    assert_same_weights(weights(compiled[0]), weights(eager[0]), tolerance=2e-5)
    return eager, compiled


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

    def optimize(self, samples, *arguments, **keywords):
        terms = super().optimize(samples, *arguments, **keywords)
        self.seen.append((samples, terms))
        return terms


class WatchedDQN(lit_rl.DQN):
    """Keeps the minibatches that the latest fit drew from replay."""

    def on_train_start(self):
        self.seen = []

    def loss(self, minibatch):
        self.seen.append(minibatch)
        return super().loss(minibatch)

    def drawn(self):
        """Those minibatches as one, for an env whose observation is a Box."""
        return SimpleNamespace(
            observation=torch.cat([x.observation["observation"] for x in self.seen]),
            next_observation=torch.cat([x.next_observation["observation"] for x in self.seen]),
            reward=torch.cat([x.reward for x in self.seen]),
            discount=torch.cat([x.discount for x in self.seen]),
        )


def transitions(observation, action, reward, discount, next_observation):
    """A minibatch for an off-policy loss, as docs/public.md lists it."""
    return SimpleNamespace(
        observation={"observation": observation},
        action=action,
        reward=reward,
        discount=discount,
        next_observation={"observation": next_observation},
        weight=torch.ones(len(reward)),
    )


def snapshot(run):
    """The contents of a run folder, but for its lock."""
    files = [path for path in run.dir.rglob("*") if path.is_file() and path.name != ".lock"]
    return {path: path.read_bytes() for path in files}
