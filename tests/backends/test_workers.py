import os
import signal
import time
from contextlib import closing

import numpy as np
import psutil
import pytest

import lit_rl
from lit_rl.envs.backends import Backend
from lit_rl.envs.recipe import EnvRecipe
from lit_rl.policy.checkpoint import read_checkpoint
from lit_rl.utils.errors import RunError
from tests.envs import Clock
from tests.helpers import assert_same_weights, curve, fit, weights
from tests.jobs import helper_processes, job, write_config

WORKERS = {"backend": "workers", "num_workers": 2}


@pytest.fixture(autouse=True)
def _no_orphans():
    yield
    assert not helper_processes()


@pytest.mark.parametrize(
    ("env", "kwargs"),
    [
        ("Everything", {}),
        ("Legal", {"way": "method"}),
        ("Quiz", {"clue": "grey", "answer": "dict"}),
    ],
)
def test_workers_give_the_same_run_as_one_process(env, kwargs):
    data, name = {"num_envs": 3, "env_kwargs": kwargs}, f"tests.space_envs:{env}"
    plain, _ = fit(name, 192, data=data, eval_every=192)
    fit(name, 96, data=data | WORKERS, run_dir="resumed")
    run, _ = fit(name, 192, data=data | WORKERS, run_dir="resumed", eval_every=192)
    assert curve(run) == curve(plain)
    assert_same_weights(weights(run), weights(plain))


def test_an_env_from_a_cell_that_starts_its_own_processes():
    cell = """
import multiprocessing, os, subprocess, sys, gymnasium as gym
from tests.envs import Clock

class Parent(Clock):
    def __init__(self):
        super().__init__()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply(abs, [-1]) == 1
        assert "torch" not in sys.modules
        child = subprocess.Popen(["sleep", "100"])
        open(f"child-{child.pid}", "w").close()

gym.register("FromACell-v0", Parent, max_episode_steps=4)
"""
    exec(cell, {"__name__": "__main__"})
    run, _ = fit("FromACell-v0", data=WORKERS)
    assert run.metrics()[-1]["return_mean"] == 4
    pids = [int(name[6:]) for name in os.listdir() if name.startswith("child-")]
    time.sleep(0.2)
    alive = [
        p for p in psutil.process_iter(["status"]) if p.pid in pids and p.info["status"] != "zombie"
    ]
    assert (len(pids), alive) == (4, [])


def test_the_global_generator_differs_by_worker_and_repeats_by_seed():
    recipe = EnvRecipe("Clock-v0", wrappers=["tests.envs.GlobalNoise"])
    with closing(Backend("workers").open(recipe, 2, 1)) as envs:
        first, again, other = (envs.reset(x)["observation"] for x in ([1, 2], [1, 2], [3, 4]))
    assert first.tolist() == again.tolist()
    assert len(np.unique([first, other])) == 4


@pytest.mark.parametrize("data", [{}, WORKERS], ids=str)
def test_an_env_that_is_built_from_the_global_generator_repeats(data):
    class Maze(Clock):
        def __init__(self):
            super().__init__(terminal=np.random.randint(2, 30))

    assert curve(fit(Maze, data=data, eval_every=256)[0]) == curve(
        fit(Maze, data=data, eval_every=256)[0]
    )


def test_slow_envs_wait_side_by_side():
    class Meeting(Clock):
        """Its step returns only once all four envs are in theirs."""

        def step(self, action):
            open(f"{self.time}-{os.getpid()}", "w").close()
            while sum(name.startswith(f"{self.time}-") for name in os.listdir()) < 4:
                time.sleep(0.01)
            return super().step(action)

    with closing(Backend("workers", step_timeout=30).open(EnvRecipe(Meeting), 4, 1)) as envs:
        envs.reset(range(4))
        assert envs.step(np.zeros((4, 1), np.float32)).reward.tolist() == [1] * 4


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        (lambda: 1 / 0, RunError, r"(?s)Traceback.*in step.*ZeroDivisionError"),
        (lambda: os._exit(7), RunError, "envs 0 to 1 died, with exit status 7"),
        (lambda: time.sleep(100), RunError, "timed out after 3 s"),
        (lambda: ([1, 2], 0, False, False, {}), lit_rl.InputError, "Env 0, step 40.*has shape"),
    ],
)
def test_a_failing_worker_is_reported(fault, kind, message):
    class Failing(Clock):
        def step(self, action):
            return fault() if self.time == 39 else super().step(action)

    with pytest.raises(kind, match=message):
        fit(Failing, data=WORKERS | {"step_timeout": 3}, run_dir="run", checkpoint_every=1)
    assert read_checkpoint(lit_rl.Run("run").last_checkpoint)["env_steps"] == 128


@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 143), ("SIGKILL", -9)])
def test_workers_outlast_a_signal_but_not_the_trainer(name, status):
    run = lit_rl.Run("job")
    with job(write_config(total_steps=10**9, eval_every=0, data=WORKERS)) as running:
        running.wait_for_rows(run)
        workers = running.survivors()
        assert len(workers) == 4  # with their watchdogs
        for process in [running.process, *(workers if name == "SIGTERM" else [])]:
            process.send_signal(getattr(signal, name))
        assert running.finish(30) == status, running.output
