"""A goal env's `compute_reward` and `compute_terminated`, checked against its real steps."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from lit_rl.envs.goal_info import STEP_INFO, decode_infos
from lit_rl.envs.info import WatchedDict
from lit_rl.envs.spaces.batches import IS_REAL
from lit_rl.envs.spaces.observations import ObservationCodec
from lit_rl.envs.spaces.parts import Leaf
from lit_rl.utils.errors import InputError, first_line
from lit_rl.utils.notices import log

ACHIEVED, DESIRED = "observation/achieved_goal", "observation/desired_goal"
NEEDS = "model.replay.hindsight needs"
_ERRORS = LookupError, TypeError, ValueError, AssertionError, AttributeError, RuntimeError
_ROUNDING = 1e-6  # relative: an env may compute with more digits than its observation has
_STEPS_TO_SHOW_THE_GOAL_MATTERS = 500
_ABOUT_INFO = (
    "It gets the numbers and short arrays in a single env's info, except those about the goal, "
    "such as is_success: compute those from the two goals. Demonstrations have no info."
)


class _GoalFunction:
    """Calls a function with whole batches, as long as that equals one call for each pair."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name, self._function, self._takes_batches = name, function, True

    def __call__(self, *arguments: np.ndarray, compare_all: bool) -> np.ndarray:
        """`arguments` are the achieved goals, the desired goals and the infos."""
        if self._takes_batches:
            compared = slice(None) if compare_all else slice(-1, None)
            with suppress(*_ERRORS):
                results = self._call(*arguments).reshape(len(arguments[0]))
                expected = self._one_by_one(*(x[compared] for x in arguments))
                if _is_close(results[compared], expected).all():
                    return results
            self._takes_batches = False
        try:
            return self._one_by_one(*arguments)
        except _ERRORS as error:
            raise InputError(
                f"{NEEDS} {self._name} to work from the two goals and the step's info, but it "
                f"raised {type(error).__name__}: {first_line(error)}. {_ABOUT_INFO}"
            ) from None

    def reads_info(self, achieved: np.ndarray, desired: np.ndarray) -> bool:
        info = WatchedDict(_=None)  # not empty, or `if info:` would skip the reading
        for arguments in (
            (achieved, desired, info),
            (achieved[None], desired[None], np.array([info])),
        ):
            with suppress(*_ERRORS):
                self._call(*arguments)
        return info.was_read

    def _one_by_one(self, *arguments: np.ndarray) -> np.ndarray:
        results = np.empty(len(arguments[0]))
        for row in range(len(results)):
            try:
                results[row] = self._call(*(x[row] for x in arguments)).item()
            except _ERRORS as error:  # it may take only batches
                try:
                    results[row] = self._call(*(x[row : row + 1] for x in arguments)).item()
                except _ERRORS:
                    raise error from None
        return results

    def _call(self, achieved: Any, desired: Any, info: Any) -> np.ndarray:
        try:
            result = self._function(achieved.copy(), desired.copy(), info)
        except _ERRORS:
            env = getattr(self._function, "__self__", None)
            if not hasattr(env, "num_envs"):
                raise
            device = getattr(env, "device", "cpu")  # a batched simulator may take only tensors
            goals = (torch.tensor(x).to(device) for x in (achieved, desired))
            result = self._function(*goals, info)
        return np.asarray(result.cpu() if torch.is_tensor(result) else result, float)


class _Steps(NamedTuple):
    achieved: np.ndarray
    desired: np.ndarray
    next_desired: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    info: np.ndarray | None


