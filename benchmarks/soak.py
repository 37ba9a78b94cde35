"""Kill a run with SIGKILL at random moments, and check that it ends as an unbroken one does.

Further arguments go to `fit`.
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import torch

import lit_rl
from benchmarks.processes import FIT, finish, start

# Saving after every batch makes it likely that a kill lands in the middle of a save.
SETTINGS = ["--config=ppo_mujoco", "--data.env=Hopper-v5", "--checkpoint_seconds=0", "--threads=1"]


def curve(run: lit_rl.Run) -> list[dict[str, float]]:
    timings = ("elapsed_s", "sps")
    return [{k: v for k, v in row.items() if k not in timings} for row in run.metrics()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--steps", type=int, default=300_000)
    parser.add_argument("--seed", type=int, default=0, help="of the moments to kill at")
    options, extra = parser.parse_known_args()
    rng, folder = random.Random(options.seed), Path(tempfile.mkdtemp(prefix="soak-"))
    unbroken, broken = lit_rl.Run(folder / "unbroken"), lit_rl.Run(folder / "broken")
    fit = [*FIT, *SETTINGS, f"--total_steps={options.steps}", *extra]
    started = time.monotonic()
    finish(start([*fit, f"--run_dir={unbroken.dir}"], folder), folder)
    training_seconds = unbroken.metrics()[-1]["elapsed_s"]
    startup_seconds = time.monotonic() - started - training_seconds
    broken.dir.mkdir()
    for kill in range(1, options.kills + 1):
        before = broken.metrics()[-1:]
        process = start([*fit, f"--run_dir={broken.dir}"], folder)
        if rng.random() < 0.2:  # during start-up and the resume itself
            time.sleep(rng.uniform(0.5, 1.2) * startup_seconds)
        else:
            while broken.metrics()[-1:] == before and process.poll() is None:
                time.sleep(0.05)
            time.sleep(rng.uniform(0, training_seconds / options.kills))
        if process.poll() is not None:
            sys.exit(f"The run ended by itself before kill {kill}: see {folder}")
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(f"Kill {kill} with {len(broken.metrics())} rows logged", flush=True)
    finish(start([*fit, f"--run_dir={broken.dir}"], folder), folder)
    if curve(broken) != curve(unbroken):
        sys.exit(f"The learning curves differ: see {folder}")
    for name in ("last_checkpoint", "best_checkpoint"):
        policies = [lit_rl.load(getattr(run, name)).state_dict() for run in (broken, unbroken)]
        torch.testing.assert_close(*policies, rtol=0, atol=0)
    print(
        f"After {options.kills} kills, all {len(curve(broken))} rows and both policies are equal."
    )


if __name__ == "__main__":
    main()
