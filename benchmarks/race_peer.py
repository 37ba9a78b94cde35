"""Stable-Baselines3 on the settings of `ppo_mujoco.yaml`, for `race.py`. It takes the seed."""

import sys
from pathlib import Path
from statistics import fmean

import torch
import yaml
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize


class Returns(BaseCallback):
    """Writes the mean of the last 100 episodes after each update, as `fit` does."""

    def _on_training_start(self) -> None:
        Path("run").mkdir()
        Path("run/metrics.csv").write_text("env_steps,return_mean\n")

    def _on_rollout_start(self) -> None:
        returns = [episode["r"] for episode in self.model.ep_info_buffer or []]
        if self.num_timesteps:
            with Path("run/metrics.csv").open("a") as file:
                print(self.num_timesteps, fmean(returns) if returns else "", sep=",", file=file)

    def _on_step(self) -> bool:
        return True


def main() -> None:
    config = yaml.safe_load((Path(__file__).parents[1] / "configs/ppo_mujoco.yaml").read_text())
    seed, data, model = int(sys.argv[1]), config["data"], config["model"]["init_args"]
    torch.set_num_threads(1)  # its faster choice with a network this small
    envs = make_vec_env(data["env"], data["num_envs"], seed=seed)
    final = model["optimizer"]["final_lr_factor"]
    agent = PPO(
        "MlpPolicy",
        VecNormalize(envs, clip_obs=model["normalize"]["clip"], gamma=model["gamma"]),
        learning_rate=lambda left: model["lr"] * (final + (1 - final) * left),
        n_steps=model["rollout_steps"],
        batch_size=model["minibatch_size"],
        n_epochs=model["epochs"],
        gamma=model["gamma"],
        gae_lambda=model["advantages"]["gae_lambda"],
        clip_range=model["objective"]["clip"],
        vf_coef=model["objective"]["value_coef"],
        ent_coef=model["objective"]["entropy_coef"],
        max_grad_norm=model["optimizer"]["max_grad_norm"],
        policy_kwargs={
            "net_arch": {
                "pi": model["hidden_sizes"],
                "vf": model["network"]["critic_hidden_sizes"],
            },
            "log_std_init": model["network"]["log_std_init"],
            "optimizer_kwargs": {"eps": 1e-8},
        },
        seed=seed,
        device="cpu",
    )
    agent.learn(config["total_steps"], Returns())


if __name__ == "__main__":
    main()
