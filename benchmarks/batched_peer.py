"""Train rsl_rl's PPO with the settings of `ppo_batched.yaml`, and print its env steps a second."""

import sys
import time
from typing import Any

import torch
import yaml
from rsl_rl.env import VecEnv
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

from benchmarks.batched import BATCH, WARM_BATCHES
from benchmarks.processes import ROOT
from lit_rl.tasks.hover import Hover


class Adapter(VecEnv):
    def __init__(self, num_envs: int, device: str) -> None:
        self.num_envs, self.device, self.num_actions = num_envs, device, 2
        self.cfg: dict[str, Any] = {}
        self._env = Hover(num_envs, device)
        self._seen, _ = self._env.reset(seed=0)

    def get_observations(self) -> TensorDict:
        return TensorDict(self._seen, [self.num_envs])

    def step(self, actions: torch.Tensor) -> Any:
        self._seen, reward, terminated, truncated, _ = self._env.step(actions.clamp(-1, 1))
        return self.get_observations(), reward, terminated | truncated, {"time_outs": truncated}


def settings(model: dict[str, Any]) -> dict[str, Any]:
    network = {
        "class_name": "MLPModel",
        "hidden_dims": model["hidden_sizes"],
        "activation": model["network"]["activation"],
        "obs_normalization": True,
    }
    return {
        "num_steps_per_env": model["rollout_steps"],
        "save_interval": 10**6,
        "obs_groups": {"actor": ["policy"], "critic": ["policy", "critic"]},
        "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": network,
        "algorithm": {
            "class_name": "PPO",
            "num_learning_epochs": model["epochs"],
            "num_mini_batches": BATCH // model["minibatch_size"],
            "learning_rate": model["lr"],
            "gamma": model["gamma"],
            "entropy_coef": model["objective"]["entropy_coef"],
            "schedule": "fixed",
            "use_clipped_value_loss": False,
        },
    }


def main() -> None:
    device, batches = sys.argv[1], int(sys.argv[2])
    config = yaml.safe_load((ROOT / "configs/ppo_batched.yaml").read_text())
    config["model"]["init_args"]["hidden_sizes"] = yaml.safe_load(sys.argv[3])
    env = Adapter(config["data"]["num_envs"], device)
    # Without a folder it keeps no logs or episode statistics, which is its fastest.
    runner = OnPolicyRunner(env, settings(config["model"]["init_args"]), None, device)
    runner.learn(WARM_BATCHES)
    started = time.perf_counter()
    runner.learn(batches)
    print(batches * BATCH / (time.perf_counter() - started))


if __name__ == "__main__":
    main()
