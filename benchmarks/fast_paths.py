"""The CPU time of a batch on one thread, with each fast path turned off in turn."""

import argparse
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from itertools import pairwise
from statistics import median
from typing import Any
from unittest.mock import patch

from lightning import Callback

import lit_rl

_BATCHES = 12
_PENDULUM = {"env": "Pendulum-v1"}
_SAC = {"hidden_sizes": [64, 64], "batch_size": 100, "learning_starts": 256}
# The algorithm of 2018, as in the comparisons with other libraries.
_SAC |= {
    "objective": {"actor_stride": 1, "action_penalty": 0.0, "slow_start": 0},
    "exploration": {"max_hold": 1},
    "replay": {"n_step": 1, "recency": 0.0},
    "network": {"layer_norm": False, "unit_weights": False},
}
# By name: a config, its model keys and its data keys.
WORKLOADS: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "sac-small": ("sac_mujoco", _SAC, _PENDULUM | {"num_envs": 1}),
    "ppo-python": (
        "ppo_default",
        {"hidden_sizes": [64, 64], "rollout_steps": 64, "minibatch_size": 256, "epochs": 10},
        _PENDULUM | {"num_envs": 16},
    ),
    "mujoco": ("ppo_mujoco", {}, {}),
    "graph": ("ppo_coverworld", {}, {"num_envs": 16}),
}
_OPTIM = "lit_rl.optim"
WITHOUT: dict[str, Callable[[], Any]] = {
    "nothing": nullcontext,
    "compiling": nullcontext,  # for graphs and sets, this is what varying sizes gain
    "native envs": nullcontext,
    "fused Adam": lambda: patch(f"{_OPTIM}.fused_adam.can_fuse", lambda _: False),
    "compiled acting": lambda: patch(f"{_OPTIM}.compiled_actor._MAX_ENVS", 0),
    "tapes": lambda: patch(f"{_OPTIM}.compilation.program._taped", lambda *_: None),
    "our Adam": lambda: patch(f"{_OPTIM}.native_adam.suits", lambda _: False),
    "our products": lambda: patch(f"{_OPTIM}.compilation.products.replacements", lambda _: {}),
    "our scatters": lambda: patch(f"{_OPTIM}.compilation.scatters.replacements", lambda _: {}),
}


class _Times(Callback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self.ends.append(time.process_time())
        trainer.should_stop = len(self.ends) == _BATCHES


def milliseconds(workload: str, without: str) -> float:
    (config, model, data), times = WORKLOADS[workload], _Times()
    with tempfile.TemporaryDirectory() as folder, WITHOUT[without]():
        lit_rl.train(
            config,
            run_dir=folder,
            threads=1,
            eval_every=0,
            model=model | {"compile": without != "compiling"},
            data=data | ({"backend": "in_process"} if without == "native envs" else {}),
            trainer={"accelerator": "cpu", "enable_progress_bar": False, "callbacks": [times]},
        )
    return 1000 * median(end - start for start, end in pairwise(times.ends))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--without", nargs="+", choices=WITHOUT, default=list(WITHOUT))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    turns = [
        [milliseconds(options.workload, name) for name in options.without]
        for _ in range(options.repeats)
    ]
    print("| Without | Milliseconds a batch (each run) |\n|---|---|")
    for name, found in zip(options.without, zip(*turns, strict=True), strict=True):
        print(f"| {name} | {median(found):.1f} ({', '.join(f'{x:.1f}' for x in found)}) |")


if __name__ == "__main__":
    main()
