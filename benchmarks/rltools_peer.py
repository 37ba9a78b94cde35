"""Train RLtools on one workload, and print the timings as JSON.

It compiles a module for each setting, and can't share a process with torch.
"""

import json
import os
import sys
import time
from importlib import import_module
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.workloads import WORKLOADS, Workload


def trainer_and_stride(name: str, work: Workload) -> tuple[Any, int]:
    """Its state, and the env steps that one call of `step` takes."""

    def make() -> gym.Env:
        env: gym.Env = gym.wrappers.RescaleAction(gym.make(work.env), np.float32(-1), np.float32(1))
        env.reset(seed=0)
        return env

    rltools, given = import_module("rltools"), work.theirs
    settings = {"interface_name": name.replace("-", "_"), "enable_evaluation": False}
    for network in ("ACTOR", "CRITIC"):
        settings[f"{network}_HIDDEN_DIM"] = given["policy_kwargs"]["net_arch"][0]
        if work.algorithm == "PPO":
            settings[f"{network}_ACTIVATION_FUNCTION"] = "FAST_TANH"
        else:
            settings[f"{network}_BATCH_SIZE"] = given["batch_size"]
    if work.algorithm == "SAC":
        settings |= {"N_WARMUP_STEPS": given["learning_starts"], "STEP_LIMIT": 10**5}
        return rltools.SAC(make, OPTIMIZER_ALPHA=3e-4, **settings).State(0), 1
    settings |= {
        "N_ENVIRONMENTS": work.num_envs,
        "ON_POLICY_RUNNER_STEPS_PER_ENV": given["n_steps"],
        "BATCH_SIZE": given["batch_size"],
        "N_EPOCHS": given["n_epochs"],
        "NORMALIZE_OBSERVATIONS": True,
        "TOTAL_STEP_LIMIT": 10**6,
    }
    state = rltools.PPO(make, OPTIMIZER_ALPHA=3e-4, **settings).State(0)
    return state, work.num_envs * given["n_steps"]


def main() -> None:
    name, _, os.environ["MKL_NUM_THREADS"] = sys.argv[1:]
    work = WORKLOADS[name]
    state, stride = trainer_and_stride(name, work)

    def train(steps: int) -> float:
        for _ in range(steps // stride):
            state.step()
        return time.time()

    until_first_update = work.theirs.get("learning_starts", 0) + stride
    first_batch_at = train(until_first_update)
    started = train(work.warm_steps - until_first_update)
    speed = work.timed_steps / (train(work.timed_steps) - started)
    print(json.dumps({"speed": speed, "first_batch_at": first_batch_at}))


if __name__ == "__main__":
    main()
