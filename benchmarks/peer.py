"""Train Stable-Baselines3 or SBX on one workload, and print the timings as JSON."""

import argparse
import json
import time
from importlib import import_module

import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("library", choices=["stable_baselines3", "sbx"])
    parser.add_argument("threads", type=int)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    work = WORKLOADS[options.workload]
    agent = import_module(options.library).PPO(
        "MlpPolicy",
        VecNormalize(make_vec_env(work.env, work.num_envs, seed=0)),
        n_steps=work.rollout_steps,
        batch_size=work.minibatch_size,
        n_epochs=work.epochs,
        policy_kwargs={"net_arch": work.hidden_sizes},
        seed=0,
        device="cpu",
    )
    agent.learn(1)  # one whole batch
    first_batch_at = time.time()
    agent.learn(work.warm_steps - agent.num_timesteps, reset_num_timesteps=False)
    steps, started = agent.num_timesteps, time.perf_counter()
    agent.learn(work.timed_steps, reset_num_timesteps=False)
    speed = (agent.num_timesteps - steps) / (time.perf_counter() - started)
    print(json.dumps({"speed": speed, "first_batch_at": first_batch_at}))


if __name__ == "__main__":
    main()
