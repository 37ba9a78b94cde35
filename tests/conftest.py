import gc
import logging
import os
import shutil
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from lightning.fabric.utilities import registry

pytest.register_assert_rewrite("tests.helpers")
import tests.envs  # noqa: E402, F401  (registers them)
from tests.helpers import ENVIRONMENT  # noqa: E402
from tests.jobs import COLD_LAUNCHERS, NO_JOBS  # noqa: E402
from tests.warm import for_runs  # noqa: E402

# Or pytest would give it a handler, for which torch would print every graph that it compiles.
logging.getLogger("torch.__trace").propagate = True
logging.getLogger("torch.__trace").handlers.clear()
# Each Trainer would search every installed package for plugins again.
registry.entry_points = cache(registry.entry_points)
# Tracing and parsing make many objects that live on, and each test starts with a collection.
gc.set_threshold(50_000)


def pytest_addoption(parser):
    parser.addoption(
        "--all",
        action="store_true",
        help="also run the tests marked slow and the whole support table, and compile as users do",
    )
    parser.addoption(
        "--quick",
        action="store_true",
        help="skip tests that launch a job, and build no graph but in those marked quick",
    )


def pytest_configure(config):
    if config.getoption("all"):
        os.environ[COLD_LAUNCHERS] = "1"
    elif sys.platform == "linux" and shutil.which("g++"):
        quicker = str(Path(__file__).with_name("quick-g++"))
        # Jobs use it too, or they would build each graph again.
        ENVIRONMENT["CXX"] = os.environ.setdefault("CXX", quicker)


def pytest_collection_modifyitems(config, items):
    names_tests = config.getoption("markexpr") or any("::" in x for x in config.args)
    if not (config.getoption("all") or names_tests):
        config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker("slow")])
        items[:] = [x for x in items if not x.get_closest_marker("slow")]


def pytest_runtest_setup():
    # Each fit starts with a full collection. Unless what has been imported and cached so far is
    # frozen, that takes longer than a small fit does.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _quick(request, monkeypatch):
    if request.config.getoption("quick") and not request.node.get_closest_marker("quick"):
        monkeypatch.setenv(NO_JOBS, "1")
        request.getfixturevalue("without_inductor")


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_leftovers_of_ddp():
    """Lightning leaves its port and ranks in the environment, for later tests' jobs to inherit."""
    before = dict(os.environ)
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    for name in ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK", "LOCAL_RANK", "WORLD_SIZE"):
        if name not in before:
            os.environ.pop(name, None)


@pytest.fixture
def without_inductor(monkeypatch):
    """Each graph is traced as ever, and then run as it is."""
    monkeypatch.setattr("torch._inductor.compile", lambda graph, *_: graph)
    monkeypatch.setattr("lit_rl.optim.compilation.kernels.suit", lambda device: False)


@pytest.fixture
def inductor_only_with_all(request):
    """For large graphs. Smaller ones test Inductor in the quick suite."""
    if not request.config.getoption("all"):
        request.getfixturevalue("without_inductor")


@pytest.fixture
def warm_workers(monkeypatch):
    """The workers of this process's searches and sweeps skip their imports."""
    monkeypatch.setattr("lit_rl.utils.processes.helper.subprocess", for_runs())


@pytest.fixture
def notices(caplog):
    """What lit_rl has told the user so far, as `notices.text`."""
    log = logging.getLogger("lit_rl")
    log.addHandler(caplog.handler)
    yield caplog
    log.removeHandler(caplog.handler)
