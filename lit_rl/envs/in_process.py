"""The plain back end: any Gymnasium envs, stepped one after another."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import gymnasium as gym
import numpy as np
import psutil

from lit_rl.envs import copies
from lit_rl.envs.batch import EnvBatch
from lit_rl.envs.commands import Command
from lit_rl.envs.goal_info import encode_info, has_goals
from lit_rl.envs.info import numbers_in, with_sums
from lit_rl.envs.many_agents import ManyAgents
from lit_rl.envs.recipe import EnvRecipe
from lit_rl.envs.single import SingleEnv, codecs_for, form_of, stacked_frames
from lit_rl.envs.spaces.nesting import without
from lit_rl.envs.spaces.observations import stack
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.envs.step import End, Observations, Step
from lit_rl.envs.trace import Traces
from lit_rl.envs.wrappers import time_limit, unsaved_statistics
from lit_rl.utils.errors import first_line
from lit_rl.utils.limits import check_memory
from lit_rl.utils.notices import log

_SAMPLED_ENVS = 16  # the memory use of this many envs predicts that of the rest
_DESCRIBED = (
    "observation_space", "action_space", "stacked_frames", "unsaved_statistics", "time_limit",
    "form",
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
        self._reports_info = recipe.reports_info and not isinstance(first, ManyAgents)
        self._has_goals = has_goals(self.observation_space)
        self.stacked_frames = stacked_frames(self._made[0])
        self.unsaved_statistics = unsaved_statistics(self._made[0])
        self.time_limit = time_limit(self._made[0])
        numbered = enumerate(self._made, first_index)
        self._envs = [SingleEnv(env, index, observations, self._actions) for index, env in numbered]
        self._traces = Traces(self._envs, observations, self._actions)
        if (form := form_of(observations)) is not None:
            self._bytes_of_boxes = num_envs * math.prod(form[1]) * form[2].itemsize
        self.form = form

    @property
    def first(self) -> gym.Env:
        return self._made[0]

    def describe(self) -> dict[str, Any]:
        """The attributes that a back end takes over, if it steps these envs elsewhere."""
        return {name: getattr(self, name) for name in _DESCRIBED}

    def reset(self, seeds: Sequence[int]) -> Arrays:
        for index, seed in zip(range(self.num_envs), seeds, strict=True):
            self._traces.reset(index, seed)
        return stack([env.observation for env in self._envs])

    def step(self, samples: np.ndarray) -> Step:
        envs, results = self._envs, self._traces.note_step(samples)
        ends, finals, goal_info, info = {}, {}, [], []
        lives = [env.lives for env in envs] if _is_number(envs[0].lives) else None
        for env, action in zip(envs, self._actions.decode(samples), strict=True):
            results.append(result := env.step(action))
            if self._has_goals:
                goal_info.append(encode_info(env.info))
            if self._reports_info:
                info.append(numbers_in(env.info, marks=True))
            if result[2] or result[3]:
                index = len(results) - 1
                ends[index] = End(*result[2:], with_sums(numbers_in(env.info), env.info_sums))
                finals[index] = env.observation
                self._traces.reset(index)
        data, rewards, _, _ = zip(*results, strict=True)
        reached = self._joined(data, finals)
        latest = self._joined([env.data for env in envs], {}) if ends else reached
        lost = lives and [
            index not in ends and None not in (before, env.lives) and env.lives < before
            for index, (before, env) in enumerate(zip(lives, envs, strict=True))
        ]
        return Step(reached, latest, rewards, ends, lost, goal_info, info, self.form)

    def command(self, command: Command) -> list[Any]:
        return [self._traces.command(index, command) for index in range(self.num_envs)]

    def state(self) -> dict[str, Any]:
        return {"episodes": [self._traces.state(index) for index in range(self.num_envs)]}

    def restore(self, state: dict[str, Any]) -> None:
        for index, saved in zip(range(self.num_envs), state["episodes"], strict=True):
            self._traces.restore(index, saved)

    def close(self) -> None:
        while self._made:
            copies.release(env := self._made.pop())
            try:
                env.close()
            except Exception as error:  # a failure to close must not fail the run
                log.warning(f"An env failed to close: {first_line(error)}")

    def _joined(self, data: Sequence[bytes], finals: dict[int, Arrays]) -> Observations:
        # A mask beside any Box would add to the length.
        if self.form and sum(map(len, data)) == self._bytes_of_boxes:
            return b"".join(data)
        return stack([finals.get(i) or env.observation for i, env in enumerate(self._envs)])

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


def _is_number(value: Any) -> bool:
    return value is not None and isinstance(value, Real)  # the second test is slow
