"""Check and time everything that uses a GPU, beside the peers that are installed.

The checks are tests/device, which run side by side. The timings then have the machine alone.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks import batched
from benchmarks.processes import FIT, ROOT, finish, start, steady_speed
from benchmarks.workloads import WORKLOADS
from lit_rl.policy.run_folder import Run
from lit_rl.utils.processes.cores import own_cores

Measure = Callable[[Path], float]
_BATCHES = {"cuda": 60, "cpu": 10}
_SECONDS_A_TIMING = 45  # none starts with less left
_EAGER, _GRAPHS = "--model.compile=false", "--model.compile=cuda_graphs"


def checks_pass() -> bool:
    command = [sys.executable, "-m", "pytest", "--quiet", "--tb=short", "--all", "tests/device"]
    workers = ["--numprocesses", str(min(own_cores(), 8))] if find_spec("xdist") else []
    return subprocess.run([*command, *workers], cwd=ROOT).returncode == 0


def with_cpu_envs(workload: str, *flags: str, folder: Path) -> float:
    work, run = WORKLOADS[workload], Run(folder / "run")
    finish(start([*FIT, *work.fit_arguments(), *flags, f"--run_dir={run.dir}"], folder), folder)
    return steady_speed(run, work.warm_steps)


def stable_baselines3(workload: str, device: str, folder: Path) -> float:
    command = [sys.executable, "-m", "benchmarks.peer", workload, "stable_baselines3", "1", device]
    finish(start(command, folder), folder)
    return json.loads((folder / "stdout").read_text().splitlines()[-1])["speed"]


def timings(device: str) -> Iterator[tuple[str, str, Measure]]:
    """The most telling first, since time may run out."""
    there, batches = f"--trainer.accelerator={device}", _BATCHES[device]

    def hover(*flags: str) -> Measure:
        return lambda folder: batched.ours(folder, batches, there, *flags)

    def sac(*flags: str) -> Measure:
        return lambda folder: with_cpu_envs("sac", there, *flags, folder=folder)

    yield "batched PPO", "eager", hover(_EAGER)
    if find_spec("rsl_rl"):
        yield "batched PPO", "rsl_rl", lambda folder: batched.rsl_rl(folder, batches, device)
    yield "batched PPO", "CUDA graphs", hover(_GRAPHS)
    yield "SAC, CPU env", "eager", sac(_EAGER)
    if find_spec("stable_baselines3"):
        yield "SAC, CPU env", "Stable-Baselines3", partial(stable_baselines3, "sac", device)
    on_device = "--model.replay.on_device=true"
    yield "SAC, CPU env", "CUDA graphs, replay on the device", sac(_GRAPHS, on_device)
    yield "batched PPO", "CUDA graphs, bf16", hover(_GRAPHS, "--trainer.precision=bf16-mixed")
    if device == "cuda":
        yield "batched PPO", "CUDA graphs, fp16", hover(_GRAPHS, "--trainer.precision=16-mixed")
    yield "batched PPO", "compiled", hover("--model.compile=true")


def outcome(measure: Measure) -> tuple[bool, str]:
    with tempfile.TemporaryDirectory() as folder:
        try:
            speed = measure(Path(folder))
        except SystemExit as failure:
            print(failure, file=sys.stderr)
            return False, "failed"
        said = Path(folder, "stderr").read_text() + Path(folder, "stdout").read_text()
    # A run whose graph can't be built goes on without it, and its time would mislead.
    if "compiling failed" in said:
        print(said, file=sys.stderr)
        return False, "did not compile"
    return True, f"{speed:,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses")
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--timings_only", action="store_true")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("There is no CUDA device. To try the command itself, add --device cpu.")
    deadline = time.monotonic() + 60 * options.minutes
    passed = options.timings_only or checks_pass()
    name = torch.cuda.get_device_name() if options.device == "cuda" else "The CPU"
    print(f"\n{name}, torch {torch.__version__}\n\n| Workload | How | Steps/s |\n|---|---|---|")
    for workload, how, measure in timings(options.device):
        has_time = time.monotonic() + _SECONDS_A_TIMING < deadline
        worked, result = outcome(measure) if has_time else (True, "not run: raise --minutes")
        passed &= worked
        print(f"| {workload} | {how} | {result} |", flush=True)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
