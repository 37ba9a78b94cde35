"""Train Stable-Baselines3, sb3-contrib or SBX on one workload, and print the timings as JSON."""

import argparse
import json
import time
from importlib import import_module

import torch
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize

from benchmarks.workloads import WORKLOADS, Workload


def policy_and_envs(work: Workload) -> tuple[str, VecEnv]:
    if work.env.startswith("ALE/"):
        import_module("ale_py")
        games = make_atari_env(work.env, work.num_envs, seed=0, env_kwargs={"frameskip": 1})
        return "CnnPolicy", VecFrameStack(games, 4)
    envs = make_vec_env(work.env, work.num_envs, seed=0)
    policy = "MlpLstmPolicy" if work.algorithm == "RecurrentPPO" else "MlpPolicy"
    return policy, VecNormalize(envs) if "PPO" in work.algorithm else envs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("library", choices=["stable_baselines3", "sb3_contrib", "sbx"])
    parser.add_argument("threads", type=int)
    parser.add_argument("device", nargs="?", default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    work = WORKLOADS[options.workload]
    algorithm = getattr(import_module(options.library), work.algorithm)
    agent = algorithm(*policy_and_envs(work), seed=0, device=options.device, **work.theirs)
    agent.learn(work.theirs.get("learning_starts", 0) + 1)  # up to the first update's end
    first_batch_at = time.time()
    agent.learn(work.warm_steps - agent.num_timesteps, reset_num_timesteps=False)
    steps, started = agent.num_timesteps, time.perf_counter()
    agent.learn(work.timed_steps, reset_num_timesteps=False)
    speed = (agent.num_timesteps - steps) / (time.perf_counter() - started)
    print(json.dumps({"speed": speed, "first_batch_at": first_batch_at}))


if __name__ == "__main__":
    main()
