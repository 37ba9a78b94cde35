"""The ranks of one machine open no port to the network. Each rank lists its own sockets."""

import json
import socket
import sys
from pathlib import Path

import psutil
import pytest
from lightning import Callback

import lit_rl
from tests.helpers import fit, slow
from tests.jobs import free_port, run_job, torchrun, with_callback, write_config

# As a cluster's profile sets it. There is no such interface, so a job that took it would fail.
NETWORK = {"GLOO_SOCKET_IFNAME": "fabric9"}
SCRIPT = """
import sys, lightning, lit_rl
from tests.helpers import fit
from tests.ranks.test_loopback import NoteListeners

keys = dict(accelerator="cpu", devices=2, callbacks=[NoteListeners()])
if "notebook" in sys.argv[0]:
    sys.ps1 = ""
    fit(**keys)
else:
    ppo = lit_rl.PPO(rollout_steps=8, compile=False)
    lightning.Trainer(max_steps=1, **keys).fit(ppo, lit_rl.EnvDataModule("CartPole-v1"))
"""


class NoteListeners(Callback):
    def on_train_start(self, trainer, pl_module):
        sockets = psutil.Process().net_connections()
        found = [x.laddr.ip for x in sockets if x.status == psutil.CONN_LISTEN]
        Path(f"listeners-{trainer.global_rank}").write_text(json.dumps(found))


def listeners(ranks):
    return {x for rank in range(ranks) for x in json.loads(Path(f"listeners-{rank}").read_text())}


@pytest.mark.parametrize("under_torchrun", [False, slow(True)])
def test_a_job_listens_on_loopback(under_torchrun):
    config = write_config(total_steps=128, trainer={"devices": 2})
    note = with_callback(NoteListeners)
    options = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    launcher = {"launcher": torchrun(*options)} if under_torchrun else {}
    run_job(config, note, variables=NETWORK, **launcher)
    assert listeners(2) == {"127.0.0.1"}


@pytest.mark.parametrize("name", ["notebook.py", slow("lightnings_trainer.py")])
def test_a_script_listens_on_loopback(name):
    Path(name).write_text(SCRIPT)
    run_job("unused", launcher=[sys.executable, name], variables=NETWORK, warm=True)
    assert listeners(2) == {"127.0.0.1"}


def test_a_port_that_is_taken_is_named(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as other:
        monkeypatch.setenv("MASTER_PORT", str(other.getsockname()[1]))
        with pytest.raises(lit_rl.RunError, match="MASTER_PORT"):
            fit(strategy="ddp", devices=1)
