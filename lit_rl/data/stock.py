"""TorchRL's stock `Collector` in place of ours."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.collectors import Collector
from torchrl.envs import GymWrapper, SerialEnv

from lit_rl.envs.recipe import EnvRecipe
from lit_rl.policy.policy import Policy


class _Actor:
    """A policy as TorchRL calls one. The env gets `action`; PPO needs the unclipped `sample`."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    def __call__(self, step: TensorDictBase) -> TensorDictBase:
        samples = self.policy.choose({"observation": step["observation"].numpy()})
        step["sample"] = torch.from_numpy(samples)
        step["action"] = torch.from_numpy(np.asarray(self.policy.actions.decode(samples)))
        return step


def stock_collector(recipe: EnvRecipe, num_envs: int, policy: Policy, steps: int) -> Any:
    def make_env() -> GymWrapper:
        return GymWrapper(recipe.make(), categorical_action_encoding=True)

    return Collector(
        SerialEnv(num_envs, make_env),
        _Actor(policy),
        frames_per_batch=num_envs * steps,
        trust_policy=True,
        auto_register_policy_transforms=False,
        postproc=lambda batch: batch.exclude("action").rename_key_("sample", "action"),
    )
