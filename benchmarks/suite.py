"""How well one config learns tasks that other people wrote, given only the env and a budget.

A result is the share of the way from a trivial policy to a reference, counted up to 1.1. Each
reference was tuned for its task. It needs the `suite` extra. Further arguments go to `fit`, and
finished runs in the folder are reused.
"""

import argparse
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import lit_rl
from benchmarks.processes import FIT, finish, start


class Task(NamedTuple):
    env: str
    steps: int
    trivial: float
    reference: float

    def share(self, score: float) -> float:
        return min(1.1, max(0, (score - self.trivial) / (self.reference - self.trivial)))


# The references are from rl-baselines3-zoo's benchmark.md; for dm_control, from the results in
# nicklashansen/tdmpc2 at the same steps; and for POPGym, the highest possible.
TASKS = {
    "cartpole": Task("CartPole-v1", 100_000, 22, 500),
    "acrobot": Task("Acrobot-v1", 300_000, -500, -74),
    "pendulum": Task("Pendulum-v1", 100_000, -1200, -157),
    "car": Task("MountainCar-v0", 300_000, -200, -110),
    "car-continuous": Task("MountainCarContinuous-v0", 100_000, 0, 94),
    "lander": Task("LunarLander-v3", 500_000, -130, 242),
    "biped": Task("BipedalWalker-v3", 1_000_000, -90, 288),
    "swimmer": Task("Swimmer-v5", 1_000_000, 20, 346),
    "door-key": Task("minigrid:MiniGrid-DoorKey-5x5-v0", 100_000, 0, 0.964),
    "key-corridor": Task("minigrid:MiniGrid-KeyCorridorS3R1-v0", 500_000, 0, 0.949),
    "cheetah-run": Task("shimmy:dm_control/cheetah-run-v0", 500_000, 0, 595),
    "swing-up-sparse": Task("shimmy:dm_control/cartpole-swingup_sparse-v0", 500_000, 0, 845),
    "blind-cartpole": Task("popgym:popgym-PositionOnlyCartPoleEasy-v0", 300_000, 0.11, 1),
    "repeat-previous": Task("popgym:popgym-RepeatPreviousEasy-v0", 500_000, -0.5, 1),
}


def train(task: Task, seed: int, folder: Path, minutes: float | None, extra: list[str]) -> None:
    """Leaves the run and its wall time in the folder. With minutes, the compiler's cache is new."""
    if (folder / "seconds").exists():
        return
    keys = [f"--env={task.env}", f"--seed_everything={seed}", f"--run_dir={folder / 'run'}"]
    command = [*FIT, *keys, f"--total_steps={task.steps}", "--threads=1"]
    if minutes:
        cache = f"TORCHINDUCTOR_CACHE_DIR={folder / 'cache'}"
        command = ["env", cache, *FIT, *keys, f"--minutes={minutes}"]
    started = time.monotonic()
    finish(start([*command, *extra], folder), folder)
    (folder / "seconds").write_text(str(time.monotonic() - started))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[22, 23, 24])
    parser.add_argument("--minutes", type=float, help="for each run, in place of its steps")
    parser.add_argument("--folder", type=Path, default=Path("runs/suite"))
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    options, extra = parser.parse_known_args()
    os.environ.setdefault("MUJOCO_GL", "disabled")
    root, seeds, shares = options.folder.absolute(), options.seeds, []
    with ThreadPoolExecutor(options.jobs) as pool:
        cases = [(TASKS[x], seed, root / f"{x}-{seed}") for seed in seeds for x in options.tasks]
        for job in [pool.submit(train, *case, options.minutes, extra) for case in cases]:
            job.result()
    print(
        "| Task | Learner | Share | Each seed | Reference | Minutes, at most |\n" + "|---" * 6 + "|"
    )
    for name in options.tasks:
        task, folders = TASKS[name], [root / f"{name}-{seed}" for seed in seeds]
        runs = [lit_rl.Run(folder / "run") for folder in folders]
        scores = [
            lit_rl.evaluate(run.last_checkpoint, 30, seed=90210, max_steps=2000)["return_mean"]
            for run in runs
        ]
        shares.append(fmean(map(task.share, scores)))
        minutes = max(float((folder / "seconds").read_text()) for folder in folders) / 60
        learner = runs[0].config()["model"]["class_path"].split(".")[-1]
        each = " / ".join(f"{x:.3g}" for x in scores)
        print(
            f"| {name} | {learner} | {shares[-1]:.2f} | {each} | {task.reference} | {minutes:.2f} |"
        )
    print(f"The mean share is {fmean(shares):.2f}, and the lowest {min(shares):.2f}.")


if __name__ == "__main__":
    main()
