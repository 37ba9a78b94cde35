"""Choosing a back end."""

from typing import Literal

from lit_rl.envs.batch import EnvBatch
from lit_rl.envs.in_process import InProcessEnvs
from lit_rl.envs.mujoco_batch import MujocoEnvs, native_obstacle
from lit_rl.envs.recipe import EnvRecipe

Backend = Literal["auto", "in_process"]


def open_envs(recipe: EnvRecipe, num_envs: int, backend: Backend, cores: int) -> EnvBatch:
    obstacle = native_obstacle(recipe) if backend == "auto" else f"data.backend is {backend}"
    if obstacle is None:
        return MujocoEnvs(recipe, num_envs, cores)
    envs = InProcessEnvs(recipe, num_envs)
    envs.summary += f", because {obstacle}"
    return envs
