"""Train on each kind of batched env, and with and without a part that only the critic sees."""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import gymnasium as gym
from torchrl.envs import EnvBase, PendulumEnv, StepCounter, TransformedEnv

import lit_rl

_HERE = "benchmarks.batched_learning"
_HOVER = "lit_rl.tasks:Hover-v0"
_SMALL_PPO = {"rollout_steps": 24, "minibatch_size": 1536}
_SAC = {"hidden_sizes": [64, 64], "rollout_steps": 1, "updates_per_step": 0.125, "gamma": 0.98}
_PRIVILEGED, _PLAIN = ({"network": {"critic_only": parts}} for parts in (["critic"], []))


def cart_poles(num_envs: int, mode: str | None = None) -> gym.vector.VectorEnv:
    """Without a mode, Gymnasium's own batched CartPole, which resets in the next step."""
    if mode is None:
        return gym.make_vec("CartPole-v1", num_envs)
    return gym.make_vec("CartPole-v1", num_envs, "sync", {"autoreset_mode": mode})


def pendulum() -> EnvBase:
    return TransformedEnv(PendulumEnv(), StepCounter(200))


def case(config: str, steps: int, env: str, envs: int, model: dict, **kwargs: Any) -> dict:
    data = {"env": env, "num_envs": envs, "env_kwargs": kwargs}
    return {"config": config, "total_steps": steps, "data": data, "model": model}


def cart_pole(**kwargs: Any) -> dict:
    return case("ppo_default", 150_000, f"{_HERE}:cart_poles", 16, {}, **kwargs)


def noisy_hover(model: dict, **data: Any) -> dict:
    keys = case("ppo_batched", 500_000, _HOVER, 256, _SMALL_PPO | model, noise=1.0)
    return keys | {"data": keys["data"] | data}


CASES = {
    "cartpole": cart_pole(),
    **{f"cartpole-{x.value}": cart_pole(mode=x.value) for x in gym.vector.AutoresetMode},
    "pendulum-ppo": case("ppo_batched", 1_500_000, f"{_HERE}:pendulum", 256, _SMALL_PPO | _PLAIN),
    "pendulum-sac": case("sac_mujoco", 80_000, f"{_HERE}:pendulum", 32, _SAC),
    "hover-ppo": case("ppo_batched", 5_000_000, _HOVER, 4096, {}),
    "hover-sac": case("sac_mujoco", 80_000, _HOVER, 32, _SAC | _PRIVILEGED),
    "noisy-privileged": noisy_hover(_PRIVILEGED),
    "noisy-plain": noisy_hover(_PLAIN, ignore_keys=["critic"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--episodes", type=int, default=256, help="for each score")
    options = parser.parse_args()
    print("| Case | Steps | First training return | Score | Each seed |\n|---|---|---|---|---|")
    for name in options.cases:
        firsts, scores = [], []
        for seed in options.seeds:
            with tempfile.TemporaryDirectory() as folder:
                keys = {"seed_everything": seed, "eval_every": 0, "threads": 1}
                run = lit_rl.train(**CASES[name], **keys, run_dir=Path(folder, "run"))
                rows = [row for row in run.metrics() if "return_mean" in row]
                firsts.append(rows[0]["return_mean"])
                env = CASES[name]["data"]["env"]
                result = lit_rl.evaluate(run.last_checkpoint, options.episodes, env=env)
                scores.append(result["return_mean"])
        each = " / ".join(f"{score:.1f}" for score in scores)
        cells = f"{rows[-1]['env_steps']:,.0f} | {fmean(firsts):.0f} | {fmean(scores):.1f} | {each}"
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
