"""Batches that skip Lightning's loop leave a run exactly as it would have been."""

import os
import random
import signal
import sys
from functools import wraps

import gymnasium as gym
import numpy as np
import pytest
import torch
from lightning import Callback

import lit_rl
from lit_rl.algorithms.off_policy import OffPolicy
from lit_rl.optim.compilation.compiler import CHANGED
from lit_rl.trainer.rounds import Rounds
from tests.helpers import assert_same_run, assert_same_weights, fit, weights

pytestmark = pytest.mark.usefixtures("without_inductor", "rounds")
STEPS, SCALE, AT_STEP = 150, 1.0, {}
TINY = {"hidden_sizes": [8], "batch_size": 8, "learning_starts": 20, "buffer_size": 100}
KEYS = {"eval_every": 70, "eval_episodes": 1, "keep_every": 55, "checkpoint_every": 45}


class Scripted(gym.Wrapper):
    steps = 0

    def step(self, action):
        self.steps += 1
        AT_STEP.pop(self.steps, lambda: None)()
        return super().step(action)


class Gambles(gym.RewardWrapper):
    def reward(self, reward):
        return reward + random.random() + np.random.randn() + torch.rand(1)


class Sees(Callback):
    count = 0

    def on_train_batch_end(self, *_):
        self.count += 1


@pytest.fixture
def rounds(monkeypatch):
    """How many each stretch had."""
    take, counts = Rounds.take, []
    monkeypatch.setattr(Rounds, "take", lambda *x: counts.append(n := take(*x)) or n)
    monkeypatch.setattr(OffPolicy, "steps_per_row", 60)
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 1.0)
    AT_STEP.clear()
    return counts


def train(algorithm=lit_rl.SAC, env="Dice-v0", model=None, num_envs=1, wrapper=Scripted, **keys):
    model = TINY | {"rollout_steps": 1, "compile": True} | (model or {})
    data = {"num_envs": num_envs, "wrappers": [wrapper]}
    return fit(env, STEPS, algorithm=algorithm, model=model, data=data, **KEYS | keys)


@pytest.mark.parametrize(
    "setup",
    [
        {"model": {"optimizer": {"final_lr_factor": 0.1}}},
        {
            "algorithm": lit_rl.DQN,
            "env": "CartPole-v1",
            "num_envs": 2,
            "model": {
                "rollout_steps": 2,
                "updates_per_step": 0.4,
                "replay": {"prioritized": True, "n_step": 2},
                "target": {"every_updates": 7},
            },
        },
    ],
    ids=["SAC", "DQN"],
)
def test_the_run_is_the_one_that_a_watching_callback_gets(setup, rounds, notices):
    expected, watched = train(**setup, wrapper=Gambles, callbacks=[sees := Sees()])
    assert (sum(rounds), sees.count * watched.rollout_steps**2) == (0, watched.env_steps)
    assert "for Sees.on_train_batch_end" in notices.text
    run, model = train(**setup, wrapper=Gambles)
    assert sum(rounds) > sees.count / 4
    assert_same_run(run, expected)
    assert model.trainer.global_step == watched.trainer.global_step
    assert model.trainer.fit_loop.total_batch_idx == watched.trainer.fit_loop.total_batch_idx
    names = [{path.name for path in x.last_checkpoint.parent.iterdir()} for x in (run, expected)]
    assert names[0] == names[1] > {run.numbered_checkpoint(56 - model.rollout_steps % 2).name}


def crash():
    raise OSError("the simulator is gone")


def test_a_signal_or_a_failing_env_ends_them_and_the_resume_is_exact():
    expected, _ = train()
    AT_STEP[33] = lambda: os.kill(os.getpid(), signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        train(run_dir="run")
    assert torch.load(lit_rl.Run("run").last_checkpoint)["env_steps"] == 33
    loops = torch.load(lit_rl.Run("run").last_checkpoint)["loops"]["fit_loop"]
    assert loops["epoch_loop.batch_progress"]["total"]["completed"] == 33
    AT_STEP[50] = crash
    with pytest.raises(OSError, match="is gone"):
        train(run_dir="run")
    assert 70 < torch.load(lit_rl.Run("run").last_checkpoint)["env_steps"] < 90
    assert_same_run(train(run_dir="run")[0], expected)


class Scaled(lit_rl.SAC):
    def on_train_start(self):
        self.scale, self.steps_per_row = 1.0, 25
        AT_STEP[35] = lambda: self.change(self)

    def target_value(self, minibatch):
        return SCALE * self.scale * super().target_value(minibatch)


@pytest.mark.parametrize(
    "change", [lambda _: globals().update(SCALE=-50.0), lambda sac: setattr(sac, "scale", -50.0)]
)
def test_what_an_env_changes_for_the_loss_is_obeyed_at_once(change, rounds, monkeypatch):
    monkeypatch.setattr(Scaled, "change", staticmethod(change), raising=False)
    found = []
    for mode in (True, False):
        globals()["SCALE"] = 1.0
        found.append(train(Scaled, model={"compile": mode}))
    assert (found[0][1].compiler.obstacle, sum(rounds) > 0) == (CHANGED, True)
    assert_same_weights(*(weights(run) for run, _ in found), tolerance=2e-5)
    assert found[0][0].metrics()[0]["env_steps"] == 25


class Delayed(lit_rl.SAC):
    @wraps(lit_rl.SAC.groups_to_update)
    def groups_to_update(self, number):
        return None


def test_an_override_that_runs_between_updates_keeps_the_loop(rounds, notices):
    train(Delayed)
    assert sum(rounds) == 0
    assert "for Delayed.groups_to_update" in notices.text
