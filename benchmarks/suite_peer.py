"""Stable-Baselines3's defaults on one of the suite's tasks, for a number of minutes from launch."""

import argparse
import time

LAUNCHED_AT = time.monotonic()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithm", choices=["PPO", "SAC"])
    parser.add_argument("env")
    parser.add_argument("--minutes", type=float, default=3)
    parser.add_argument("--seed", type=int, default=22)
    options = parser.parse_args()

    import stable_baselines3  # only now, so that the time of its import counts
    import torch
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    torch.set_num_threads(1)  # its faster choice with networks this small
    kind = getattr(stable_baselines3, options.algorithm)
    agent = kind("MlpPolicy", options.env, seed=options.seed, device="cpu")
    agent.learn(10**9, lambda *_: time.monotonic() < LAUNCHED_AT + 60 * options.minutes)
    score, _ = evaluate_policy(agent, make_vec_env(options.env, seed=90210), 30)
    print(f"{options.algorithm} on {options.env}: {score:.4g} after {agent.num_timesteps:,} steps")


if __name__ == "__main__":
    main()
