"""Wall time from launch to a training return of 3,000 on HalfCheetah-v5. Use an idle machine."""

import argparse
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.processes import FIT, start
from lit_rl.policy.metrics_file import read_metrics

GOAL = 3000
# Stable-Baselines3 lacks the settings that are turned off here, and scales rewards instead.
_AS_THE_PEER = [
    "--model.critic_lr=null",
    "--model.objective.bounds_coef=null",
    "--model.network.critic_activation=tanh",
    "--model.network.layer_norm=false",
    "--model.normalize.min_std=0",
    "--model.advantages.recompute=false",
    "--model.normalize.value_targets=false",
    "--model.normalize.rewards=true",
]


class Result(NamedTuple):
    seconds: float  # infinite if the budget ended first
    steps: float
    first_batch_seconds: float


def race(command: Sequence[str], folder: Path, cold: bool) -> Result:
    """Watch the `run/metrics.csv` that the command writes."""
    cache = ["env", f"TORCHINDUCTOR_CACHE_DIR={folder / 'cache'}"] if cold else []
    started, first_batch = time.perf_counter(), 0.0
    process = start([*cache, *command], folder)
    try:
        while process.poll() is None:
            time.sleep(0.25)
            rows = read_metrics(folder / "run/metrics.csv")[1]
            seconds = time.perf_counter() - started
            first_batch = first_batch or seconds * bool(rows)
            if reached := [row for row in rows if row.get("return_mean", 0) >= GOAL]:
                return Result(seconds, reached[0]["env_steps"], first_batch)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    if process.returncode:
        sys.exit(f"{command} failed:\n{(folder / 'stderr').read_text()[-2000:]}")
    return Result(float("inf"), float("inf"), first_batch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    ours = [*FIT, "--config=ppo_mujoco", "--eval_every=0", "--run_dir=run", "--seed_everything"]
    contestants = {
        "lit_rl, as shipped, cold cache": ours,
        "lit_rl, as shipped": ours,
        "lit_rl, as the peer": [*ours[:-1], *_AS_THE_PEER, ours[-1]],
        "Stable-Baselines3": [sys.executable, "-m", "benchmarks.race_peer"],
    }
    results: dict[str, list[Result]] = {name: [] for name in contestants}
    for seed in parser.parse_args().seeds:
        for name, command in contestants.items():
            with tempfile.TemporaryDirectory() as folder:
                results[name].append(race([*command, str(seed)], Path(folder), "cold" in name))
    print("| Library | Seconds (each seed) | Thousands of steps | First batch, s |")
    print("|---|---|---|---|")
    for name, runs in results.items():
        seconds, steps, first_batch = zip(*runs, strict=True)
        times = f"{median(seconds):.0f} ({', '.join(f'{x:.0f}' for x in seconds)})"
        counts = ", ".join(f"{x / 1000:.0f}" for x in steps)
        print(f"| {name} | {times} | {counts} | {median(first_batch):.1f} |")


if __name__ == "__main__":
    main()
