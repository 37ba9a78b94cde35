"""The commands of docs/decisions.md as written, on several seeds, and the time to read a log."""

import argparse
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.processes import ROOT
from lit_rl.data.datasets.episodes import Dataset


def commands(seed: int) -> str:
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/decisions.md").read_text(), re.S)
    script = "".join(blocks).replace("lit-rl fit", f"lit-rl fit --seed_everything {seed}")
    script = script.replace("lit-rl", f"{sys.executable} {ROOT / 'train.py'}")
    return script.replace(" lit_rl/", f" {ROOT}/lit_rl/").replace(
        "steps.csv", "steps.csv --json >result.json"
    )


def follow(script: str, folder: Path) -> list[dict]:
    """Return the comparison of the rule, the clone and the agent."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "output").open("w") as output:
        subprocess.run(["sh", "-ec", script], cwd=folder, stdout=output, stderr=output, check=True)
    return json.loads((folder / "result.json").read_text())


def time_a_log(folder: Path, rows: int = 1_000_000) -> None:
    numbers = np.random.default_rng(0).normal(size=(rows, 13)).round(5)
    names = [*(f"obs_{x}" for x in range(10)), "action_0", "action_1", "reward"]
    frame = pd.DataFrame(numbers, columns=names).assign(episode=np.arange(rows) // 100)
    frame.to_csv(folder / "log.csv", index=False)
    frame.to_parquet(folder / "log.parquet")
    for name in ("log.csv", "log.parquet"):
        started = time.perf_counter()
        Dataset("data.dataset", folder / name, None)
        print(f"{rows:,} rows of {name} are read in {time.perf_counter() - started:.1f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="*", type=int, default=[11, 12, 13])
    parser.add_argument("--folder", type=Path, default=Path("runs/decision"))
    options = parser.parse_args()
    for seed in options.seeds:
        for x in follow(commands(seed), options.folder / str(seed)):
            print(
                f"| {seed} | {x['player']} | {x['return_mean']:.1f} | {x['difference']:.2f} "
                f"({x['low']:.2f} to {x['high']:.2f}) | {x['info_sum']['overload']['mean']:.2f} |"
            )
    time_a_log(options.folder)


if __name__ == "__main__":
    main()
