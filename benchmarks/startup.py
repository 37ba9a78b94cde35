"""Time the wait for a first update, and for `evaluate`. Run it on an idle machine."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from statistics import median

from benchmarks.processes import ROOT

WARM = "Launch to the end of the first update, warm cache"
COLD = "What an empty compiler cache adds"
EVALUATE = "`evaluate`, whole command"
OURS, PEER = "lit_rl", "stable_baselines3"
_PROGRESS = re.compile(r"[\d,]+/[\d,]+ steps")  # the first such line follows the first update
_PEER_SCRIPT = """
from stable_baselines3 import PPO
PPO("MlpPolicy", "CartPole-v1").learn(1)
print("2,048/2,048 steps", flush=True)
"""


def seconds(arguments: Sequence[str], root: Path, cache: Path, *, to_first_update: bool) -> float:
    """Time Python with these arguments. All that torch compiles is kept in the folder `cache`."""
    # torch keeps its precompiled headers under TMPDIR, wherever the rest of its cache is.
    places = {"PYTHONPATH": root, "TMPDIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache / "inductor"}
    environment = os.environ | {name: str(path) for name, path in places.items()}
    command, output, started = [sys.executable, *arguments], "", time.perf_counter()
    with subprocess.Popen(
        command,
        cwd=cache,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        for line in process.stdout or ():
            output += line
            if to_first_update and _PROGRESS.match(line):
                elapsed = time.perf_counter() - started
                process.terminate()
                process.communicate()
                return elapsed
    if process.returncode or to_first_update:
        sys.exit(f"{command!r} failed:\n{output[-2000:]}")
    return time.perf_counter() - started


class Checkout:
    """It first trains a whole run, which fills its cache and is the one to evaluate."""

    def __init__(self, root: Path, scratch: str) -> None:
        self._root, self._scratch = root, scratch
        self._cache, self._script = self._new_folder(), str(root / "train.py")
        self._run = self._new_folder()
        seconds(self._fit(self._run), root, self._cache, to_first_update=False)

    def measure(self) -> dict[str, float]:
        warm, cold = (
            seconds(self._fit(self._new_folder()), self._root, cache, to_first_update=True)
            for cache in (self._cache, self._new_folder())
        )
        evaluate = [self._script, "evaluate", str(self._run)]
        played = seconds(evaluate, self._root, self._cache, to_first_update=False)
        return {WARM: warm, COLD: cold - warm, EVALUATE: played}

    def _fit(self, run: Path) -> list[str]:
        return [self._script, "fit", "--config", "ppo_default", f"--run_dir={run}"]

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch))


def report(results: dict[str, dict[str, list[float]]]) -> None:
    print("| Wait | Library | Seconds (each run) | Our time over this |")
    print("|---|---|---|---|")
    for wait, libraries in results.items():
        ours = median(libraries[OURS])
        for name, times in libraries.items():
            each = ", ".join(f"{x:.2f}" for x in times)
            print(
                f"| {wait} | {name} | {median(times):.2f} ({each}) | {ours / median(times):.2f} |"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--against", type=Path, help="another checkout, to time as a peer")
    options = parser.parse_args()
    if not find_spec(PEER):
        sys.exit("The peers are an extra: pip install '.[bench]'")
    roots = {OURS: ROOT}
    if other := options.against:
        roots[f"{OURS} at {other.resolve().name}"] = other.resolve()
    results: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as scratch:
        checkouts = {name: Checkout(root, scratch) for name, root in roots.items()}
        peer = ["-c", _PEER_SCRIPT], ROOT, Path(scratch)
        seconds(*peer, to_first_update=True)  # so that its files too have been read once
        for _ in range(options.repeats):
            for name, checkout in checkouts.items():
                for wait, elapsed in checkout.measure().items():
                    results[wait][name].append(elapsed)
            results[WARM][PEER].append(seconds(*peer, to_first_update=True))
    report(results)


if __name__ == "__main__":
    main()
