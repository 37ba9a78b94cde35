import os
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest
import torch

from lit_rl.envs.backends import Backend
from lit_rl.envs.recipe import EnvRecipe
from lit_rl.utils.processes import crowding
from lit_rl.utils.processes.cores import torch_threads

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs libgomp")
BUSY = "import time\nwhile time.process_time() < 0.5: pass"


def threads_become(condition):
    deadline = time.monotonic() + 20
    while not condition(psutil.Process().num_threads()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition(psutil.Process().num_threads())


def test_too_few_cores_change_the_waiting_but_no_result(monkeypatch):
    cores, x = len(os.sched_getaffinity(0)), torch.randn(512, 512)
    if cores == 1:
        pytest.skip("one thread never waits")
    monkeypatch.setattr(crowding, "_SECONDS_BETWEEN_LOOKS", 0.1)
    monkeypatch.setattr(crowding, "_TOLERATED_SHORTAGE", 0.05)  # the process may get little time
    with torch_threads(2):
        expected, watcher = (x @ x).sum(), crowding.Crowding()
        before = psutil.Process().num_threads()
        subprocess.run([sys.executable, "-c", BUSY], check=True)
        watcher.look(threads=cores)
        assert watcher.is_crowded
        assert threads_become(lambda count: count > before)
        assert ((x @ x).sum(), torch.get_num_threads()) == (expected, 2)
        watcher.close()
        assert threads_become(lambda count: count <= before)


def test_the_runs_own_env_workers_are_not_other_programs(monkeypatch):
    monkeypatch.setattr(psutil, "cpu_times", lambda percpu: [])  # other tests use the cores too
    with closing(Backend("workers").open(EnvRecipe("CartPole-v1"), 1, 1)) as envs:
        envs.reset([0])
        spent = sum(sum(x.cpu_times()[:2]) for x in crowding.ENV_WORKERS.values() if x.is_running())
        assert spent > 0.05
        assert -crowding._seconds_of_others() == pytest.approx(
            time.process_time() + spent, abs=0.04
        )
