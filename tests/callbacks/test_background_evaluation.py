import os
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import EarlyStopping

import lit_rl
from tests.envs import Gated
from tests.helpers import assert_same_weights, curve, fit, slow
from tests.jobs import SendSignal, helper_processes, job, write_config

GATED = {"eval_env_kwargs": {"gate": "open"}}


class At(Callback):
    def __init__(self, actions):
        self.actions = actions

    def on_train_batch_start(self, trainer, pl_module, *_):
        self.actions.get(pl_module.env_steps, lambda: None)()


def scores(run):
    return {row["env_steps"]: row for row in curve(run) if "eval_return_mean" in row}


@pytest.mark.parametrize("algorithm", [slow(lit_rl.PPO), lit_rl.DQN])
def test_each_score_belongs_to_its_snapshot_across_a_stop_and_a_crash(algorithm, notices):
    """The gate holds evaluation up until the last batch, so waiting for it would hang."""

    def crash():
        (process,) = helper_processes()
        started.extend([process, *process.children()])
        process.kill()

    started = []
    settings = {"algorithm": algorithm, "eval_every": 128, "eval_episodes": 3, "keep_every": 128}
    settings |= {"model": {"lr": 0.05}}
    plain, _ = fit(Gated, 768, **settings)
    settings |= {"data": GATED, "eval_process": True, "run_dir": "run"}
    if algorithm is lit_rl.PPO:
        with pytest.raises(KeyboardInterrupt):
            fit(Gated, 768, callbacks=[SendSignal("SIGINT", 384)], **settings)
    last_batch = 640 if algorithm is lit_rl.PPO else 752
    run, _ = fit(
        Gated, 768, callbacks=[At({512: crash, last_batch: Path("open").touch})], **settings
    )
    assert {128, 768} <= scores(run).keys() <= {128, 640, 768}
    assert scores(run) == {steps: scores(plain)[steps] for steps in scores(run)}
    best = torch.load(run.best_checkpoint)["env_steps"]
    assert torch.load(run.best_checkpoint)["score"] == {
        "eval_return_mean": scores(run)[best]["eval_return_mean"]
    }
    assert_same_weights(
        lit_rl.load(run).state_dict(), lit_rl.load(run.numbered_checkpoint(best)).state_dict()
    )
    (warning,) = [x.message for x in notices.records if "exit status -9" in x.message]
    assert "128" in warning
    time.sleep(0.1)
    assert not [x for x in started if x.is_running() and x.status() != psutil.STATUS_ZOMBIE]
    assert not helper_processes()


def test_a_signal_ends_the_wait_for_the_last_evaluation(notices):
    stop = At({0: lambda: os.kill(os.getpid(), signal.SIGTERM)})
    run, _ = fit(Gated, 128, data=GATED, eval_every=128, eval_process=True, callbacks=[stop])
    assert torch.load(run.last_checkpoint)["env_steps"] == 128
    assert not scores(run)
    assert [x for x in notices.records if x.levelname == "WARNING" and "evaluation" in x.message]


@pytest.mark.slow
def test_a_stop_that_costs_a_monitor_its_score_says_so(notices):
    stop = At({0: lambda: os.kill(os.getpid(), signal.SIGINT)})
    callbacks = [stop, EarlyStopping("eval_return_mean", mode="max")]
    with pytest.raises(KeyboardInterrupt):
        fit(Gated, 512, data=GATED, eval_every=128, eval_process=True, callbacks=callbacks)
    assert [x for x in notices.records if x.levelname == "WARNING" and "monitor" in x.message]


@pytest.mark.slow
def test_kill_9_leaves_no_orphan():
    keys = {"total_steps": 10**9, "eval_every": 64, "eval_process": True}
    with job(write_config(env="tests.envs:Gated", data=GATED, **keys)) as running:
        running.wait_for_rows(lit_rl.Run("job"), 3)
        assert running.survivors()
        os.kill(running.process.pid, signal.SIGKILL)
        assert running.finish(30) == -signal.SIGKILL
