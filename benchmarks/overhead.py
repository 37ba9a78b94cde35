"""The share of a default run that logging and checkpoints take, and its memory as it goes."""

import argparse
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import psutil
from lightning import Callback

import lit_rl
from lit_rl.trainer.callbacks.base import RunCallback
from lit_rl.trainer.callbacks.evaluation import Evaluation


class Meter(Callback):
    """Times what every other callback does after a batch, and prints the memory ten times."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._tenths = 0

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        for callback in trainer.callbacks:
            if isinstance(callback, RunCallback) and not isinstance(callback, Evaluation):
                for hook in ("on_train_batch_end", "after_hooks"):
                    timed = self._timed(type(callback).__name__, getattr(callback, hook))
                    setattr(callback, hook, timed)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        if (tenths := 10 * pl_module.env_steps // trainer.total_steps) > self._tenths:
            self._tenths = tenths
            memory = psutil.Process().memory_info().rss / 1e6
            print(f"{pl_module.env_steps:,} steps: {memory:.0f} MB resident", flush=True)

    def _timed(self, name: str, function: Callable[..., None]) -> Callable[..., None]:
        def timed(*arguments: Any) -> None:
            started = time.perf_counter()
            function(*arguments)
            self.seconds[name] += time.perf_counter() - started

        return timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--env", default="HalfCheetah-v5")
    parser.add_argument("--threads", type=int)
    options, meter = parser.parse_args(), Meter()
    with tempfile.TemporaryDirectory() as folder:
        keys = {"total_steps": options.steps, "threads": options.threads, "run_dir": folder}
        run = lit_rl.train(
            "ppo_mujoco", data={"env": options.env}, trainer={"callbacks": [meter]}, **keys
        )
        elapsed = run.metrics()[-1]["elapsed_s"]
    for name, seconds in (meter.seconds | {"All": sum(meter.seconds.values())}).items():
        print(f"{name}: {seconds / elapsed:.2%} of {elapsed:.0f} s")


if __name__ == "__main__":
    main()