class Goals:
    """Gives the rewards and terminations that steps would have had with other goals."""

    def __init__(
        self,
        observations: ObservationCodec,
        compute_reward: Callable[..., Any] | None,
        compute_terminated: Callable[..., Any] | None,
        clip_rewards: bool,
    ) -> None:
        parts = {part.key: part for part in observations.parts if isinstance(part, Leaf)}
        if not {ACHIEVED, DESIRED} <= parts.keys():
            raise InputError(
                f"{NEEDS} the arrays achieved_goal and desired_goal in the observation"
            )
        if parts[ACHIEVED].shape != parts[DESIRED].shape:
            raise InputError(f"{NEEDS} achieved_goal and desired_goal to have the same shape")
        if compute_reward is None:
            raise InputError(f"{NEEDS} the env's compute_reward(achieved_goal, desired_goal, info)")
        self._start = 0 if parts[DESIRED].choices is None else parts[DESIRED].space.start
        self._reward = _GoalFunction("compute_reward", compute_reward)
        self._terminated = compute_terminated and _GoalFunction(
            "compute_terminated", compute_terminated
        )
        self._limit = 1 if clip_rewards else np.inf
        self.ends_at_goal = False
        zeros = np.zeros((1, *parts[DESIRED].shape), parts[DESIRED].dtype)
        with np.errstate(all="ignore"):
            self.reads_info = any(
                function.reads_info(zeros[0] + self._start, goal[0] + self._start)
                for function in filter(None, (self._reward, self._terminated))
                for goal in (zeros, np.ones_like(zeros))
            )
            if not self.reads_info:
                self.outcomes(zeros, zeros, None)
        self._goal_matters, self._steps_off_goal = not self.reads_info, 0

    def outcomes(
        self,
        achieved: np.ndarray,
        desired: np.ndarray,
        info: np.ndarray | None,
        compare_all: bool = False,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each pair's reward, and whether it terminates the episode.

        `info` has a row of bytes for each pair, if the env `reads_info`. With `compare_all`,
        every result of a call with the whole batch is compared with a call of its own.
        """
        if np.any(self._start):
            achieved, desired = achieved + self._start, desired + self._start
        infos = np.full(len(achieved), {}) if info is None else decode_infos(info)
        reward = self._reward(achieved, desired, infos, compare_all=compare_all)
        if self._terminated:
            terminated = self._terminated(achieved, desired, infos, compare_all=compare_all) > 0
        elif self.ends_at_goal:
            terminated = reward == self._reward(desired, desired, infos, compare_all=compare_all)
        else:
            terminated = np.zeros(len(reward), bool)
        return reward.clip(-self._limit, self._limit), terminated

    def check(self, batch: Any) -> None:
        """Refuse an env whose real steps differ from `outcomes`, as relabelled ones would too."""
        steps = _real_steps(batch, self.reads_info)
        if not len(steps.reward):
            return
        reward, should_end = self.outcomes(steps.achieved, steps.desired, steps.info)
        is_odd = ~_is_close(reward, steps.reward)
        if self._terminated:
            is_odd |= should_end & ~steps.terminated
        for row in np.flatnonzero(is_odd):
            self._check_step(_Steps._make(x if x is None else x[row : row + 1] for x in steps))
        if not self._goal_matters:
            self._check_goal_matters(steps, reward)
        if not self._terminated and (self.ends_at_goal or steps.terminated.any()):
            self._infer_termination(steps, reward)

    def _check_step(self, step: _Steps) -> None:
        """Allow for rounding at a threshold, and for a new goal that the step has just shown."""
        for desired in step.desired, step.next_desired:
            nearby = [step.achieved]
            if step.achieved.dtype.kind == "f":
                shift = _ROUNDING * np.abs(step.achieved).max() * np.sign(desired - step.achieved)
                nearby += [step.achieved + shift, step.achieved - shift]
            results = [self.outcomes(x, desired, step.info, compare_all=True) for x in nearby]
            rewards, ends = map(np.concatenate, zip(*results, strict=True))
            fits = _is_close(step.reward.clip(rewards.min(), rewards.max()), step.reward)[0]
            should_end = self._terminated and ends[0] and len(set(ends[1:])) < 2
            if fits and (step.terminated[0] or not should_end):
                return
            if fits:
                raise InputError(
                    f"{NEEDS} compute_terminated to agree with the env, "
                    "but it was true for a step that did not terminate"
                )
        raise InputError(
            f"{NEEDS} compute_reward to give the step's whole reward, but it gave "
            f"{rewards[0]:.4g} where the step gave {step.reward[0]:.4g}. Move what step or a "
            "wrapper adds into compute_reward, and pass what it needs in info, not on self. "
            + (_ABOUT_INFO if self.reads_info else "A batched env must give its final_obs.")
        )

    def _check_goal_matters(self, steps: _Steps, reward: np.ndarray) -> None:
        """A reward that is read from `info` alone fits every real step, and no relabelled one."""
        at_goal, _ = self.outcomes(steps.achieved, steps.achieved, steps.info)
        self._goal_matters = bool((at_goal != reward).any())
        differs = (steps.achieved != steps.desired).reshape(len(reward), -1)
        self._steps_off_goal += int(differs.any(1).sum())
        if not self._goal_matters and self._steps_off_goal > _STEPS_TO_SHOW_THE_GOAL_MATTERS:
            raise InputError(
                f"{NEEDS} compute_reward to depend on the two goals, but it gives the same reward "
                "for another goal. Compute it from achieved_goal and desired_goal, not from info."
            )

    def _infer_termination(self, steps: _Steps, reward: np.ndarray) -> None:
        """SB3's goal envs have no `compute_terminated`, so see what real steps at a goal do."""
        is_at_goal = reward == self.outcomes(steps.desired, steps.desired, steps.info)[0]
        if len(ends := steps.terminated[is_at_goal & _is_close(reward, steps.reward)]):
            if ends.all() and not self.ends_at_goal:
                log.info(
                    "An episode has terminated at its goal, so relabelled ones now do too. "
                    "Give the env compute_terminated to have that from the start."
                )
            self.ends_at_goal = bool(ends.all())


def _is_close(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The tolerance is relative, so that the unit of the rewards does not matter."""
    return np.abs(found - expected) <= 1e-3 * np.abs(expected) + 1e-6 * np.abs(expected).max()


def _real_steps(batch: Any, with_info: bool) -> _Steps:
    """Without autoreset steps, and those of an env that failed."""

    def flat(tensor: torch.Tensor) -> np.ndarray:
        return tensor.cpu().numpy().reshape(-1, *tensor.shape[2:])

    after, is_real = batch["next"], batch.get(IS_REAL, None)
    rows: Any = slice(None) if is_real is None else flat(is_real)
    if "failed" in after:
        rows = ~flat(after["failed"])[:, 0]
    goals = [flat(x)[rows] for x in (after[ACHIEVED], batch[DESIRED], after[DESIRED])]
    reward, terminated = (flat(after[name])[rows, 0] for name in ("reward", "terminated"))
    info = flat(after[STEP_INFO])[rows] if with_info and STEP_INFO in after else None
    return _Steps._make([*goals, reward, terminated, info])
