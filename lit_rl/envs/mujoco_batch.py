"""The native MuJoCo back end: all simulations advance in one call, on threads."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lit_rl.envs.batch import EnvBatch
from lit_rl.envs.commands import NeedsPlainEnvs
from lit_rl.envs.info import numbers_in, with_sums
from lit_rl.envs.mujoco_tasks import TASKS
from lit_rl.envs.recipe import EnvRecipe
from lit_rl.envs.spaces.actions import BoxAction
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.envs.step import End, Step
from lit_rl.utils.errors import CannotRestore, InputError, first_line

_MOST_INFO_KEYS = 16


def _try_a_step(env: Any, recipe: EnvRecipe) -> None:
    """Gymnasium stores its arguments unchecked, so a bad one would surface only in training."""
    try:
        env.reset(seed=0)
        env.step(np.zeros_like(env.action_space.low))
    except (TypeError, ValueError, KeyError) as error:
        raise InputError(f"{recipe.env} fails with {recipe.kwargs}: {first_line(error)}") from None


class MujocoEnvs(EnvBatch):
    name = "mujoco"

    def __init__(self, recipe: EnvRecipe, num_envs: int, threads: int) -> None:
        made: Any = recipe.make()
        _try_a_step(made, recipe)
        if made.unwrapped.model.nplugin or made.unwrapped.model.opt.enableflags:
            made.close()  # they may keep state that the batch does not reset or save
            raise NeedsPlainEnvs("the native path can't take a model with plugins or enabled flags")
        threads = min(threads, num_envs)
        self.num_envs, self._reports_info = num_envs, recipe.reports_info
        self.summary = f"stepped natively on {threads} thread{'s' * (threads > 1)}"
        self.observation_space, self.action_space = made.observation_space, made.action_space
        self._env = made.unwrapped
        self._task = TASKS[made.spec.entry_point](self._env, num_envs, threads)
        self._most_threads = threads
        self._actions = BoxAction(made.action_space)
        self.time_limit = made.spec.max_episode_steps or 0
        self._elapsed = np.zeros(num_envs, dtype=np.int64)
        self._info_sums = np.zeros((_MOST_INFO_KEYS, num_envs))
        self._generators: list[np.random.Generator] = []

    def reset(self, seeds: Sequence[int]) -> Arrays:
        self._generators = [np.random.default_rng(seed) for seed in seeds]
        return {"observation": np.stack([self._reset(index) for index in range(self.num_envs)])}

    def step(self, samples: np.ndarray) -> Step:
        action = self._actions.decode(samples)
        self._task.ctrl[:] = action
        self._task.batch.step(nstep=self._env.frame_skip)
        reached, reward, terminated, info = self._task.outcome(action)
        self._elapsed += 1
        if info:
            self._info_sums[: len(info)] += list(info.values())
        truncated = self._elapsed >= (self.time_limit or math.inf)
        latest, ends = reached.copy(), {}
        for index in (terminated | truncated).nonzero()[0].tolist():
            last = numbers_in({key: values[index] for key, values in info.items()})
            sums = numbers_in(dict(zip(info, self._info_sums[:, index], strict=False)))
            ends[index] = End(terminated[index], truncated[index], with_sums(last, sums))
            latest[index] = self._reset(index)
        rows = range(self.num_envs * self._reports_info)
        numbers = [{key: float(values[index]) for key, values in info.items()} for index in rows]
        return Step({"observation": reached}, {"observation": latest}, reward, ends, info=numbers)

    def use_cores(self, free: int) -> None:
        if (threads := min(free, self._most_threads)) != self._task.batch.nthread:
            state = self.state()
            self._task = type(self._task)(self._env, self.num_envs, threads)
            self.restore(state)

    def state(self) -> dict[str, Any]:
        arrays = {name: array.copy() for name, array in self._arrays().items()}
        return arrays | {"generators": [item.bit_generator.state for item in self._generators]}

    def restore(self, state: dict[str, Any]) -> None:
        for name, array in self._arrays().items():
            if state[name].shape != array.shape:
                raise CannotRestore("this version of MuJoCo lays its state out differently")
            array[:] = state[name]
        self._generators = [np.random.default_rng() for _ in range(self.num_envs)]
        for generator, saved in zip(self._generators, state["generators"], strict=True):
            generator.bit_generator.state = saved

    def close(self) -> None:
        self._env.close()

    def _arrays(self) -> Arrays:
        task = self._task
        counts = {"elapsed": self._elapsed, "info_sums": self._info_sums}
        return {"physics": task.batch.state, "position": task.position, **counts}

    def _reset(self, index: int) -> np.ndarray:
        """Let Gymnasium's own env draw the starting state, and copy it into the batch."""
        import mujoco  # not sooner, since other envs don't need it

        env, task = self._env, self._task
        env.np_random = self._generators[index]
        observation, _ = env.reset()
        whole_state = mujoco.mjtState.mjSTATE_INTEGRATION
        mujoco.mj_getState(env.model, env.data, task.batch.state[index], whole_state)
        task.position[index] = task.position_in(env.data)
        self._elapsed[index] = self._info_sums[:, index] = 0
        return observation
