"""Which devices a run takes, on machines that these tests only pretend to be."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

import lit_rl
from lit_rl.trainer.devices import choose_devices
from lit_rl.utils.processes.ranks import is_lost_peer
from tests.device import target
from tests.helpers import ENVIRONMENT, ROOT, slow
from tests.jobs import write_config


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)


def test_shipped_configs_take_one_gpu():
    for path in ROOT.glob("configs/*.yaml"):
        assert yaml.safe_load(path.read_text())["trainer"]["devices"] == 1 or "ddp" in path.name


@pytest.mark.usefixtures("four_gpus")
def test_several_gpus_are_taken_only_when_asked_for():
    assert choose_devices({}) == choose_devices({"devices": "auto"}) == {"devices": 1}
    for asking in ({"devices": 4}, {"devices": -1}, {"strategy": "ddp"}):
        assert choose_devices(asking) == {}


@pytest.mark.usefixtures("four_gpus")
def test_a_node_that_is_short_of_gpus_does_not_join_the_others():
    with pytest.raises(lit_rl.InputError, match=r"8.*4"):
        choose_devices({"devices": 8, "num_nodes": 2})


# NVML lists a GPU whatever its driver. On these, a CUDA build of torch really fails.
OLD_LIBRARIES = """
int nvmlInit(void) { return 0; }
int nvmlDeviceGetCount_v2(int* count) { *count = 1; return 0; }
int cuInit(int flags) { return 0; }
int cuDriverGetVersion(int* version) { *version = 12040; return 0; }
"""
OLD_DRIVER = """
import os, sys, pytest, torch, lit_rl
from tests.helpers import fit

if torch.version.cuda is None:  # this build would not ask NVML
    torch.cuda.device_count = lambda: 1
    torch.cuda.is_available = lambda: os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] == "1"
assert torch.cuda.is_available()
if sys.argv[1] == "notebook":
    sys.ps1 = ""
run, ppo = fit("lit_rl.tasks:Hover-v0", 128, accelerator=sys.argv[2])
assert ppo.updates and ppo.trainer.strategy.root_device.type == "cpu"
with pytest.raises(lit_rl.InputError, match="driver"):
    lit_rl.Trainer(num_nodes=2, devices=1)
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(
    ("place", "accelerator"), [("script", "auto"), slow("script", "cpu"), slow("notebook", "gpu")]
)
def test_an_old_driver_means_the_cpu(place, accelerator):
    Path("old.c").write_text(OLD_LIBRARIES)
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        subprocess.run(["cc", "-shared", "-fPIC", "-o", name, "old.c"], check=True)
    libraries = os.pathsep.join([os.getcwd(), os.environ.get("LD_LIBRARY_PATH", "")])
    variables = ENVIRONMENT | {"LD_LIBRARY_PATH": libraries}
    command = [sys.executable, "-c", OLD_DRIVER, place, accelerator]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert ("GPU's driver" in done.stderr) == (accelerator != "cpu")


def test_a_sweep_shares_the_gpus_out(monkeypatch, warm_workers):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "6,7")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    trainer = {"accelerator": "auto", "callbacks": [{"class_path": "tests.jobs.NoteGpus"}]}
    config = write_config(trainer=trainer, total_steps=64, eval_every=0)
    runs = lit_rl.sweep(config, "sweep", seeds=[1, 2], jobs=2)
    assert sorted((run.dir / "gpus").read_text() for run in runs) == ["6", "7"]


def test_a_peer_that_nccl_has_lost_is_recognised():
    lost = "NCCL error in: ProcessGroupNCCL.cpp, remote process exited or there was a network error"
    assert is_lost_peer(torch.distributed.DistBackendError(lost))
    assert not is_lost_peer(torch.distributed.DistBackendError("NCCL error: invalid usage"))


NOTEBOOK = """
import sys, torch
sys.ps1 = ""
from tests.helpers import fit

def start_cuda():
    raise AssertionError("CUDA was started")

torch.cuda.get_rng_state_all, torch.cuda.is_initialized = start_cuda, lambda: True
torch.cuda.is_available = lambda: "isolate_rng" in [sys._getframe(n).f_code.co_name for n in (1, 2)]
fit(steps=128)
assert fit(steps=256, devices=2)[0].metrics()[-1]["world_size"] == 2
"""


@pytest.mark.skipif(target.IS_REAL, reason="with a GPU, torch refuses a fork after a backward pass")
def test_a_notebook_that_has_used_cuda_still_forks_ranks_on_the_cpu():
    variables = ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, "-c", NOTEBOOK], env=variables, check=True, timeout=200)
