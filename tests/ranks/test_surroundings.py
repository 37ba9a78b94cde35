"""Real jobs whose terminal, pipe or scheduler is not the usual one."""

import subprocess
from contextlib import ExitStack

import pytest
import torch

import lit_rl
from tests.helpers import ENVIRONMENT, TRAIN, assert_same_weights
from tests.jobs import (
    DumpRank,
    SendSignal,
    dumps,
    free_port,
    job,
    run_job,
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
