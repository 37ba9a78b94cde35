"""Which devices a run takes, on machines that these tests only pretend to be."""

import subprocess
import sys
import warnings

import pytest
import torch
import yaml

import lit_rl
from lit_rl.processes.ranks import is_lost_peer
from lit_rl.training.devices import choose_devices
from tests.helpers import ENVIRONMENT, ROOT
from tests.jobs import write_config


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)


def test_shipped_configs_take_one_gpu():
    for path in ROOT.glob("configs/*.yaml"):
        assert yaml.safe_load(path.read_text())["trainer"]["devices"] == 1 or "ddp" in path.name


@pytest.mark.usefixtures("four_gpus")
@pytest.mark.parametrize("devices", ["auto", 1, 4])
def test_taking_every_gpu_unasked_is_announced(devices, notices):
    assert choose_devices({"devices": devices}) == {}
    assert ("Using all 4 GPUs" in notices.text) == (devices == "auto")


@pytest.mark.usefixtures("four_gpus")
def test_an_old_driver_means_the_cpu(monkeypatch, notices):
    def is_available():
        warnings.warn("The NVIDIA driver on your system is too old. Please update", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    assert choose_devices({}) == {"accelerator": "cpu", "devices": 1}
    assert "is too old. Using the CPU" in notices.text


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


def test_a_notebook_that_has_used_cuda_still_forks_ranks_on_the_cpu():
    variables = ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, "-c", NOTEBOOK], env=variables, check=True, timeout=200)
