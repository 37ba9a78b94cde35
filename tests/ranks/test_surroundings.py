"""Real jobs whose terminal, pipe or scheduler is not the usual one."""

import os
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from lightning import Callback

import lit_rl
from tests.helpers import ENVIRONMENT, TRAIN, assert_same_weights
from tests.jobs import (
    DumpRank,
    SendSignal,
    dumps,
    free_port,
    job,
    run_job,
    torchrun,
    with_callback,
    write_config,
)


def task(number):
    whole = {"SLURM_JOB_NAME": "train", "SLURM_NNODES": 1, "SLURM_NODEID": 0, "SLURM_NTASKS": 2}
    return whole | {"SLURM_PROCID": number, "SLURM_LOCALID": number}


def saved_steps():
    return torch.load(lit_rl.Run("job").last_checkpoint)["env_steps"]


@pytest.mark.parametrize(
    ("launcher", "status", "steps"), [(TRAIN, 143, 192), (["nohup", *TRAIN], 0, 384)]
)
def test_a_hang_up_saves_and_stops_except_under_nohup(launcher, status, steps):
    hang_up = with_callback(SendSignal, name="SIGHUP", at=192)
    run_job(write_config(total_steps=384), hang_up, launcher=launcher, status=status)
    assert saved_steps() == steps


def test_a_closed_pipe_stops_neither_the_run_nor_its_save():
    stop = with_callback(SendSignal, name="SIGINT", at=192)
    command = [*TRAIN, "fit", "--config", write_config(), stop]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=ENVIRONMENT, **output) as process:
        process.stdout.close()
        assert process.wait(200) == 130
    assert saved_steps() == 192


def test_a_batch_script_starts_its_own_ranks():
    config = write_config(total_steps=128, trainer={"devices": 2})
    run_job(config, with_callback(DumpRank), variables=task(0))
    assert_same_weights(*(rank["weights"] for rank in dumps()))


def test_the_tasks_of_srun_are_one_job():
    config = write_config(total_steps=128)
    step = {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2, "MASTER_PORT": free_port()}
    with ExitStack() as stack:
        dump = with_callback(DumpRank)
        tasks = [stack.enter_context(job(config, dump, variables=step | task(x))) for x in (0, 1)]
        assert [running.finish() for running in tasks] == [0, 0], tasks[0].output
    first, second = dumps()
    assert_same_weights(first["weights"], second["weights"])
    assert len(first["batches"]) == 1


def test_a_rank_with_other_settings_is_refused():
    config = write_config(total_steps=128)
    step = {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2, "MASTER_PORT": free_port()}
    with (
        job(config, variables=step | task(0)) as first,
        job(config, "--model.gamma=0.5", variables=step | task(1)) as second,
    ):
        assert (first.finish(), second.finish()) == (2, 2), first.output
    assert "model.gamma is 0.99 on rank 0, but 0.5 on rank 1" in first.output
    assert not Path("job").exists()


class DieOnce(Callback):
    def on_train_batch_end(self, trainer, pl_module, *_):
        if trainer.global_rank == 1 and pl_module.env_steps == 384 and not Path("died").exists():
            Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
def test_ranks_that_torchrun_restarts_find_each_other_and_their_run():
    config = write_config(total_steps=512, run_dir=None)
    options = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    death = with_callback(DieOnce).replace(__name__, "tests.ranks.test_surroundings")
    output = run_job(config, death, launcher=torchrun(*options, "--max-restarts=1"))
    (run,) = map(lit_rl.Run, Path("runs").iterdir())
    assert f"Resuming {run.dir.absolute()} at 256 steps" in output
    assert "not exact" not in output
    assert [row["env_steps"] for row in run.metrics()] == [128, 256, 384, 512]
