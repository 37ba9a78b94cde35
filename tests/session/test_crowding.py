import sys
import time

import psutil
import pytest
import torch

from lit_rl.processes import crowding
from lit_rl.processes.cores import torch_threads

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs libgomp")


def threads_become(condition):
    deadline = time.monotonic() + 20
    while not condition(psutil.Process().num_threads()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition(psutil.Process().num_threads())


def test_too_few_cores_change_the_waiting_but_no_result(monkeypatch):
    monkeypatch.setattr(crowding, "_SECONDS_BETWEEN_LOOKS", 0.1)
    x, cores = torch.randn(512, 512), psutil.cpu_count()
    with torch_threads(2):
        expected, watcher = (x @ x).sum(), crowding.Crowding()
        before = psutil.Process().num_threads()
        time.sleep(0.2)
        watcher.look(threads=1)
        assert not watcher.is_crowded
        watcher.look(threads=2 * cores + 1)
        assert watcher.is_crowded
        assert threads_become(lambda count: count > before + cores)
        assert ((x @ x).sum(), torch.get_num_threads()) == (expected, 2)
        watcher.close()
        assert threads_become(lambda count: count <= before)
