"""The default collector: a tight NumPy loop that builds one TensorDict a batch."""

import zlib
from typing import Any

import numpy as np

from lit_rl.data.layout import tensors
from lit_rl.data.resumable import MOST_INFO_ARRAYS, Choose, ResumableCollector, Taken
from lit_rl.envs.batch import Step, check_finite, is_finite
from lit_rl.envs.goal_info import STEP_INFO
from lit_rl.envs.spaces.observations import stack, stacked
from lit_rl.envs.spaces.parts import Arrays


class FastCollector(ResumableCollector):
    """For envs that give arrays."""

    def _reset(self, seeds: list[int]) -> Arrays:
        return self.envs.reset(seeds)

    def _step(self, action: np.ndarray) -> tuple[Arrays, int]:
        step = self.envs.step(action)
        return step.observation, _checksum(step)

    def _roll_out(self, choose: Choose) -> tuple[Any, list[Taken], list[Any]]:
        seen, actions, states, first = [], [], [], self._steps_taken
        steps: list[Step] = []
        observation, take_step = self._observation, self.envs.step
        with self._env_globals:
            try:
                # Only the observation is checked at once, so that no env gets an action from NaN.
                while is_finite(observation) and len(steps) < self.steps:
                    action, state = choose(observation, *self._policy_state)
                    steps.append(step := take_step(action))
                    if state is not None:
                        states.append(state)
                        self._policy_state = state, step.terminated | step.truncated
                    seen.append(observation)
                    actions.append(action)
                    observation = step.observation
            except Exception:
                _name_the_first_fault(steps, first)  # which may be what made the env fail
                raise
        self._observation, self._steps_taken = observation, first + len(steps)
        if not is_finite(observation):
            _name_the_first_fault(steps, first)
            check_finite(observation, f"step {self._steps_taken} of the run")
        batch = _as_batch(seen, actions, steps)
        finals = (step.next_observation for step in steps if step.final_info)
        if not (
            is_finite({"reward": batch["next"]["reward"].numpy()}) and all(map(is_finite, finals))
        ):
            _name_the_first_fault(steps, first)
        return batch, list(zip(actions, map(_checksum, steps), strict=True)), states


def _name_the_first_fault(steps: list[Step], steps_before: int) -> None:
    for number, step in enumerate(steps, steps_before + 1):
        check_finite({"reward": step.reward} | step.next_observation, f"step {number} of the run")


def _checksum(step: Step) -> int:
    total = zlib.crc32(step.reward.tobytes())
    for array in step.observation.values():
        total = zlib.crc32(array.tobytes(), total)
    return total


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
