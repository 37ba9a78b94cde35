"""Speed of one rank and of two on ppo-wide, with one thread each. Run it on an idle machine."""

import tempfile
from pathlib import Path
from statistics import median

from benchmarks.processes import FIT, finish, start, steady_speed
from benchmarks.workloads import WORKLOADS
from lit_rl.runs.folder import Run


def measure(ranks: int) -> float:
    work = WORKLOADS["ppo-wide"]
    steps = ranks * (work.warm_steps + work.timed_steps)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        keys = [f"--trainer.devices={ranks}", f"--total_steps={steps}", "--threads=1"]
        finish(start([*FIT, *work.fit_arguments(), *keys, "--run_dir=run"], folder), folder)
        return steady_speed(Run(folder / "run"), ranks * work.warm_steps)


def main() -> None:
    one, two = zip(*[(measure(1), measure(2)) for _ in range(3)], strict=True)
    for name, speeds in (("One rank", one), ("Two ranks", two)):
        print(f"{name}: {median(speeds):,.0f} ({', '.join(f'{x:.0f}' for x in speeds)})")
    print(f"Ratio: {median(two) / median(one):.2f}")


if __name__ == "__main__":
    main()
