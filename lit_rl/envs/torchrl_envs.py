"""The back end for a TorchRL `EnvBase`, with its transforms."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torchrl.envs import EnvBase, SerialEnv

from lit_rl.envs.batch import EnvBatch, Step
from lit_rl.envs.recipe import EnvRecipe
from lit_rl.envs.single import OLD_API
from lit_rl.envs.torchrl_specs import Translator
from lit_rl.errors import CannotRestore, InputError
from lit_rl.spaces.parts import Arrays


def batched(recipe: EnvRecipe, first: EnvBase, num_envs: int) -> EnvBase:
    """An env that is already a batch, as it is; or else `num_envs` copies side by side."""
    if first.batch_size:
        return first
    first.close(raise_if_closed=False)
    return SerialEnv(num_envs, [recipe.from_index(i).make_unwrapped for i in range(num_envs)])


class TorchRLEnvs(EnvBatch):
    name = "torchrl"
    summary = "stepped through TorchRL"

    def __init__(self, recipe: EnvRecipe, first: Any, num_envs: int) -> None:
        if not isinstance(first, EnvBase):
            is_old = any(kind.__module__.split(".")[0] == "gym" for kind in type(first).__mro__)
            remedy = f" It is for the old gym package. {OLD_API}" * is_old
            raise InputError(
                f"The env is a {type(first).__name__}, not a Gymnasium or TorchRL env.{remedy}"
            )
        if recipe.wrappers:
            raise InputError("data.wrappers are for Gymnasium envs. Give a TorchRL env transforms.")
        if len(first.batch_size) > 1:
            raise InputError(f"A TorchRL env may have one batch dimension, not {first.batch_size}")
        if first.reward_keys != ["reward"]:
            raise InputError(f"A TorchRL env must have one `reward`, not {first.reward_keys}")
        self.translator = Translator(first, recipe.ignore_keys)
        self.observation_space = self.translator.observations.space
        self.action_space = self.translator.actions.space
        self._env = batched(recipe, first, num_envs)
        self.num_envs = self._env.batch_size[0]

    def reset(self, seeds: Sequence[int]) -> Arrays:
        self._env.set_seed(seeds[0])  # TorchRL derives the other envs' seeds from it
        self._current = self._env.reset()
        return self.translator.read(self._current, live=True)

    def step(self, samples: np.ndarray) -> Step:
        self.translator.write(self._current, samples)
        stepped, self._current = self._env.step_and_maybe_reset(self._current)
        following = stepped["next"]
        reward, done, terminated = (
            following[key].reshape(self.num_envs).cpu().numpy().copy()
            for key in ("reward", "done", "terminated")
        )
        latest, reached = self.translator.read(self._current, True), self.translator.read(following)
        ended: dict[int, dict[str, float]] = {index: {} for index in done.nonzero()[0].tolist()}
        return Step(latest, reached, reward.astype(float), terminated, done & ~terminated, ended)

    def state(self) -> dict[str, Any]:
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        raise CannotRestore("a TorchRL env's state is not saved")

    def close(self) -> None:
        self._env.close(raise_if_closed=False)
