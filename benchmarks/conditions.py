"""What a user's own code, and a busy machine, do to the speed of default settings."""

import argparse
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from torch import Tensor, nn

import lit_rl
from benchmarks.speed import measure_ours
from benchmarks.workloads import WORKLOADS, Workload

_HERE = "benchmarks.conditions"
_STEPS_THAT_REPAY_COMPILING = 61_440


class OwnLoss(lit_rl.PPO):
    def loss(self, minibatch: Any) -> dict[str, Tensor]:
        return super().loss(minibatch)


class OwnEncoder(nn.Module):
    def __init__(self, space: Any) -> None:
        super().__init__()

    def forward(self, x: Tensor) -> Tensor:
        return x


class OwnNetwork(lit_rl.Network):
    def __init__(self, spec: lit_rl.NetworkSpec) -> None:
        super().__init__()
        self.actor, self.critic = self._mlp(spec, spec.outputs), self._mlp(spec, 1)

    @staticmethod
    def _mlp(spec: lit_rl.NetworkSpec, outputs: int) -> nn.Module:
        encoder, (first, second) = spec.encoder(), spec.hidden_sizes
        hidden = nn.Linear(encoder.width, first), nn.Tanh(), nn.Linear(first, second), nn.Tanh()
        return nn.Sequential(encoder, *hidden, nn.Linear(second, outputs))


def compare(title: str, variants: dict[str, Workload], repeats: int) -> None:
    """Against the first of them."""
    speeds = defaultdict(list)
    for _ in range(repeats):
        for name, work in variants.items():
            with tempfile.TemporaryDirectory() as folder:
                speeds[name].append(measure_ours(work, Path(folder)).speed)
    first = median(next(iter(speeds.values())))
    for name, runs in speeds.items():
        each = ", ".join(f"{speed:.0f}" for speed in runs)
        cells = f"{median(runs):,.0f} ({each}) | {median(runs) / first:.2f}"
        print(f"| {title} | {name} | {cells} |", flush=True)


def own_code(repeats: int) -> None:
    usual = WORKLOADS["ppo-small"].with_keys({"model.compile": "auto"})
    usual = replace(usual, timed_steps=_STEPS_THAT_REPAY_COMPILING)
    variants = {
        "built in": usual,
        "own loss": usual.with_keys({"model": f"{_HERE}.OwnLoss"}),
        "own encoder": usual.with_keys(
            {"model.network.encoders.observation": f"{_HERE}.OwnEncoder"}
        ),
        "own network": usual.with_keys({"model.network.class_path": f"{_HERE}.OwnNetwork"}),
    }
    compare("ppo-small", variants, repeats)


@contextmanager
def one_core_busy() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def busy(repeats: int) -> None:
    with one_core_busy():
        for name in ("ppo-small", "ppo-python", "sac"):
            work = WORKLOADS[name]
            variants = {"`threads: 1`": work.with_keys({"threads": 1}), "default": work}
            compare(f"{name}, beside a busy process", variants, repeats)


def main() -> None:
    parts = {"own-code": own_code, "busy": busy}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print("| Workload | Settings | Steps/s (each run) | Ratio |\n|---|---|---|---|")
    for name in options.parts:
        parts[name](options.repeats)


if __name__ == "__main__":
    main()
