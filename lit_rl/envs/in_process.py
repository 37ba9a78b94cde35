"""The plain back end: any Gymnasium envs, stepped one after another."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from lit_rl.envs.batch import CannotRestore, EnvBatch, Step, numbers_in
from lit_rl.envs.recipe import EnvRecipe
from lit_rl.envs.trace import MAX_STEPS, EpisodeTrace, generator_state
from lit_rl.errors import first_line
from lit_rl.spaces.actions import ActionCodec
from lit_rl.spaces.observations import Arrays, ObservationCodec, stack


class InProcessEnvs(EnvBatch):
    name = "gymnasium"

    def __init__(self, recipe: EnvRecipe, num_envs: int) -> None:
        self.num_envs = num_envs
        self.summary = "stepped one by one through Gymnasium"
        self._envs = [recipe.make() for _ in range(num_envs)]
        self.observation_space = self._envs[0].observation_space
        self.action_space = self._envs[0].action_space
        self._observations = ObservationCodec(self.observation_space)
        self._actions = ActionCodec(self.action_space)
        self._traces: dict[int, EpisodeTrace] = {}
        self._latest: list[Arrays] = [{}] * num_envs

    def reset(self, seeds: Sequence[int]) -> Arrays:
        for index, seed in enumerate(seeds):
            self._reset(index, seed)
        return stack(self._latest)

    def step(self, samples: np.ndarray) -> Step:
        reward = np.empty(self.num_envs)
        terminated, truncated = np.empty((2, self.num_envs), dtype=bool)
        reached, final_info = [], {}
        for index, action in enumerate(self._actions.decode(samples)):
            outcome = self._step(index, action, samples[index])
            reward[index], terminated[index], truncated[index], info = outcome
            reached.append(self._latest[index])
            if terminated[index] or truncated[index]:
                final_info[index] = numbers_in(info)
                self._reset(index)
        following = stack(reached)
        latest = stack(self._latest) if final_info else following
        return Step(latest, following, reward, terminated, truncated, final_info)

    def state(self) -> dict[str, Any]:
        return {"episodes": [self._episode(index) for index in range(self.num_envs)]}

    def restore(self, state: dict[str, Any]) -> None:
        for index, saved in enumerate(state["episodes"]):
            if saved["steps"] > MAX_STEPS:
                raise CannotRestore(f"an episode is longer than {MAX_STEPS:,} steps")
            try:
                self._replay(index, saved)
            except Exception as error:  # off its old course, an env may refuse the old actions
                raise CannotRestore(f"replaying an episode failed: {first_line(error)}") from None
            if not data_equivalence(self._episode(index), saved, exact=True):
                raise CannotRestore("the env went another way when its actions were replayed")

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _reset(self, index: int, seed: int | None = None) -> None:
        env = self._envs[index]
        self._traces[index] = EpisodeTrace.before_reset(env, seed)
        self._latest[index] = self._observations.encode(env.reset(seed=seed)[0])

    def _step(self, index: int, action: Any, sample: np.ndarray) -> tuple[float, bool, bool, dict]:
        observation, reward, terminated, truncated, info = self._envs[index].step(action)
        self._latest[index] = self._observations.encode(observation)
        self._traces[index].record(sample, float(reward))
        return float(reward), terminated, truncated, info

    def _episode(self, index: int) -> dict[str, Any]:
        """The trace, and where it must lead."""
        now = {"observation": self._latest[index], "np_random": generator_state(self._envs[index])}
        return self._traces[index].state() | now

    def _replay(self, index: int, saved: dict[str, Any]) -> None:
        if saved["generator"] is not None:
            self._reset(index, 0)  # some envs set themselves up in their first, seeded reset
            self._envs[index].unwrapped.np_random.bit_generator.state = saved["generator"]
        self._reset(index, saved["seed"])
        samples = saved["samples"].reshape(saved["steps"], self._actions.width)
        for sample, action in zip(samples, self._actions.decode(samples), strict=True):
            _, terminated, truncated, _ = self._step(index, action, sample)
            if terminated or truncated:
                raise RuntimeError("it ended early")
