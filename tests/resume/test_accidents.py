"""However a run ends, its last whole batch is saved, and a resume goes on exactly."""

import ctypes
import errno
import os
import re
import signal
import sys
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from lightning import Callback

import lit_rl
from lit_rl import InputError, RunError
from tests.envs import Clock
from tests.helpers import (
    assert_same_run,
    assert_same_weights,
    cli,
    fit,
    saved_steps,
    says_inexact,
    slow,
    warnings_in,
    weights,
)
from tests.jobs import job, run_job, write_config

FAULTS = {
    "raise": lambda: 1 / 0,
    "exit": lambda: sys.exit(0),
    "inf": lambda: (np.full(3, np.inf), 0, False, False, {}),
    "die": lambda: os._exit(3),
}


def failing_env(fault, index, at):
    """Pendulum. While the file `armed` exists, the copy of this index fails at this step."""

    class Failing(gym.Wrapper):
        def __init__(self, env_index):
            super().__init__(gym.make("Pendulum-v1", max_episode_steps=23))
            self.left = at if env_index == index and Path("armed").exists() else -1

        def step(self, action):
            self.left -= 1
            return fault() if self.left == 0 else self.env.step(action)

    return Failing


def on_the_second_rank(env_index):
    return failing_env(FAULTS["exit"], 5, 40)(env_index)


@pytest.mark.parametrize(
    ("fault", "raised", "algorithm", "backend", "at"),
    [
        ("raise", ZeroDivisionError, lit_rl.PPO, "auto", 300),  # past the collector's first anchor
        ("exit", RunError, lit_rl.SAC, "auto", 100),
        ("inf", InputError, lit_rl.PPO, "auto", 100),
        ("die", RunError, lit_rl.PPO, "workers", 100),
    ],
)
def test_an_env_that_fails(fault, raised, algorithm, backend, at, notices):
    env, steps = failing_env(FAULTS[fault], 1, at), 2 * (at + 60)
    model = {"rollout_steps": 32} | ({"updates_per_step": 0.1} if algorithm.is_off_policy else {})
    keys = {"algorithm": algorithm, "model": model, "data": {"num_envs": 2, "backend": backend}}
    unbroken, _ = fit(env, steps, **keys)
    Path("armed").touch()
    with pytest.raises(raised):
        fit(env, steps, run_dir="run", **keys)
    assert saved_steps("run") == at // 32 * 64
    Path("armed").unlink()
    assert_same_run(fit(env, steps, run_dir="run", **keys)[0], unbroken)
    assert not says_inexact(notices.text)


def test_an_env_that_exits_as_it_is_made_is_an_error_and_one_that_cannot_close_is_not(notices):
    for command in ("fit", "check"):
        with pytest.raises(SystemExit, match="1"):
            cli(command, "--config=ppo_default", "--data.env=sys:exit")
    fit(type("Stubborn", (Clock,), {"close": FAULTS["raise"]}), 128)
    assert warnings_in(notices, "close")


def test_an_env_that_fails_on_another_rank():
    env = "tests.resume.test_accidents:on_the_second_rank"
    config = write_config(env=env, total_steps=512, eval_every=0, trainer={"devices": 2})
    run_job(config, "--run_dir=unbroken")
    Path("armed").touch()
    output = run_job(config, status=1)
    assert re.search(r"rank 1.*sys\.exit\(0\)", output)
    assert saved_steps("job") == 256
    Path("armed").unlink()
    run_job(config)
    assert_same_run(lit_rl.Run("job"), lit_rl.Run("unbroken"))


def test_an_evaluation_env_that_fails_is_tried_again_after_the_resume():
    env, keys = failing_env(FAULTS["exit"], 4, 5), {"eval_every": 256, "eval_episodes": 1}
    unbroken, _ = fit(env, 512, **keys)
    Path("armed").touch()
    with pytest.raises(RunError, match=r"sys\.exit"):
        fit(env, 512, run_dir="run", **keys)
    assert saved_steps("run") == 256
    Path("armed").unlink()
    run, _ = fit(env, 512, run_dir="run", **keys)
    assert [x["env_steps"] for x in run.metrics() if "eval_return_mean" in x] == [384, 512]
    assert_same_weights(weights(run), weights(unbroken))


@pytest.mark.parametrize(
    ("hook", "saved"),
    [("on_train_batch_start", 256), ("on_train_batch_end", 256), ("on_before_optimizer_step", 0)],
)
def test_a_callback_that_fails_saves_unless_an_update_was_under_way(hook, saved, notices):
    def fail(trainer, module, *_):
        if module.env_steps == 256:
            raise ConnectionError

    setattr(callback := Callback(), hook, fail)
    with pytest.raises(ConnectionError):
        fit(steps=512, run_dir="run", callbacks=[callback])
    assert saved_steps("run") == saved
    assert_same_run(fit(steps=512, run_dir="run")[0], fit(steps=512)[0])
    assert [saved_steps(x) for x in Path("run").glob("checkpoints/step-*")] == [0] * bool(saved)
    assert bool(warnings_in(notices, "exact", "hook")) == bool(saved)


def test_signals_to_a_process_that_an_env_forks_are_its_own():
    class Forking(Clock):
        def reset(self, *, seed=None, options=None):
            if (child := os.fork()) == 0:
                is_free = signal.getsignal(signal.SIGTERM) == before
                os._exit(0 if is_free and signal.set_wakeup_fd(-1) == -1 else 1)
            assert os.waitpid(child, 0)[1] == 0
            return super().reset(seed=seed)

    before = signal.getsignal(signal.SIGTERM)
    assert fit(Forking, 32, data={"num_envs": 1})[1].env_steps == 32


def hang(how):
    Path("hung").touch()
    if how == "in Python":
        time.sleep(1000)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # another thread takes it
    ctypes.CDLL(None).sleep(1000)


def hanging_env(how, env_index):
    return failing_env(lambda: hang(how), 0, 40)(env_index)


@pytest.mark.parametrize(("how", "saved"), [("in Python", 128), slow("in C", 0)])
def test_a_hung_env_is_named_and_a_second_signal_ends_it(how, saved):
    Path("armed").touch()
    env = "tests.resume.test_accidents:hanging_env"
    with job(write_config(env=env, data={"env_kwargs": {"how": how}})) as running:
        running.wait_for(Path("hung").exists)
        running.process.send_signal(signal.SIGTERM)
        running.wait_for(lambda: f"{__file__}:" in running.output, 30)
        running.process.send_signal(signal.SIGTERM)
        assert running.finish(30) == 143, running.output
    assert saved_steps("job") == saved


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_disk_that_fills_under_tensorboards_thread_gets_one_line(monkeypatch):
    class Fill(Callback):
        def on_train_batch_start(self, trainer, *_):
            events = trainer.loggers[-1].experiment.file_writer.event_writer
            events._general_file_writer.filename = "/dev/full"

    monkeypatch.setattr(threading, "excepthook", (tracebacks := []).append)
    with pytest.raises(RunError, match=f"events.*{os.strerror(errno.ENOSPC)}"):
        fit(steps=1024, callbacks=[Fill()])
    assert (tracebacks, threading.excepthook) == ([], tracebacks.append)
