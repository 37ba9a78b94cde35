"""One Gymnasium env, with its observations encoded and its outputs checked."""

import math
import traceback
from collections.abc import Mapping, Sequence, Sized
from contextlib import nullcontext, suppress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers

from lit_rl.envs.atari import AtariGame
from lit_rl.envs.info import MAX_KEYS, numbers_in
from lit_rl.envs.spaces.actions import ActionCodec
from lit_rl.envs.spaces.agent_codec import AgentCodec
from lit_rl.envs.spaces.agents import Agents
from lit_rl.envs.spaces.nesting import walk, without
from lit_rl.envs.spaces.observations import CANDIDATES, MASK, ObservationCodec, check_ignorable
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.envs.step import Form, as_arrays
from lit_rl.utils.errors import InputError
from lit_rl.utils.notices import log, warn_once

Result = tuple[bytes, float, bool, bool]  # the observation's data, reward, terminated, truncated
_REALS = float, int
OLD_API = "The package shimmy converts an env with the old Gym API."
_RESET = f"reset must return the tuple (observation, info), with a dict for info. {OLD_API}"
_STEP = f"step must return the tuple (observation, reward, terminated, truncated, info). {OLD_API}"
_MANY_AGENTS = ". If that is one for each of many agents, write it as a PettingZoo ParallelEnv."
_KEEP_OBSERVATIONS = (
    gym.ActionWrapper,
    gym.RewardWrapper,
    wrappers.OrderEnforcing,
    wrappers.TimeLimit,
)


def codecs_for(
    observations: gym.Space, action_space: gym.Space, ignore_keys: Sequence[str]
) -> tuple[Any, Any]:
    check_ignorable(ignore_keys)
    if isinstance(observations, Agents):
        return (AgentCodec(observations),) * 2
    actions = ActionCodec(action_space)
    return ObservationCodec(without(observations, ignore_keys), actions), actions


def form_of(observations: Any) -> Form | None:
    box = getattr(observations, "only_box", None)
    return (box.key, box.shape, box.dtype) if box and math.prod(box.shape) else None


def stacked_frames(env: gym.Env) -> int:
    """The size of the env's frame stack if no outer wrapper can change it, or else 1."""
    while isinstance(env, _KEEP_OBSERVATIONS):
        env = env.env
    return env.stack_size if isinstance(env, wrappers.FrameStackObservation | AtariGame) else 1


