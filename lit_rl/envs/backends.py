"""Choosing a back end."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, Literal, get_args

import numpy as np
from gymnasium.envs.registration import EnvSpec

from lit_rl.envs.atari import AtariEnvs, is_preprocessed, preprocessed
from lit_rl.envs.balanced import BalancedEnvs
from lit_rl.envs.batch import EnvBatch
from lit_rl.envs.batched_spaces import is_batched
from lit_rl.envs.commands import NeedsPlainEnvs
from lit_rl.envs.in_process import InProcessEnvs
from lit_rl.envs.mujoco_batch import MujocoEnvs
from lit_rl.envs.mujoco_tasks import HONOURED_KWARGS, TASKS
from lit_rl.envs.recipe import EnvRecipe, NotGymnasium
from lit_rl.envs.restarts import RestartingWorkers
from lit_rl.envs.spaces.observations import TextPart
from lit_rl.envs.workers import WorkerEnvs
from lit_rl.utils.errors import InputError, check_choice, check_range

BackendName = Literal["auto", "in_process", "split", "workers"]
DEFAULT_WORKERS = 16
STEP_TIMEOUT = 120.0


@dataclass(frozen=True)
class Backend:
    name: BackendName = "auto"
    num_workers: int | None = None
    step_timeout: float = STEP_TIMEOUT
    restarts: bool = False
    is_for_scoring: bool = False

    def __post_init__(self) -> None:
        check_choice("data.backend", self.name, get_args(BackendName))
        check_range("data.num_workers", self.num_workers, at_least=1, at_most=256)
        check_range("data.step_timeout", self.step_timeout, above=0)
        if self.restarts and self.name in ("in_process", "split"):
            raise InputError("data.restart_failed_envs needs workers. Leave data.backend at auto.")

    @property
    def has_workers(self) -> bool:
        return self.name in ("split", "workers") or self.restarts

    def for_scoring(self, collector: str) -> "Backend":
        """The back end for evaluation, which does not use a TorchRL collector's workers."""
        return replace(self, name=self.name if collector == "fast" else "auto", is_for_scoring=True)

    def open(self, recipe: EnvRecipe, num_envs: int, cores: int) -> EnvBatch:
        if self.has_workers:
            is_split = self.name == "split"
            workers = self.num_workers or (cores - 1 if is_split else DEFAULT_WORKERS)
            seed = int(np.random.randint(2**31))  # the caller has seeded this generator
            kind = RestartingWorkers if self.restarts else WorkerEnvs
            envs: Any = kind(recipe, num_envs, workers, self.step_timeout, seed, is_split)
            return envs.wait_until_made()
        obstacle = native_obstacle(recipe) if self.name == "auto" else "data.backend is in_process"
        if obstacle is None:
            spec: Any = recipe.maker()
            if is_preprocessed(spec, recipe.kwargs):
                return AtariEnvs(preprocessed(spec).kwargs | dict(recipe.kwargs), num_envs, cores)
            try:
                return MujocoEnvs(recipe, num_envs, cores)
            except NeedsPlainEnvs as reason:
                obstacle = str(reason)
        recipe = replace(recipe, size=num_envs)
        try:
            envs = InProcessEnvs(recipe, num_envs)
        except NotGymnasium as other:
            envs = _as_one_batch(recipe, other.env)
            envs.reports_info = recipe.reports_info
            return envs
        may_move = self.name == "auto" and os.name == "posix" and not self.is_for_scoring
        if may_move and min(cores, num_envs) > 1:
            envs = BalancedEnvs(envs, recipe, cores, self.step_timeout)
        envs.summary += f", because {obstacle}"
        return envs

    def open_without_text(self, recipe: EnvRecipe) -> tuple[EnvBatch, list[str]]:
        """One copy, and the parts that it leaves out: the recipe's, or else any text."""
        ignored = list(recipe.ignore_keys)
        while True:
            try:
                return self.open(replace(recipe, ignore_keys=ignored), 1, 1), ignored
            except TextPart as error:
                if recipe.ignore_keys or error.name in ignored:
                    raise
                ignored.append(error.name)


def _as_one_batch(recipe: EnvRecipe, env: Any) -> EnvBatch:
    """Open a batched or TorchRL env. The imports are local because they load torch."""
    size = _batch_size_of(env)
    if size not in (None, recipe.size) and recipe.takes("num_envs") and not recipe.overrides_size:
        with suppress(AttributeError, RuntimeError):  # TorchRL refuses one that has not started
            env.close()
        recipe = replace(recipe, overrides_size=True)
        env = recipe.make_unwrapped()
    if not is_batched(env):
        from lit_rl.envs.torchrl_envs import TorchRLEnvs

        return TorchRLEnvs(recipe, env, recipe.size)
    from lit_rl.envs.vector import VectorEnvs

    return VectorEnvs(recipe, recipe.wrapped(env))


def _batch_size_of(env: Any) -> int | None:
    if is_batched(env):
        return getattr(env, "unwrapped", env).num_envs
    shape = getattr(env, "batch_size", None)
    return shape[0] if isinstance(shape, tuple) and shape else None


def native_obstacle(recipe: EnvRecipe) -> str | None:
    """Why these envs can't be stepped natively, or None if they can."""
    spec = recipe.maker()
    if not isinstance(spec, EnvSpec):
        return "the env is not a registered one"
    given = {*spec.kwargs, *recipe.kwargs}
    if is_preprocessed(spec, recipe.kwargs):
        refused = given & {"render_mode", "max_episode_steps"}
    elif str(spec.entry_point) in TASKS:
        if not find_spec("mujoco.batch"):
            return "the native path needs MuJoCo 4.2"
        refused = given - HONOURED_KWARGS
    elif "obs_type" in given:
        refused = {"obs_type"}
    else:
        return f"{spec.id} has no native version"
    if recipe.wrappers or spec.additional_wrappers:
        return "the native path can't apply wrappers"
    if recipe.scenarios:
        return "the native path can't play scenarios"
    if recipe.ignore_keys:
        return "the native path can't ignore keys"
    return f"the native back end does not support {', '.join(sorted(refused))}" if refused else None
