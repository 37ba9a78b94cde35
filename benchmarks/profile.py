"""Split the time of `fit` into simulator, acting, update and framework, each beside its floor.

The simulator's floor is its time alone on one thread, divided among the cores. The floors of acting
and updating are their matrix products and convolutions at the best rate that this machine shows.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from typing import Any

import torch
from lightning import Callback
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.workloads import WORKLOADS
from lit_rl.envs.backends import Backend
from lit_rl.experiments.cli.fit import build
from lit_rl.utils.processes.cores import own_cores, torch_threads

PARTS = ("simulator", "acting", "update")
_SECONDS = 8


class Meter(Callback):
    """Reads a gauge around each part, from `warm_steps` on and for at least `seconds`."""

    def __init__(self, gauge: Callable[[], float], warm_steps: int, seconds: float) -> None:
        self._gauge, self._warm_steps, self._seconds = gauge, warm_steps, seconds
        self._totals: dict[str, float] = defaultdict(float)
        self._start: tuple[float, int] | None = None

    def on_train_start(self, trainer: Any, algorithm: Any) -> None:
        collector = trainer.datamodule.collector
        actor = collector.actor
        collector.actor = lambda *example: self._metered("acting", actor(*example))
        collector.envs.step = self._metered("simulator", collector.envs.step)
        learning = "improve" if hasattr(algorithm, "improve") else "learn"
        setattr(algorithm, learning, self._metered("update", getattr(algorithm, learning)))

    def on_train_batch_end(self, trainer: Any, algorithm: Any, *_: Any) -> None:
        if self._start is not None:
            seconds, steps = time.perf_counter() - self._start[0], algorithm.env_steps
            totals = {**self._totals, "seconds": seconds}
            self.a_step = {name: x / (steps - self._start[1]) for name, x in totals.items()}
            trainer.should_stop = seconds >= self._seconds
        elif algorithm.env_steps >= self._warm_steps:
            self._totals.clear()
            self._start = time.perf_counter(), algorithm.env_steps

    def _metered(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def metered(*arguments: Any) -> Any:
            before = self._gauge()
            result = function(*arguments)
            self._totals[part] += self._gauge() - before
            return result

        return metered


class _OneTotal(nullcontext):
    """In place of the counter's tracker of modules, whose hooks fail in inference mode."""

    parents = ("Global",)


def fit_with(meter: Meter, arguments: Sequence[str]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        keys = {"run_dir": folder, "total_steps": 10**7, "eval_every": 0}
        keys["trainer"] = {"callbacks": [meter], "enable_progress_bar": False}
        trainer, algorithm, data = build(arguments, keys)
        trainer.fit(algorithm, data)
    return trainer


def operations_a_step(arguments: Sequence[str], warm_steps: int) -> dict[str, float]:
    counter = FlopCounterMode(display=False)
    counter.mod_tracker = _OneTotal()  # type: ignore[assignment]
    with counter:
        meter = Meter(counter.get_total_flops, warm_steps, seconds=0)
        fit_with(meter, [*arguments, "--model.compile=false"])
    return meter.a_step


@torch.no_grad()
def best_rate(half_precision: bool, size: int = 1024) -> float:
    """Floating-point operations a second, of a large product on all cores."""
    layer, x, times = nn.Linear(size, size), torch.randn(2 * size, size), []
    if half_precision:
        layer, x = layer.bfloat16(), x.bfloat16()
    with torch_threads(own_cores()):
        for _ in range(40):
            started = time.perf_counter()
            layer(x)
            times.append(time.perf_counter() - started)
    return 4 * size**3 / min(times)


def simulator_floor(trainer: Any) -> float:
    count, policy = trainer.datamodule.num_envs, trainer.lightning_module.policy
    opened, spent, steps = Backend().open(trainer.datamodule.recipe, count, cores=1), 0.0, 0
    with closing(opened) as envs, torch_threads(1):
        observation, deadline = envs.reset(range(count)), time.perf_counter() + 2
        while time.perf_counter() < deadline:
            action, started = policy.choose(observation)[0], time.perf_counter()
            step = envs.step(action)
            spent, steps = spent + time.perf_counter() - started, steps + count
            observation = step.observation
    return spent / steps / min(count, own_cores())


def profile(name: str) -> None:
    work = WORKLOADS[name]
    arguments, warm_steps = work.fit_arguments(), work.warm_steps
    learning_starts = work.theirs.get("learning_starts", 1)
    trainer = fit_with(meter := Meter(time.perf_counter, warm_steps, _SECONDS), arguments)
    taken, rate = meter.a_step, best_rate(trainer.precision != "32-true")
    operations = operations_a_step(arguments, learning_starts)
    floors = {part: operations[part] / rate for part in PARTS}
    floors["simulator"] = simulator_floor(trainer)
    cells = [f"{1e6 * taken[part]:,.1f} ({1e6 * floors[part]:,.1f})" for part in PARTS]
    framework = taken["seconds"] - sum(taken[part] for part in PARTS)
    speeds = f"{1 / taken['seconds']:,.0f} | {1 / sum(floors.values()):,.0f} | {rate / 1e9:,.0f}"
    print(f"| {name} | {' | '.join(cells)} | {1e6 * framework:,.1f} | {speeds} |", flush=True)


def main() -> None:
    names = list(WORKLOADS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    print("| Workload | Simulator | Acting | Update | Framework | Steps/s | Limit | GFLOPS |")
    print("|---|---|---|---|---|---|---|---|")
    for name in parser.parse_args().workloads:
        profile(name)


if __name__ == "__main__":
    main()
