"""The plain back end: any Gymnasium envs, stepped one after another."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import gymnasium as gym
import numpy as np
import psutil

from lit_rl.envs import copies
from lit_rl.envs.batch import EnvBatch, Step
from lit_rl.envs.commands import Command
from lit_rl.envs.goal_info import encode_info, has_goals
from lit_rl.envs.info import with_sums
from lit_rl.envs.many_agents import ManyAgents
from lit_rl.envs.recipe import EnvRecipe
from lit_rl.envs.single import SingleEnv, codecs_for, stacked_frames
from lit_rl.envs.spaces.nesting import without
from lit_rl.envs.spaces.observations import stack
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.envs.wrappers import time_limit, unsaved_statistics
from lit_rl.utils.errors import first_line
from lit_rl.utils.limits import check_memory
from lit_rl.utils.notices import log

_SAMPLED_ENVS = 16  # the memory use of this many envs predicts that of the rest
_DESCRIBED = (
    "observation_space", "action_space", "stacked_frames", "unsaved_statistics", "time_limit"
)  # fmt: skip


class InProcessEnvs(EnvBatch):
    name = "gymnasium"
    summary = "stepped one by one through Gymnasium"

    def __init__(self, recipe: EnvRecipe, num_envs: int, first_index: int = 0) -> None:
        self.num_envs = num_envs
        self._made: list[gym.Env] = []
        recipe = recipe.from_index(first_index)
        try:
            self._add(recipe if first_index == 0 else recipe.unwatched())
            first = self._made[0]
            observations, self._actions = codecs_for(
                first.observation_space, first.action_space, recipe.ignore_keys
            )
            self._make_the_rest(recipe.unwatched())
            ignored = () if isinstance(first, ManyAgents) else recipe.ignore_keys  # already dropped
            spaces = [(without(x.observation_space, ignored), x.action_space) for x in self._made]
            copies.check_alike(spaces, "copy")
        except BaseException:
            self.close()
            raise
        self.observation_space, self.action_space = observations.space, self._actions.space
        self._has_goals = has_goals(self.observation_space)
        self.stacked_frames = stacked_frames(self._made[0])
        self.unsaved_statistics = unsaved_statistics(self._made[0])
        self.time_limit = time_limit(self._made[0])
        numbered = enumerate(self._made, first_index)
        self._envs = [SingleEnv(env, index, observations, self._actions) for index, env in numbered]

    @property
    def first(self) -> gym.Env:
        return self._made[0]

    def describe(self) -> dict[str, Any]:
        """The attributes that a back end takes over, if it steps these envs elsewhere."""
        return {name: getattr(self, name) for name in _DESCRIBED}

    def reset(self, seeds: Sequence[int]) -> Arrays:
        for env, seed in zip(self._envs, seeds, strict=True):
            env.reset(seed)
        return stack([env.observation for env in self._envs])

    def step(self, samples: np.ndarray) -> Step:
        reached, outcomes, final_info, goal_info = [], [], {}, []
        counts_lives = isinstance(self._envs[0].lives, Real)
        life_lost = np.zeros(self.num_envs, dtype=bool) if counts_lives else None
        turns = zip(self._envs, self._actions.decode(samples), samples, strict=True)
        for index, (env, action, sample) in enumerate(turns):
            lives = env.lives
            _, terminated, truncated, numbers = outcome = env.step(action, sample)
            reached.append(env.observation)
            outcomes.append(outcome)
            if self._has_goals:
                goal_info.append(encode_info(env.info))
            if terminated or truncated:
                final_info[index] = with_sums(numbers, env.info_sums)
                env.reset()
            elif life_lost is not None and None not in (lives, env.lives):
                life_lost[index] = env.lives < lives
        following = stack(reached)
        latest = stack([env.observation for env in self._envs]) if final_info else following
        rewards, *flags, _ = zip(*outcomes, strict=True)
        terminal, cut_short = np.array(flags)
        flat = np.array(rewards), terminal, cut_short
        return Step(latest, following, *flat, final_info, life_lost, goal_info=tuple(goal_info))

    def command(self, command: Command) -> list[Any]:
        return [env.command(command) for env in self._envs]

    def state(self) -> dict[str, Any]:
        return {"episodes": [env.state() for env in self._envs]}

    def restore(self, state: dict[str, Any]) -> None:
        for env, saved in zip(self._envs, state["episodes"], strict=True):
            env.restore(saved)

    def close(self) -> None:
        while self._made:
            copies.release(env := self._made.pop())
            try:
                env.close()
            except Exception as error:  # a failure to close must not fail the run
                log.warning(f"An env failed to close: {first_line(error)}")

    def _add(self, recipe: EnvRecipe) -> None:
        copies.claim(env := recipe.from_index(len(self._made)).make())
        self._made.append(env)

    def _make_the_rest(self, recipe: EnvRecipe) -> None:
        before = psutil.Process().memory_info().rss
        while len(self._made) < self.num_envs:
            self._add(recipe)
            if len(self._made) == _SAMPLED_ENVS:
                each = (psutil.Process().memory_info().rss - before) / _SAMPLED_ENVS
                check_memory(
                    f"{self.num_envs:,} envs", each * self.num_envs, "Lower data.num_envs."
                )
