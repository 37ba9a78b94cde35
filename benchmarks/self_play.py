"""Time self-play on dou dizhu against training on random players. Use an idle machine."""

import argparse
import tempfile
from pathlib import Path
from statistics import median

import lit_rl
from benchmarks.processes import FIT, finish, start, steady_speed

_POOL = ["--trainer.callbacks=lit_rl.SelfPlay", "--trainer.callbacks.every=20000"]
_ALL_SEATS = "--data.env=lit_rl.tasks:OpenSpielAgents"
SETUPS = {
    "One seat, against random players": [],
    "All seats, one policy": [_ALL_SEATS],
    "All seats, with a pool": [_ALL_SEATS, *_POOL],
}
_WARM_STEPS, _TOTAL_STEPS = 40_000, 120_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    common = "--config=ppo_cards --eval_every=0 --model.compile=true --threads=1 --run_dir=run"
    speeds: dict[str, list[float]] = {name: [] for name in SETUPS}
    for _ in range(parser.parse_args().repeats):
        for name, flags in SETUPS.items():
            with tempfile.TemporaryDirectory() as scratch:
                command = [*FIT, *common.split(), f"--total_steps={_TOTAL_STEPS}", *flags]
                finish(start(command, Path(scratch)), Path(scratch))
                speeds[name].append(steady_speed(lit_rl.Run(Path(scratch, "run")), _WARM_STEPS))
    print("| Set-up | Steps/s (each run) | Ratio |\n|---|---|---|")
    base = median(next(iter(speeds.values())))
    for name, runs in speeds.items():
        each = ", ".join(f"{x:.0f}" for x in runs)
        print(f"| {name} | {median(runs):,.0f} ({each}) | {median(runs) / base:.2f} |")


if __name__ == "__main__":
    main()
