"""The default collector: a tight NumPy loop that builds one TensorDict a batch."""

from typing import Any

import numpy as np

from lit_rl.data.layout import tensors
from lit_rl.data.resumable import MOST_INFO_ARRAYS, Choose, ResumableCollector, Taken
from lit_rl.envs.batch import Step, check_finite
from lit_rl.envs.goal_info import STEP_INFO
from lit_rl.envs.spaces.observations import stack, stacked
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.envs.trace import checksum


class FastCollector(ResumableCollector):
    """For envs that give arrays."""

    _checked: Arrays | None = None

    def _reset(self, seeds: list[int]) -> Arrays:
        return self.envs.reset(seeds)

    def _step(self, action: np.ndarray) -> tuple[Arrays, int]:
        step = self.envs.step(action)
        return step.observation, _checksum(step)

    def _roll_out(self, choose: Choose) -> tuple[Any, list[Taken], list[Any]]:
        seen, actions, steps, states = [], [], [], []
        if self._observation is not self._checked:  # as after a reset
            self._check_finite(self._observation)
        with self._env_globals:
            for _ in range(self.steps):
                action, state = choose(self._observation, *self._policy_state)
                step = self.envs.step(action)
                if state is not None:
                    states.append(state)
                    self._policy_state = state, step.terminated | step.truncated
                self._steps_taken += 1
                self._check_finite({"reward": step.reward})
                if step.final_info:
                    self._check_finite(step.next_observation)
                seen.append(self._observation)
                actions.append(action)
                steps.append(step)
                self._observation = step.observation
                self._check_finite(self._observation)
        self._checked = self._observation
        taken: list[Taken] = list(zip(actions, map(_checksum, steps), strict=True))
        return _as_batch(seen, actions, steps), taken, states

    def _check_finite(self, arrays: Arrays) -> None:
        check_finite(arrays, f"step {self._steps_taken} of the run")


def _checksum(step: Step) -> int:
    return checksum(step.observation, step.reward.tobytes())


def _as_batch(seen: list[Arrays], actions: list[np.ndarray], steps: list[Step]) -> dict[str, Any]:
    shape = (len(actions[0]), len(steps))
    following = stack([step.next_observation for step in steps], axis=1)
    for name in ("reward", "terminated", "truncated"):
        following[name] = stacked([getattr(step, name) for step in steps], 1)[..., None]
    following["done"] = following["terminated"] | following["truncated"]
    for name in ("life_lost", "failed"):
        if all(getattr(step, name) is not None for step in steps):
            following[name] = stacked([getattr(step, name) for step in steps], 1)[..., None]
    if any(any(step.goal_info) for step in steps):
        texts = np.array([step.goal_info or [b""] * shape[0] for step in steps]).T.copy()
        following[STEP_INFO] = texts.view(np.uint8).reshape(*shape, -1)
    info: Arrays = {}
    for time, step in enumerate(steps):
        for index, numbers in step.final_info.items():
            for key, number in numbers.items():
                if key not in info and len(info) < MOST_INFO_ARRAYS:
                    info[key] = np.full(shape, np.nan)
                if key in info:
                    info[key][index, time] = number
    current = stack(seen, axis=1) | {"action": stacked(actions, 1)}
    return tensors(current) | {"next": tensors(following) | {"info": tensors(info)}}
