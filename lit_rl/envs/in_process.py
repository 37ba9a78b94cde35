"""The plain back end: any Gymnasium envs, stepped one after another."""

from collections.abc import Sequence

import numpy as np

from lit_rl.envs.batch import EnvBatch, Step, numbers_in
from lit_rl.envs.recipe import EnvRecipe
from lit_rl.spaces.actions import ActionCodec
from lit_rl.spaces.observations import Arrays, ObservationCodec, stack


class InProcessEnvs(EnvBatch):
    def __init__(self, recipe: EnvRecipe, num_envs: int) -> None:
        self.num_envs = num_envs
        self.summary = "stepped one by one through Gymnasium"
        self._envs = [recipe.make() for _ in range(num_envs)]
        self.observation_space = self._envs[0].observation_space
        self.action_space = self._envs[0].action_space
        self._observations = ObservationCodec(self.observation_space)
        self._actions = ActionCodec(self.action_space)

    def reset(self, seeds: Sequence[int]) -> Arrays:
        return stack([self._reset(index, seed) for index, seed in enumerate(seeds)])

    def step(self, samples: np.ndarray) -> Step:
        reward = np.empty(self.num_envs)
        terminated, truncated = np.empty((2, self.num_envs), dtype=bool)
        reached, current, final_info = [], [], {}
        for index, action in enumerate(self._actions.decode(samples)):
            result = self._envs[index].step(action)
            observation, reward[index], terminated[index], truncated[index], info = result
            reached.append(self._observations.encode(observation))
            if terminated[index] or truncated[index]:
                final_info[index] = numbers_in(info)
            current.append(self._reset(index) if index in final_info else reached[-1])
        following = stack(reached)
        latest = stack(current) if final_info else following
        return Step(latest, following, reward, terminated, truncated, final_info)

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _reset(self, index: int, seed: int | None = None) -> Arrays:
        return self._observations.encode(self._envs[index].reset(seed=seed)[0])
