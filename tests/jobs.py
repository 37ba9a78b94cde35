"""Real training processes, and callbacks that do things to them from the inside."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from lightning import Callback

import lit_rl
from lit_rl.optim.compilation import kernels
from tests.helpers import ENVIRONMENT, TRAIN
from tests.warm import WarmProcess

COLD_LAUNCHERS = "TESTS_START_LAUNCHERS_COLD"
NO_JOBS = "TESTS_SKIP_JOBS"
EVERY_STATE = {
    "PPO": {"minibatch_size": 32, "epochs": 2, "normalize": {"rewards": True}},
    "DQN": {
        "buffer_size": 500,
        "batch_size": 16,
        "learning_starts": 100,
        "updates_per_step": 0.04,
        "epsilon_steps": 1200,
        "replay": {"n_step": 3, "prioritized": True},
        "target": {"every_updates": 7},
    },
    "SAC": {
        "buffer_size": 500,
        "batch_size": 16,
        "learning_starts": 100,
        "updates_per_step": 0.04,
        "replay": {"n_step": 2, "prioritized": True},
    },
    "TD7": {
        "buffer_size": 500,
        "batch_size": 16,
        "learning_starts": 100,
        "updates_per_step": 0.04,
        "replay": {"max_priority_every": 3},
        "target": {"every_updates": 3},
    },
}


def write_config(
    name="job", *, algorithm="PPO", env="CartPole-v1", model=None, data=None, trainer=None, **keys
):
    """A small job that uses every piece of state. Its run folder is `name`."""
    class_path = algorithm if "." in algorithm else f"lit_rl.{algorithm}"
    settings = EVERY_STATE.get(algorithm, {}) | {
        "rollout_steps": 16,
        "hidden_sizes": [16],
        "compile": False,
        "optimizer": {"warmup_steps": 200, "final_lr_factor": 0.1},
    }
    config = {
        "run_dir": name,
        "total_steps": 1536,
        "eval_every": 300,
        "eval_episodes": 3,
        "eval_max_steps": 50,
        "checkpoint_every": 256,
        "threads": 1,
        "model": {"class_path": class_path, "init_args": settings | (model or {})},
        "data": {"env": env, "num_envs": 4} | (data or {}),
        "trainer": {"accelerator": "cpu"} | (trainer or {}),
    }
    Path(f"{name}.yaml").write_text(yaml.safe_dump(config | keys))
    return f"{name}.yaml"


def with_callback(kind, **arguments):
    entry = {"class_path": f"{kind.__module__}.{kind.__name__}", "init_args": arguments}
    return f"--trainer.callbacks+={yaml.safe_dump(entry, default_flow_style=True, width=999)}"


def helper_processes():
    """This process's env workers and evaluators, and any child that has not been reaped."""
    children = psutil.Process().children()
    return [
        x
        for x in children
        if x.status() == "zombie" or "lit_rl.utils.processes.serve" in x.cmdline()
    ]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(*options):
    return [sys.executable, "-m", "torch.distributed.run", *map(str, options), TRAIN[1]]


class Job:
    def __init__(self, process, log):
        self.process, self._log, self._seen = process, log, {}

    @property
    def output(self):
        return self._log.read_text()

    def wait_for(self, condition, seconds=200):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, self.output
            self.descendants()
            time.sleep(0.05)

    def wait_for_rows(self, run, rows=2):
        self.wait_for(lambda: run.dir.exists() or self.process.poll() is not None)
        self.wait_for(lambda: len(run.metrics()) >= rows or self.process.poll() is not None)
        assert self.process.poll() is None, self.output

    def descendants(self):
        """Every process that this job has been seen to start."""
        with suppress(psutil.NoSuchProcess):
            if self.process.returncode is None:
                found = psutil.Process(self.process.pid).children(recursive=True)
                self._seen |= {child.pid: child for child in found}
        return list(self._seen.values())

    def survivors(self):
        alive = []
        for child in self.descendants():
            with suppress(psutil.NoSuchProcess):
                if child.is_running() and child.status() != psutil.STATUS_ZOMBIE:
                    alive.append(child)
        return alive

    def finish(self, seconds=200):
        """The exit status, once the job and all that it started have gone."""
        self.wait_for(lambda: self.process.poll() is not None and not self.survivors(), seconds)
        return self.process.returncode


