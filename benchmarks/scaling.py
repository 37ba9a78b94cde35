"""Speed of one rank and of two, with one thread each. Run it on an idle machine.

Two separate runs at once show what the machine allows, since its cores share caches and memory.
"""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks.processes import FIT, finish, start, steady_speed
from benchmarks.workloads import WORKLOADS, Workload
from lit_rl.policy.run_folder import Run

_SETUPS = {"one rank": (1, 1), "two ranks": (2, 1), "two separate runs": (1, 2)}


def measure(work: Workload, ranks: int, runs: int) -> float:
    steps = ranks * (work.warm_steps + work.timed_steps)
    keys = [f"--trainer.devices={ranks}", f"--total_steps={steps}", "--threads=1", "--run_dir=run"]
    with ExitStack() as stack:
        folders = [Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in range(runs)]
        started = [start([*FIT, *work.fit_arguments(), *keys], folder) for folder in folders]
        for process, folder in zip(started, folders, strict=True):
            finish(process, folder)
        return sum(steady_speed(Run(x / "run"), ranks * work.warm_steps) for x in folders)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = ["ppo-wide", "sac", "dqn-atari"]
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=usual)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print("| Workload | Set-up | Steps/s (each run) | Ratio |\n|---|---|---|---|")
    for name in options.workloads:
        work = WORKLOADS[name]
        turns = [[measure(work, *x) for x in _SETUPS.values()] for _ in range(options.repeats)]
        speeds = dict(zip(_SETUPS, zip(*turns, strict=True), strict=True))
        for setup, runs in speeds.items():
            each = ", ".join(f"{speed:.0f}" for speed in runs)
            ratio = median(runs) / median(speeds["one rank"])
            print(f"| {name} | {setup} | {median(runs):,.0f} ({each}) | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
