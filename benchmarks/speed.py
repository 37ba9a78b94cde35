"""Time our `fit` and the peers in turn on each workload. Run it on an idle machine."""

import argparse
import json
import sys
import tempfile
import time
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.processes import ROOT, finish, start, steady_speed
from benchmarks.workloads import VARIANTS, WORKLOADS, Workload
from lit_rl.policy.run_folder import Run
from lit_rl.utils.processes.cores import own_cores

_LIMIT = "the limit: our graphs in a thin loop"


class Measurement(NamedTuple):
    speed: float
    first_batch_seconds: float
    peak_gb: float


def measure_ours(work: Workload, folder: Path, root: Path = ROOT) -> Measurement:
    run, started = Run(folder / "run"), time.time()
    fit = [sys.executable, str(root / "train.py"), "fit", *work.fit_arguments()]
    process = start([*fit, f"--run_dir={run.dir}"], folder, root)
    peak = finish(process, folder)
    rows = run.metrics()
    first_batch_at = run.metrics_file.stat().st_mtime - rows[-1]["elapsed_s"] + rows[0]["elapsed_s"]
    return Measurement(steady_speed(run, work.warm_steps), first_batch_at - started, peak)


def measure_peer(workload: str, library: str, threads: int, folder: Path) -> Measurement:
    script = {"rltools": "rltools_peer", _LIMIT: "thin_loop"}.get(library, "peer")
    command = [sys.executable, "-m", f"benchmarks.{script}", workload, library, str(threads)]
    started = time.time()
    peak = finish(start(command, folder), folder)
    result = json.loads((folder / "stdout").read_text().splitlines()[-1])
    return Measurement(result["speed"], result["first_batch_at"] - started, peak)


def report(workload: str, results: dict[str, list[Measurement]]) -> None:
    ours = median(item.speed for item in results["lit_rl"])
    for name, runs in results.items():
        speed, first_batch, peak = map(median, zip(*runs, strict=True))
        each = ", ".join(f"{item.speed:.0f}" for item in runs)
        cells = f"{speed:,.0f} ({each}) | {ours / speed:.2f} | {first_batch:.1f} | {peak:.2f}"
        print(f"| {workload} | {name} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--variants", action="store_true", help="also time other settings of ours")
    parser.add_argument("--against", type=Path, help="another checkout, to time as a peer")
    parser.add_argument(
        "--peers", nargs="*", help="their modules; by default all that are installed"
    )
    options = parser.parse_args()
    if not find_spec("stable_baselines3"):
        sys.exit("The peers are an extra: pip install '.[bench]'")
    cores = own_cores()
    counts = [n for n in sorted({1, 2, 4, 8, cores}) if n <= cores]
    print("| Workload | Library | Steps/s (each run) | Our ratio | First batch, s | Peak GB |")
    print("|---|---|---|---|---|---|")
    for workload in options.workloads:
        work, results = WORKLOADS[workload], defaultdict(list)
        on_torch = [n for n in counts if n in work.torch_threads] or counts
        tried = {"sbx": [cores], "rltools": counts}  # JAX chooses its own threads
        wanted = [x for x in work.peers if options.peers is None or x in options.peers]
        peers = [(x, n) for x in filter(find_spec, wanted) for n in tried.get(x, on_torch)]
        peers += [(_LIMIT, 1)] * work.has_thin_loop
        for _ in range(options.repeats):
            with tempfile.TemporaryDirectory() as folder:
                results["lit_rl"].append(measure_ours(work, Path(folder)))
                if other := options.against:
                    result = measure_ours(work, Path(folder, "other"), other.resolve())
                    results[f"lit_rl at {other.name}"].append(result)
                for name, variant in VARIANTS.get(workload, {}).items() if options.variants else ():
                    results[f"lit_rl, {name}"].append(measure_ours(variant, Path(folder, name)))
                for library, threads in peers:
                    result = measure_peer(workload, library, threads, Path(folder))
                    results[f"{library}, threads: {threads}"].append(result)
        report(workload, results)


if __name__ == "__main__":
    main()
