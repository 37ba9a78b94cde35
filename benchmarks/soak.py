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
    parser.add_argument("--steps", type=int, default=120_000)
    parser.add_argument("--seed", type=int, default=0, help="of the moments to kill at")
    options, extra = parser.parse_known_args()
    rng, folder = random.Random(options.seed), Path(tempfile.mkdtemp(prefix="soak-"))
    unbroken, broken = lit_rl.Run(folder / "unbroken"), lit_rl.Run(folder / "broken")
    fit = [*FIT, *SETTINGS, f"--total_steps={options.steps}", *extra]
    started = time.monotonic()
    finish(start([*fit, f"--run_dir={unbroken.dir}"], folder), folder)
    rows = unbroken.metrics()
    startup_seconds = time.monotonic() - started - rows[-1]["elapsed_s"]
    batch_seconds = 1 / max(row["sps"] for row in rows) * rows[0]["env_steps"]
    # Kills follow the rows and not the clock, so that the run can't finish before the last one.
    targets = sorted(rng.sample(range(1, len(rows) * 9 // 10), options.kills))
    broken.dir.mkdir()
    for kill, target in enumerate(targets, 1):
        before = broken.metrics()[-1:]
        process = start([*fit, f"--run_dir={broken.dir}"], folder)
        early = rng.random() < 0.2  # during start-up and the resume itself
        deadline = time.monotonic() + (rng.uniform(0.5, 1) * startup_seconds if early else 600)
        while process.poll() is None and time.monotonic() < deadline:
            if len(logged := broken.metrics()) >= target and logged[-1:] != before:
                time.sleep(rng.uniform(0, batch_seconds) * rng.choice([0.03, 1]))  # a save is next
                break
            time.sleep(0.01)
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
