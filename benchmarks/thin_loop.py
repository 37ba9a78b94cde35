"""The limit of a workload's speed on one thread: the envs and our two graphs, and nothing else.

It takes the graphs from a real `fit`, and calls them in a bare loop. Nothing is checked, stored,
normalised, estimated or logged, so it does not learn. It prints its timings as JSON.
"""

import json
import sys
import tempfile
import time
from typing import Any
from unittest.mock import patch

import gymnasium as gym
import numpy as np
from lightning import Callback

from benchmarks.workloads import WORKLOADS, Workload
from lit_rl.experiments.cli.fit import build
from lit_rl.optim.compiled_step import CompiledStep


class ThinLoop(Callback):
    """Takes over at the end of the warm-up."""

    def __init__(self, work: Workload, takes: Any) -> None:
        self._work, self._takes = work, takes
        self.timings: dict[str, float] = {}

    def on_train_batch_end(self, trainer: Any, algorithm: Any, *_: Any) -> None:
        if algorithm.updates:
            self.timings.setdefault("first_batch_at", time.time())
        if algorithm.env_steps >= self._work.warm_steps:
            self.timings["speed"] = self._speed(trainer.datamodule, algorithm.env_steps)
            trainer.should_stop = True

    def _speed(self, data: Any, batch: int) -> float:
        (update, request), work = self._takes.call_args.args, self._work
        envs = [gym.make(work.env, disable_env_checker=True) for _ in range(work.num_envs)]
        latest = np.stack([env.reset(seed=index)[0] for index, env in enumerate(envs)])
        observation, steps, started = {"observation": latest}, 0, time.perf_counter()
        choosing = 0.0  # the time spent in checking that the acting graph is still valid
        while steps < work.timed_steps:
            before = time.perf_counter()
            choose = data.collector.actor(data.env_globals.torch_stream, observation, None, None)
            choosing += time.perf_counter() - before
            for _ in range(data.collector.steps):
                for index, action in enumerate(choose(observation, None, None)[0]):
                    latest[index], _, terminated, truncated, _ = envs[index].step(action)
                    if terminated or truncated:
                        latest[index], _ = envs[index].reset()
                steps += work.num_envs
            update.prepare(request, batch)
            update.take(request)
        return steps / (time.perf_counter() - started - choosing)


def main() -> None:
    work = WORKLOADS[sys.argv[1]]
    watched = patch.object(CompiledStep, "take", autospec=True, side_effect=CompiledStep.take)
    with tempfile.TemporaryDirectory() as folder, watched as takes:
        loop = ThinLoop(work, takes)
        keys = {"run_dir": folder, "threads": 1, "trainer": {"callbacks": [loop]}}
        trainer, algorithm, data = build(work.fit_arguments(), keys)
        trainer.fit(algorithm, data)
    print(json.dumps(loop.timings))


if __name__ == "__main__":
    main()
