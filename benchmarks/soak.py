"""Break runs in every way at random moments, and check that they end as unbroken ones do.

Further arguments go to `fit`, so `--setups ppo --config=mine.yaml` tries an algorithm of yours.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from lightning import Callback

import lit_rl
from benchmarks.flaky import CRASHES
from benchmarks.processes import FIT, ROOT

_COMMON = (
    "--run_dir=run --threads=1 --checkpoint_seconds=0.3 --eval_episodes=2 --eval_max_steps=200 "
    "--model.compile=true --data.env=benchmarks.flaky:CrashOnRequest --data.num_envs=4 "
    "--trainer.callbacks=benchmarks.soak.Heartbeat"
)
_PPO = "--config=ppo_mujoco --data.env_kwargs.id=Hopper-v5 --model.rollout_steps=64"
_DQN = (
    "--config=dqn_default --data.env_kwargs.id=CartPole-v1 --model.buffer_size=10000 "
    "--model.replay.prioritized=true --model.replay.n_step=3"
)
_SAC = (
    "--config=sac_mujoco --data.env_kwargs.id=Hopper-v5 --model.hidden_sizes=[64,64] "
    "--model.batch_size=64 --model.learning_starts=500 --model.rollout_steps=2"
)
_CARTPOLE = "--data.env_kwargs.id=CartPole-v1 --model.network.memory=gru"
_DISTILL = f"--config=distill_default {_CARTPOLE} --model.teacher=benchmarks.soak:lean"
_SAC_MEMORY = (
    f"--config=sac_default {_CARTPOLE} --model.hidden_sizes=[64,64] --model.batch_size=64 "
    "--model.learning_starts=500 --model.rollout_steps=8 --model.network.sequence_length=4"
)
_PPO_EXTRAS = (
    "--config=ppo_mujoco --data.env_kwargs.id=Walker2d-v5 --model.constraints.x_velocity=20 "
    "--model.mirror=benchmarks.symmetry:swap_legs --model.exploration.bonus=1 "
    "--model.exploration.max_hold=8"
)
_RANKS = "--trainer.devices=2"
SETUPS = {
    "ppo": f"{_PPO} --total_steps=150000 --eval_every=20000",
    "dqn": f"{_DQN} --total_steps=80000 --eval_every=10000",
    "sac": f"{_SAC} --total_steps=24000 --eval_every=4000",
    "distill": f"{_DISTILL} --total_steps=100000 --eval_every=20000",
    "sac-memory": f"{_SAC_MEMORY} --total_steps=16000 --eval_every=4000",
    "ppo-extras": f"{_PPO_EXTRAS} --total_steps=80000 --eval_every=20000",
    "ppo-workers": f"{_PPO} --total_steps=60000 --eval_every=20000 --data.backend=workers",
    "ppo-ranks": f"{_PPO} {_RANKS} --total_steps=80000 --eval_every=20000",
    "dqn-ranks": f"{_DQN} {_RANKS} --total_steps=20000 --eval_every=5000",
    "sac-ranks": f"{_SAC} {_RANKS} --total_steps=10000 --eval_every=2000",
}
# Each with its share of the faults. One in a compiler costs a compilation, and so is rarer.
FAULTS = {"SIGKILL": 3, "SIGTERM": 2, "SIGHUP": 2, "pipe": 2, "crash": 4, "start": 1, "compiler": 1}


def lean(observation: Any) -> int:
    """CartPole's teacher."""
    return int(observation[2] + 0.5 * observation[3] > 0)


class Heartbeat(Callback):
    """Says that this launch is training, and so has replayed the episodes that it resumes."""

    _batches = 0

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        self._batches += 1
        if self._batches == 2 and trainer.is_global_zero:
            Path("training").touch()


