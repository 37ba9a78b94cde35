"""Time PPO on the batched example beside rsl_rl, and split our time into its parts."""

import argparse
import json
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import torch
from lightning import Callback

from benchmarks.processes import FIT, finish, start, steady_speed
from lit_rl.policy.run_folder import Run

BATCH = 4096 * 24
WARM_BATCHES = 3


class Split(Callback):
    """Writes the share of the time that the env and the network take. For the CPU only."""

    def on_train_start(self, trainer: Any, ppo: Any) -> None:
        self._seconds: Any = Counter()
        collector, network = trainer.datamodule.collector, ppo.policy.network
        self._time("env", collector.envs._inner, "step")
        for method in ("distribution", "forward", "value"):
            self._time("network", network, method)
        self._time("network", ppo.update, "steps")
        self._is_timing = False

    def on_train_batch_end(self, trainer: Any, ppo: Any, *_: Any) -> None:
        if ppo.env_steps == WARM_BATCHES * BATCH:
            self._seconds.clear()
            self._started = time.perf_counter()
        elif ppo.env_steps > WARM_BATCHES * BATCH:
            total = time.perf_counter() - self._started
            self._shares = {part: x / total for part, x in self._seconds.items()}

    def on_train_end(self, *_: Any) -> None:
        Path("shares.json").write_text(json.dumps(self._shares))

    def _time(self, part: str, owner: Any, method: str) -> None:
        function: Callable[..., Any] = getattr(owner, method)

        def timed(*arguments: Any) -> Any:
            if self._is_timing:
                return function(*arguments)
            self._is_timing, before = True, time.perf_counter()
            result = function(*arguments)
            self._is_timing = False
            self._seconds[part] += time.perf_counter() - before
            return result

        setattr(owner, method, timed)


def ours(folder: Path, batches: int, *flags: str) -> float:
    """Env steps a second, with logs and checkpoints on."""
    run, steps = Run(folder / "run"), (WARM_BATCHES + batches) * BATCH
    keys = "--config=ppo_batched", f"--total_steps={steps}", "--eval_every=0"
    finish(start([*FIT, *keys, f"--run_dir={run.dir}", *flags], folder), folder)
    return steady_speed(run, WARM_BATCHES * BATCH)


def rsl_rl(folder: Path, batches: int, device: str, hidden_sizes: str = "[64,64]") -> float:
    command = [sys.executable, "-m", "benchmarks.batched_peer", device, str(batches), hidden_sizes]
    finish(start(command, folder), folder)
    return float((folder / "stdout").read_text().splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=20, help="timed, of 98,304 steps each")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--hidden_sizes", default="[64,64]", help="the default is the config's")
    options = parser.parse_args()
    if not find_spec("rsl_rl"):
        sys.exit("The peer is missing: pip install --no-deps rsl-rl-lib GitPython gitdb smmap")
    batches, sizes = options.batches, options.hidden_sizes
    flags = "--trainer.accelerator=cpu", f"--model.hidden_sizes={sizes}"
    contestants: dict[str, Callable[[Path], float]] = {
        "lit_rl, compiled": lambda x: ours(x, batches, *flags, "--model.compile=true"),
        "lit_rl, eager": lambda x: ours(x, batches, *flags, "--model.compile=false"),
        "rsl_rl": lambda x: rsl_rl(x, batches, "cpu", sizes),
    }
    speeds: dict[str, list[float]] = {name: [] for name in contestants}
    for name, measure in [*contestants.items()] * options.repeats:
        with tempfile.TemporaryDirectory() as folder:
            speeds[name].append(measure(Path(folder)))
    print(f"With {torch.get_num_threads()} threads\n")
    print("| Library | Steps/s (each run) | Ratio to rsl_rl |\n|---|---|---|")
    for name, runs in speeds.items():
        each, ratio = ", ".join(f"{x:.0f}" for x in runs), median(runs) / median(speeds["rsl_rl"])
        print(f"| {name} | {median(runs):,.0f} ({each}) | {ratio:.2f} |")
    with tempfile.TemporaryDirectory() as folder:
        split = "--trainer.callbacks=benchmarks.batched.Split"
        ours(Path(folder), batches, *flags, "--model.compile=true", split)
        shares = json.loads(Path(folder, "shares.json").read_text())
    shares["the rest"] = 1 - sum(shares.values())
    print("\nOf the compiled run's time:", ", ".join(f"{k} {x:.1%}" for k, x in shares.items()))


if __name__ == "__main__":
    main()