class SingleEnv:
    """Checks what the env gives, finds its action mask, and sums the numbers in its `info`.

    Attributes:
        form: That of the observation, if it is a lone Box.
        data: The bytes of the latest observation's arrays.
        arrays: The same as arrays, or None if `form` says all that there is to say of them.
    """

    data: bytes
    arrays: Arrays | None
    info: Mapping  # the latest

    def __init__(
        self, env: gym.Env, index: int, observations: ObservationCodec, actions: ActionCodec
    ) -> None:
        self.env, self._index = env, index
        self._observations, self._actions = observations, actions
        self._has_mask_method = bool(actions.choices) and env.has_wrapper_attr("action_masks")
        self._unchecked = index == 0 and bool(actions.choices)  # warn for only one env
        self._expects_info_mask = False
        self._sums_info = env.unwrapped.metadata.get("sums_info", True)
        self.lives: Any = None  # as the latest `info` gave them
        self.form = form_of(observations)
        self._shape_and_dtype = self.form and self.form[1:]
        # Whether the latest observation was a lone Box, with no mask or lives.
        self._is_plain = False

    @property
    def observation(self) -> Arrays:
        if self.arrays is not None or self.form is None:
            return self.arrays or {}
        return {key: rows[0, ...] for key, rows in as_arrays(self.data, self.form).items()}

    def reset(self, seed: int | None = None) -> None:
        self._steps = 0
        self.info_sums: dict[str, float] = {}
        try:
            result = self.env.reset(seed=seed)
        except (TypeError, ValueError) as error:
            if "unexpected keyword argument" in str(error):
                cause = f"reset must take `seed` and `options`: {error}"
                raise self._fault(f"{cause}. {OLD_API}") from None
            if _is_wrapper_unpack_error(error):
                raise self._fault(_RESET) from None
            raise
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise self._fault(_RESET)
        self._observe(*result)
        if self._unchecked:
            self._unchecked = False
            self._warn_of_unread_mask(result[1])

    def step(self, action: Any) -> Result:
        """This runs for each env in each step, so the usual cases are told apart first."""
        try:
            result = self.env.step(action)
        except (TypeError, ValueError) as error:
            if _is_wrapper_unpack_error(error):
                raise self._fault(_STEP) from None
            raise
        self._steps += 1
        if not isinstance(result, tuple) or len(result) != 5:
            raise self._fault(_STEP)
        observation, reward, terminated, truncated, info = result
        if type(info) is not dict and not isinstance(info, Mapping):
            raise self._fault(
                f"info must be a dict, not {info!r:.60}. Return {{}} if there is none."
            )
        if terminated is not False or truncated is not False:
            terminated = self._flag("terminated", terminated)
            truncated = self._flag("truncated", truncated)
        try:
            reward = float(reward if isinstance(reward, _REALS) else _only_item(reward))
        except (TypeError, ValueError, RuntimeError, OverflowError):
            cause = f"the reward must be one number, not {reward!r:.60}"
            raise self._fault(cause + _MANY_AGENTS * isinstance(reward, Sized)) from None
        if (
            self._is_plain
            and type(observation) is np.ndarray
            and (observation.shape, observation.dtype) == self._shape_and_dtype
            and not (info and (MASK in info or "lives" in info))
        ):
            self.data, self.info = observation.tobytes(), info
        else:
            self._observe(observation, info, terminated, truncated)
        if info and self._sums_info:
            sums = self.info_sums
            for key, number in numbers_in(info).items():
                if key in sums or len(sums) <= MAX_KEYS:
                    sums[key] = sums.get(key, 0.0) + number
        return self.data, reward, terminated, truncated

    def _observe(
        self, observation: Any, info: Mapping, terminated: bool = False, truncated: bool = False
    ) -> None:
        self.info = info
        self.lives, ended = info.get("lives"), terminated or truncated
        mask = info.get(MASK) if self._actions.choices else None
        if mask is None and self._has_mask_method and not terminated:
            # A time-out bootstraps over the legal actions. An env at its data's end may raise.
            with suppress(Exception) if truncated else nullcontext():
                method = self.env.get_wrapper_attr("action_masks")
                mask = method() if callable(method) else method
        if mask is not None and self._observations.has_candidates:
            warn_once(
                f"The env has both {CANDIDATES} and a mask. Pass the mask to `act` too, "
                f"and give an exported policy only the {CANDIDATES} that the mask allows."
            )
        if mask is None and self._expects_info_mask and not ended:
            self._expects_info_mask = False
            log.warning(
                f"The env gave info[{MASK!r}] on reset but not on a step. "
                "There, every action counts as legal."
            )
        try:
            arrays = self._observations.encode(observation, mask)
            if self._actions.choices and not ended:
                self._observations.check_playable(arrays)
        except InputError as error:
            raise self._fault(str(error)) from None
        self.data = b"".join([x.tobytes() for x in arrays.values()])
        self.arrays = None if self.form and len(arrays) == 1 else arrays
        self._is_plain = self.arrays is None and self.lives is None and not self._has_mask_method

    def _warn_of_unread_mask(self, info: Mapping) -> None:
        """Warn of a mask that we don't read: an env that allows illegal actions would hide that."""
        self._expects_info_mask = MASK in info and not self._observations.has_mask
        if MASK in self.observation or self._observations.has_candidates:
            return
        inner = self.env.unwrapped
        keys = {
            key
            for path, _ in walk(getattr(inner, "observation_space", self.env.observation_space))
            for key in path
        }
        for name in (MASK, "action_masks", CANDIDATES):
            if name in keys or name in info or hasattr(inner, name):
                log.warning(
                    f"The env has something called {name}, but not where legal actions are read, "
                    "so every action counts as legal. See docs/spaces.md."
                )

    def _flag(self, name: str, value: Any) -> bool:
        if type(value) in (bool, np.bool_):
            return bool(value)
        with suppress(TypeError, ValueError, RuntimeError):
            if (flag := _only_item(value)) in (0, 1):
                return bool(flag)
        cause = f"{name} must be True or False, not {value!r:.60}"
        raise self._fault(cause + _MANY_AGENTS * isinstance(value, list | tuple | dict))

    def _fault(self, cause: str) -> InputError:
        return InputError(f"Env {self._index}, step {self._steps} of its episode: {cause}")


def _only_item(value: Any) -> Any:
    """The one element of a scalar, list, array or tensor."""
    return (value if hasattr(value, "item") else np.asarray(value)).item()


def _is_wrapper_unpack_error(error: Exception) -> bool:
    """Whether a wrapper failed to unpack what the env inside it returned."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    in_wrapper = isinstance(frame.f_locals.get("self"), gym.Wrapper)
    return "unpack" in str(error) and in_wrapper and frame.f_code.co_name in ("reset", "step")
