"""Real jobs whose terminal, pipe or scheduler is not the usual one."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from lightning import Callback

import lit_rl
from tests.helpers import ENVIRONMENT, TRAIN, assert_same_weights, fit, saved_steps, says_inexact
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


def test_a_hang_up_saves_and_stops():
    run_job(write_config(), with_callback(SendSignal, name="SIGHUP", at=192), status=143)
    assert saved_steps("job") == 192


def test_a_hang_up_that_is_ignored_as_under_nohup_stays_so():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        run, _ = fit(steps=384, callbacks=[SendSignal("SIGHUP", 128)])
    finally:
        signal.signal(signal.SIGHUP, before)
    assert saved_steps(run) == 384


def test_a_closed_pipe_stops_neither_the_run_nor_its_save():
    stop = with_callback(SendSignal, name="SIGINT", at=192)
    command = [*TRAIN, "fit", "--config", write_config(), stop]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=ENVIRONMENT, **output) as process:
        process.stdout.close()
        assert process.wait(200) == 130
    assert saved_steps("job") == 192


def test_a_batch_script_starts_its_own_ranks():
    config = write_config(total_steps=128, trainer={"devices": 2})
    run_job(config, with_callback(DumpRank), variables=task(0))
    assert_same_weights(*(rank["weights"] for rank in dumps()))


def test_the_tasks_of_srun_are_one_job_and_may_differ_in_their_envs_and_folders():
    config = write_config(algorithm="DQN", total_steps=128)
    step = {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2, "MASTER_PORT": free_port()}

    def start(rank):
        own = (
            f"--model.replay.folder=disk-{rank}",
            f"--data.env_kwargs.max_episode_steps={9 + rank}",
        )
        return job(config, with_callback(DumpRank), *own, variables=step | task(rank))

    with start(0) as one, start(1) as other:
        assert (one.finish(), other.finish()) == (0, 0), one.output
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
    assert re.search(r"model\.gamma.*0\.99.*0\.5", first.output)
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
    death = with_callback(DieOnce)
    output = run_job(config, death, launcher=torchrun(*options, "--max-restarts=1"))
    (run,) = map(lit_rl.Run, Path("runs").iterdir())
    assert re.search(f"{run.dir.absolute()}.* 256 ", output)
    assert not says_inexact(output)
    assert [row["env_steps"] for row in run.metrics()] == [128, 256, 384, 512]
