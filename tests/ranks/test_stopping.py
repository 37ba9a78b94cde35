"""However a job of several ranks ends, it ends soon and leaves no process behind."""

import atexit
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from lightning import Callback

import lit_rl
from tests.helpers import TRAIN, saved_steps
from tests.jobs import free_port, job, run_job, torchrun, with_callback, write_config

ENDLESS = {"total_steps": 10**9, "checkpoint_every": 0, "trainer": {"devices": 2}}


def to_the_group(running):
    os.killpg(running.process.pid, signal.SIGINT)


def to_each_in_turn(running):
    (second,) = running.survivors()
    second.send_signal(signal.SIGUSR1)
    time.sleep(0.01)
    running.process.send_signal(signal.SIGTERM)


def to_torchrun(running):
    running.process.send_signal(signal.SIGTERM)


@pytest.mark.parametrize(
    ("send", "status"), [(to_the_group, 130), (to_each_in_turn, 143), (to_torchrun, None)]
)
def test_a_signal_saves_and_stops_every_rank(send, status):
    options = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    launcher, run = torchrun(*options) if send is to_torchrun else TRAIN, lit_rl.Run("job")
    ranks = 1 if send is to_torchrun else 2  # so that the second rank starts warm
    with job(write_config(**ENDLESS), launcher=launcher, ranks=ranks) as running:
        running.wait_for_rows(run)
        send(running)
        found = running.finish(30)
    assert status is None or found == status, running.output  # torchrun's status is its own
    saved = torch.load(run.last_checkpoint)
    assert saved["env_steps"] == run.metrics()[-1]["env_steps"] > 0
    assert len(saved["training"]["ranks"]) == 2


def test_a_rank_that_dies_ends_the_job():
    run = lit_rl.Run("job")
    with job(write_config(**ENDLESS), ranks=2) as running:
        running.wait_for_rows(run)
        (second,) = running.survivors()
        second.kill()
        assert running.finish(30) != 0
    assert saved_steps(run) == 0


def test_a_first_rank_that_dies_before_the_ranks_meet_leaves_no_orphan():
    with job(write_config(**ENDLESS)) as running:
        running.wait_for(running.survivors)
        time.sleep(1)
        running.process.kill()
        assert running.finish(30) == -signal.SIGKILL


def test_an_error_that_only_the_first_rank_can_see_ends_all_with_status_2():
    output = run_job(write_config(**ENDLESS), "--init_from=nowhere", status=2)
    assert "nowhere" in output
    assert "Traceback" not in output
    assert not os.path.exists("job")


class ThreadsAtExit(Callback):
    def __init__(self):
        atexit.register(self.write_names)

    def on_train_start(self, trainer, _):
        self.rank = trainer.global_rank

    def write_names(self):
        names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
        Path(f"threads-{self.rank}").write_text("".join(names))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_thread_of_gloos_is_left_to_abort_a_finished_rank():
    config = write_config(total_steps=128, trainer={"devices": 2})
    run_job(config, with_callback(ThreadsAtExit), cold=True)
    assert "gloo" not in Path("threads-0").read_text() + Path("threads-1").read_text()
