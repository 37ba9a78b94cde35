import os
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest
import torch
from lightning import Callback

from lit_rl.envs.backends import Backend
from lit_rl.envs.recipe import EnvRecipe
from lit_rl.optim.compilation import kernels
from lit_rl.optim.compilation.graph import compile_graph
from lit_rl.utils.processes import crowding
from lit_rl.utils.transfers import CPU
from tests.helpers import assert_same_weights, fit, weights

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs libgomp")
BUSY = "import time\nwhile time.process_time() < 0.3: pass"


def test_a_busy_program_leaves_fewer_cores(monkeypatch):
    monkeypatch.setattr(crowding, "_SECONDS_BETWEEN_LOOKS", 0.1)
    monkeypatch.setattr(crowding, "_TOLERATED_SHORTAGE", 0.05)  # the process may get little time
    free = crowding.FreeCores()
    subprocess.run([sys.executable, "-c", BUSY], check=True)
    assert free.look() < max(2, len(os.sched_getaffinity(0)))


class CountsThreads(Callback):
    def on_train_batch_start(self, *_):
        self.count = psutil.Process().num_threads()


def test_too_few_cores_change_the_waiting_but_no_result(monkeypatch):
    if len(os.sched_getaffinity(0)) == 1:
        pytest.skip("one thread never waits")

    def train(free_cores):
        monkeypatch.setattr(crowding.FreeCores, "look", lambda _: free_cores)
        model, threads = {"hidden_sizes": [256, 256], "epochs": 1}, CountsThreads()
        run, _ = fit(steps=384, model=model, threads=2, callbacks=[threads], logger=False)
        return weights(run), threads.count

    (crowded, with_spares), (alone, without) = train(1), train(2)
    assert_same_weights(crowded, alone)
    assert with_spares > without


@pytest.mark.skipif(not kernels.suit(CPU), reason="needs x86 Linux")
def test_a_graph_rounds_alike_when_fewer_threads_do_its_work():
    def layer(x, weight):
        hidden = (x @ weight).sin()
        return [hidden, hidden.sum(0), hidden.sum(1), hidden.sum(), hidden.T @ x]

    def run(limit):
        kernels.limit_threads(limit)
        return graph(*inputs)

    torch.set_num_threads(3)
    inputs = [torch.randn(1001, 67), torch.randn(67, 130)]
    graph = compile_graph(layer, inputs)
    torch.testing.assert_close([run(1), run(2)], [run(None)] * 2, atol=0, rtol=0)


def test_the_runs_own_env_workers_are_not_other_programs(monkeypatch):
    monkeypatch.setattr(psutil, "cpu_times", lambda percpu: [])  # other tests use the cores too
    with closing(Backend("workers").open(EnvRecipe("CartPole-v1"), 1, 1)) as envs:
        envs.reset([0])
        spent = sum(sum(x.cpu_times()[:2]) for x in crowding.ENV_WORKERS.values() if x.is_running())
        assert spent > 0.05
        assert -crowding._seconds_of_others() == pytest.approx(
            time.process_time() + spent, abs=0.04
        )
