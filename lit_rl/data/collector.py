"""The default collector. Its loop only acts and steps, and the arrays are made once for a batch."""

import zlib
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from lit_rl.data.layout import tensors
from lit_rl.data.resumable import MOST_INFO_ARRAYS, Choose, ResumableCollector, Taken
from lit_rl.envs.batch import check_finite, is_finite
from lit_rl.envs.goal_info import STEP_INFO
from lit_rl.envs.info import STEP_NUMBERS
from lit_rl.envs.spaces.observations import stack, stacked
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.envs.step import Form, Step, as_arrays
from lit_rl.utils.errors import InputError


class FastCollector(ResumableCollector):
    """For envs that give arrays."""

    def _reset(self, seeds: list[int]) -> Arrays:
        return self.envs.reset(seeds)

    def _step(self, action: np.ndarray) -> tuple[Arrays, int]:
        step = self.envs.step(action)
        return step.observation, _checksum(step)

    def _roll_out(self, choose: Choose) -> tuple[Any, list[Taken], list[Any]]:
        first, steps_before = self._observation, self._steps_taken
        steps: list[Step] = []
        with self._env_globals:
            try:
                actions, states = self._take_steps(choose, steps)
            except Exception:
                _name_the_first_fault(steps, steps_before)  # which may have made the env fail
                raise
        self._observation = steps[-1].observation if steps else first
        self._steps_taken += len(steps)
        if not is_finite(self._observation):
            _name_the_first_fault(steps, steps_before)
            check_finite(self._observation, f"step {self._steps_taken} of the run")
        current, following, info = _as_arrays(first, actions, steps)
        if not is_finite(following):
            _name_the_first_fault(steps, steps_before)
        batch = tensors(current) | {"next": tensors(following) | {"info": tensors(info)}}
        if self._info_keys:
            batch["next"][STEP_NUMBERS] = tensors({x: _numbers(steps, x) for x in self._info_keys})
        return batch, list(zip(actions, map(_checksum, steps), strict=True)), states

    def _take_steps(self, choose: Choose, steps: list[Step]) -> tuple[list[Any], list[Any]]:
        """Fill `steps`, and return the actions and the policy's states."""
        observation, take_step, actions, states = self._observation, self.envs.step, [], []
        for _ in range(self.steps):
            # Only this is checked at once, so that no env gets an action that came from NaN.
            if not is_finite(observation):
                break
            action, state = choose(observation, *self._policy_state)
            steps.append(step := take_step(action))
            actions.append(action)
            if state is not None:
                states.append(state)
                self._policy_state = state, step.done
            observation = step.observation
        return actions, states


def _name_the_first_fault(steps: list[Step], steps_before: int) -> None:
    for number, step in enumerate(steps, steps_before + 1):
        check_finite({"reward": step.reward} | step.next_observation, f"step {number} of the run")


def _numbers(steps: list[Step], key: str) -> np.ndarray:
    unknown: list[Any] = [{}] * len(steps[0].rewards)
    rows: list[Any] = [[x.get(key, np.nan) for x in step.info or unknown] for step in steps]
    if np.isinf(numbers := stacked(rows, 1)).any():  # or a diverged simulator would seem safe
        raise InputError(f"info[{key!r}] is NaN or infinite")
    return numbers.astype(np.float32)


def _checksum(step: Step) -> int:
    total, latest = zlib.crc32(array("d", step.rewards)), step.latest
    for part in [x.tobytes() for x in latest.values()] if isinstance(latest, dict) else [latest]:
        total = zlib.crc32(part, total)
    return total


def _as_arrays(
    first: Arrays, actions: list[np.ndarray], steps: list[Step]
) -> tuple[Arrays, Arrays, Arrays]:
    """What a batch has at its top, under `next`, and under `info` there."""
    reached, latest, rewards, ends, life_lost, goal_info, _, forms, failed = zip(
        *steps, strict=True
    )
    shape, form = (len(actions[0]), len(steps)), forms[0]
    start = first[form[0]].tobytes() if form and len(first) == 1 else first
    current = _by_env([start, *latest[:-1]], form) | {"action": stacked(actions, 1)}
    terminated, truncated = np.zeros((*shape, 1), bool), np.zeros((*shape, 1), bool)
    info: Arrays = {}
    for time, by_index in enumerate(ends):
        for index, end in by_index.items():
            terminated[index, time], truncated[index, time], numbers = end
            for key, number in numbers.items():
                if key not in info and len(info) < MOST_INFO_ARRAYS:
                    info[key] = np.full(shape, np.nan)
                if key in info:
                    info[key][index, time] = number
    following = _by_env(reached, form) | {"reward": stacked(rewards, 1)[..., None]}
    following |= {"terminated": terminated, "truncated": truncated, "done": terminated | truncated}
    for name, flags in (("life_lost", life_lost), ("failed", failed)):
        if all(x is not None for x in flags):
            following[name] = stacked(flags, 1)[..., None]
    if any(map(any, goal_info)):
        texts = np.array([x or [b""] * shape[0] for x in goal_info]).T.copy()
        following[STEP_INFO] = texts.view(np.uint8).reshape(*shape, -1)
    return current, following, info


def _by_env(steps: Sequence[Any], form: Form | None) -> Arrays:
    """The `Observations` of each step as arrays [envs, steps, ...]."""
    if form is None or dict in map(type, steps):
        return stack([as_arrays(step, form) for step in steps], axis=1)
    ((key, rows),) = as_arrays(b"".join(steps), form).items()
    return {key: rows.reshape(len(steps), -1, *rows.shape[1:]).swapaxes(0, 1).copy()}