def job(config, *arguments, launcher=TRAIN, **options):
    command = [*launcher, "fit", "--config", str(Path(config).absolute()), *arguments]
    return launch(command, **options)


@contextmanager
def launch(command, cwd=".", variables=None, ranks=1, warm=False, **popen):
    """Start a real process, warm where possible. With --all, those that start others are cold.

    A script is cold, unless it has several `ranks` or is said to work `warm`.
    """
    if os.getenv(NO_JOBS):
        pytest.skip("it launches a job")
    starts_others = warm or command[:2] == TRAIN or "torch.distributed.run" in command
    is_fit = command[:3] == [*TRAIN, "fit"] or ranks > 1
    is_warm = is_fit or (starts_others and not os.getenv(COLD_LAUNCHERS))
    log = Path(f"{time.monotonic_ns()}.log")
    environment = ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
    environment |= {name: str(value) for name, value in (variables or {}).items()}
    with log.open("a") as file:
        if is_warm and not popen:
            process = WarmProcess(command, environment, cwd, log, ranks=ranks)
        else:
            popen |= {"stdout": file, "stderr": file, "process_group": 0}
            process = subprocess.Popen(command, env=environment, cwd=cwd, **popen)
    running = Job(process, log)
    try:
        yield running
    finally:
        for leftover in [*running.survivors(), process]:
            with suppress(psutil.NoSuchProcess):
                leftover.kill()
        process.wait()


def run_job(config, *arguments, status=0, cold=False, **options):
    """A job that runs to its end. Its further ranks start warm too, unless a flag sets them.

    A warm rank shares the first one's hash seed and skips the interpreter's shutdown. Pass `cold`
    where either could hide a fault.
    """
    settings = yaml.safe_load(Path(config).read_text()) if Path(config).exists() else {}
    ranks = (
        1 if cold or "devices" in str(arguments) else settings.get("trainer", {}).get("devices", 1)
    )
    with job(config, *arguments, ranks=ranks, **options) as running:
        assert running.finish() == status, running.output
        return running.output


def interrupted(config, at, **overrides):
    with pytest.raises(KeyboardInterrupt):
        lit_rl.train(config, trainer={"callbacks": [SendSignal("SIGINT", at)]}, **overrides)


class SendSignal(Callback):
    """Signals one rank's own process, after the update that reaches `at` env steps."""

    def __init__(self, name: str, at: int, rank: int = 0):
        self.name, self.at, self.rank = name, at, rank

    def on_train_batch_end(self, trainer, pl_module, *_):
        if pl_module.env_steps == self.at and trainer.global_rank == self.rank:
            os.kill(os.getpid(), getattr(signal, self.name))


class WithoutInductor(Callback):
    """Each graph is traced as ever, and then run as it is."""

    def setup(self, trainer, pl_module, stage):
        torch._inductor.compile = lambda graph, *_: graph
        kernels.suit = lambda device: False


class NoteGpus(Callback):
    def on_train_start(self, trainer, pl_module):
        Path(trainer.log_dir, "gpus").write_text(os.environ["CUDA_VISIBLE_DEVICES"])


class DumpRank(Callback):
    """Leaves each rank's batches and final policy in `rank-N.pt`."""

    def __init__(self):
        self.batches = []

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.batches.append(batch.to_dict())

    def on_train_end(self, trainer, pl_module):
        found = {"weights": pl_module.policy.state_dict(), "batches": self.batches}
        torch.save(found, f"rank-{trainer.global_rank}.pt")


def dumps(*folders):
    folders = folders or (".", ".")
    return [torch.load(Path(folder, f"rank-{rank}.pt")) for rank, folder in enumerate(folders)]
