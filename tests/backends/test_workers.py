import os
import signal
import time
from contextlib import closing

import numpy as np
import psutil
import pytest

import lit_rl
from lit_rl import InputError, RunError
from lit_rl.envs.backends import Backend
from lit_rl.envs.recipe import EnvRecipe
from lit_rl.policy.checkpoint import read_checkpoint
from tests.envs import Clock, FailsOnce
from tests.helpers import assert_same_weights, curve, weights
from tests.jobs import helper_processes, job, write_config
from tests.quick_runs import quick_fit

WORKERS = {"backend": "workers", "num_workers": 2}
SPLIT = {"backend": "split", "num_workers": 1}


@pytest.fixture(autouse=True)
def _no_orphans():
    yield
    assert not helper_processes()


@pytest.mark.parametrize("backend", [WORKERS, SPLIT], ids=["workers", "split"])
def test_several_processes_train_evaluate_and_resume_as_one_does(backend):
    data, name = {"num_envs": 3}, "tests.space_envs:Everything"
    plain, _ = quick_fit(name, 48, data=data, eval_every=48)
    quick_fit(name, 24, data=data | backend, run_dir="resumed")
    run, _ = quick_fit(name, 48, data=data | backend, run_dir="resumed", eval_every=48)
    assert curve(run) == curve(plain)
    assert_same_weights(weights(run), weights(plain))


@pytest.mark.parametrize(
    ("env", "kwargs"), [("Legal", {"way": "method"}), ("Quiz", {"clue": "grey", "answer": "dict"})]
)
def test_so_they_do_with_masks_images_and_nested_actions(env, kwargs):
    data, name = {"num_envs": 3, "env_kwargs": kwargs}, f"tests.space_envs:{env}"
    plain, run = (quick_fit(name, 48, data=data | backend)[0] for backend in ({}, SPLIT))
    assert curve(run) == curve(plain)
    assert_same_weights(weights(run), weights(plain))


@pytest.mark.parametrize("failing", [0, 1])
def test_a_failure_in_either_share_leaves_no_reply_unread(failing):
    with closing(
        Backend("split", 1).open(EnvRecipe(FailsOnce, {"failing": failing}), 2, 2)
    ) as envs:
        envs.reset([0, 1])
        with pytest.raises(Exception, match="ZeroDivisionError" if failing else None):
            envs.step(np.zeros((2, 1), np.float32))
        steps = [x["episodes"][0]["steps"] for x in envs.state()["workers"]]
    assert steps == [failing, 1 - failing]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"restart_failed_envs": True}, "restart_failed_envs"),
        ({"collector": "torchrl"}, "data.collector"),
    ],
)
def test_what_split_cannot_do_is_refused(keys, cause):
    with pytest.raises(InputError, match=cause):
        lit_rl.EnvDataModule("CartPole-v1", backend="split", **keys)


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
    run, _ = quick_fit("FromACell-v0", data=WORKERS)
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


@pytest.mark.parametrize("data", [{}, WORKERS | {"num_workers": 1}], ids=str)
def test_an_env_that_is_built_from_the_global_generator_repeats(data):
    class Maze(Clock):
        def __init__(self):
            super().__init__(terminal=np.random.randint(2, 16))

    assert curve(quick_fit(Maze, data=data, eval_every=64)[0]) == curve(
        quick_fit(Maze, data=data, eval_every=64)[0]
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
        (lambda: os._exit(7), RunError, "envs 0 to 1.*status 7"),
        (lambda: time.sleep(4), RunError, "2 s.*step_timeout"),
        (lambda: ([1, 2], 0, False, False, {}), InputError, r"Env 0, step 10.*\(2,\)"),
    ],
)
def test_a_failing_worker_is_reported(fault, kind, message):
    class Failing(Clock):
        def step(self, action):
            return fault() if self.time == 9 else super().step(action)

    with pytest.raises(kind, match=message):
        quick_fit(Failing, data=WORKERS | {"step_timeout": 2}, run_dir="run", checkpoint_every=1)
    assert read_checkpoint(lit_rl.Run("run").last_checkpoint)["env_steps"] == 32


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