class Job:
    """One launch of `fit` in a folder, with its output through a pipe."""

    def __init__(self, arguments: list[str], folder: Path) -> None:
        self.folder, self.run = folder, lit_rl.Run(folder / "run")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "training").unlink(missing_ok=True)
        variables = {"PYTHONPATH": str(ROOT), "TORCHINDUCTOR_CACHE_DIR": str(folder / "cache")}
        with (folder / "log").open("ab") as log:
            self.reader = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=log)
        assert self.reader.stdin is not None
        with self.reader.stdin as pipe:
            self.process = subprocess.Popen(
                [*FIT, *arguments],
                cwd=folder,
                env=os.environ | variables | {"GLOO_SOCKET_IFNAME": "lo"},
                stdout=pipe,
                stderr=pipe,
                process_group=0,
                preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # even under nohup
            )

    def wait_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            if self.process.poll() is not None:
                sys.exit(f"The run ended before its fault: see {self.folder}")
            time.sleep(0.01)

    def is_running(self, *programs: str) -> bool:
        with suppress(psutil.Error):
            children = psutil.Process(self.process.pid).children(recursive=True)
            return any(child.name() in programs for child in children)
        return False

    def signal(self, name: str) -> None:
        os.killpg(self.process.pid, getattr(signal, name))

    def expect(self, *statuses: int) -> None:
        if (status := self.process.wait(600)) not in statuses:
            sys.exit(f"The status was {status}, and not one of {statuses}: see {self.folder}")
        self.reader.wait()

    def expect_saved(self, *statuses: int) -> None:
        self.expect(*statuses)
        saved, rows = torch.load(self.run.last_checkpoint)["env_steps"], self.run.metrics()
        if rows and saved < rows[-1]["env_steps"]:
            sys.exit(f"The last whole batch was not saved: see {self.folder}")


def inflict(
    fault: str, arguments: list[str], folder: Path, rng: random.Random, pause: float
) -> None:
    """Launch the run, and end it by this fault. `pause` is the mean time that it trains first."""
    if fault == "compiler":
        for library in folder.glob("cache/*/*.so"):
            library.unlink()
    job = Job(arguments, folder)
    if fault == "compiler":
        programs = rng.choice([["cc1plus"], ["ld", "collect2"]])
        job.wait_until(lambda: job.is_running(*programs) and any(folder.glob("run/config.yaml")))
    elif fault == "start":
        time.sleep(rng.uniform(2, 6))
    else:
        job.wait_until((folder / "training").exists)
        if fault == "pipe":
            job.reader.kill()
        time.sleep(rng.uniform(0, 2 * pause))
    if fault == "crash":
        # An env that ends its own process takes the trainer with it, unless it is in a worker.
        ways = CRASHES if "--data.backend=workers" in arguments else CRASHES[:-1]
        (request := folder / "request").write_text(rng.choice(ways))
        request.rename(folder / f"crash-{rng.randrange(8 if _RANKS in arguments else 4)}")
        job.expect_saved(1, 2)
    elif fault in ("SIGTERM", "SIGHUP", "pipe"):
        job.signal("SIGINT" if fault == "pipe" else fault)  # as Ctrl-C on `fit | tee` does
        job.expect_saved(130 if fault == "pipe" else 143)
    else:
        job.signal("SIGKILL")
        job.expect(-signal.SIGKILL)


def check_same(run: lit_rl.Run, reference: lit_rl.Run) -> None:
    timings = ("elapsed_s", "sps")
    curves = [
        [{k: x for k, x in row.items() if k not in timings} for row in each.metrics()]
        for each in (run, reference)
    ]
    if curves[0] != curves[1]:
        sys.exit(f"The learning curves of {run.dir} and {reference.dir} differ")
    for name in ("last_checkpoint", "best_checkpoint"):
        policies = [lit_rl.load(getattr(each, name)).state_dict() for each in (run, reference)]
        torch.testing.assert_close(*policies, rtol=0, atol=0)


def soak(name: str, extra: list[str], count: int, rng: random.Random, root: Path) -> None:
    arguments, folder = [*SETUPS[name].split(), *_COMMON.split(), *extra], root / name / "broken"
    (unbroken := Job(arguments, root / name / "unbroken")).expect(0)
    rows = unbroken.run.metrics()
    pause = (rows[-1]["elapsed_s"] - rows[0]["elapsed_s"]) / count / 4  # so that it ends last
    cycle = list(Counter(FAULTS).elements())
    faults = [x for _ in range(0, count, len(cycle)) for x in rng.sample(cycle, len(cycle))][:count]
    for number, fault in enumerate(faults, 1):
        print(f"{name}: fault {number}, {fault}", file=sys.stderr, flush=True)
        inflict(fault, arguments, folder, rng, pause)
    (broken := Job(arguments, folder)).expect(0)
    check_same(broken.run, unbroken.run)
    tally = ", ".join(f"{faults.count(fault)} {fault}" for fault in FAULTS)
    print(f"{name}: all {len(rows)} rows and both policies are equal after {tally}.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--faults", type=int, default=30, help="for each set-up")
    parser.add_argument("--seed", type=int, default=0, help="of the faults and their moments")
    options, extra = parser.parse_known_args()
    root = Path(tempfile.mkdtemp(prefix="soak-"))
    for name in options.setups:
        soak(name, extra, options.faults, random.Random(f"{name} {options.seed}"), root)


if __name__ == "__main__":
    main()
