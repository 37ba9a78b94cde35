"""One Gymnasium env, with its observations encoded and its outputs checked."""

import traceback
from collections import defaultdict
from collections.abc import Mapping, Sequence, Sized
from contextlib import nullcontext, suppress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.utils.env_checker import data_equivalence

from lit_rl.envs.atari import AtariGame
from lit_rl.envs.commands import Command
from lit_rl.envs.info import MAX_KEYS, numbers_in
from lit_rl.envs.spaces.actions import ActionCodec
from lit_rl.envs.spaces.agent_codec import AgentCodec
from lit_rl.envs.spaces.agents import Agents
from lit_rl.envs.spaces.nesting import walk, without
from lit_rl.envs.spaces.observations import CANDIDATES, MASK, ObservationCodec, check_ignorable
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.envs.trace import (
    ANOTHER_WAY,
    BEFORE_RESET,
    MAX_STEPS,
    EpisodeTrace,
    generator_state,
    replaying,
)
from lit_rl.utils.errors import CannotRestore, InputError
from lit_rl.utils.notices import log, warn_once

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


def stacked_frames(env: gym.Env) -> int:
    """The size of the env's frame stack if no outer wrapper can change it, or else 1."""
    while isinstance(env, _KEEP_OBSERVATIONS):
        env = env.env
    return env.stack_size if isinstance(env, wrappers.FrameStackObservation | AtariGame) else 1


class SingleEnv:
    """Checks what the env gives, finds its action mask, and keeps a trace of its episode."""

    observation: Arrays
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
        self._settings: dict[str, Any] = {}  # the latest value of each, by name
        self._trace = EpisodeTrace(None, None)

    def command(self, command: Command) -> Any:
        result = command.apply(self.env)
        if command.is_setting:
            self._settings[command.name] = value = command.arguments[0]
            self._trace.settings.append((self._trace.steps, command.name, value))
        return result

    def reset(self, seed: int | None = None) -> None:
        self._trace = EpisodeTrace.before_reset(self.env, seed)
        self._trace.settings += [(BEFORE_RESET, *item) for item in self._settings.items()]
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
        self._trace.record_result(self.observation)
        if self._unchecked:
            self._unchecked = False
            self._warn_of_unread_mask(result[1])

    def step(self, action: Any, sample: np.ndarray) -> tuple[float, bool, bool, dict]:
        """`action` is the decoded `sample`. The last result is the numbers in its `info`."""
        try:
            result = self.env.step(action)
        except (TypeError, ValueError) as error:
            if _is_wrapper_unpack_error(error):
                raise self._fault(_STEP) from None
            raise
        self._trace.record(sample)
        if not isinstance(result, tuple) or len(result) != 5:
            raise self._fault(_STEP)
        observation, reward, terminated, truncated, info = result
        if not isinstance(info, (dict, Mapping)):
            raise self._fault(
                f"info must be a dict, not {info!r:.60}. Return {{}} if there is none."
            )
        if type(terminated) is not bool or type(truncated) is not bool:
            terminated = self._flag("terminated", terminated)
            truncated = self._flag("truncated", truncated)
        try:
            reward = float(reward if isinstance(reward, float) else _only_item(reward))
        except (TypeError, ValueError, RuntimeError):
            cause = f"the reward must be one number, not {reward!r:.60}"
            raise self._fault(cause + _MANY_AGENTS * isinstance(reward, Sized)) from None
        self._trace.total_reward += reward
        self._observe(observation, info, terminated, truncated)
        self._trace.record_result(self.observation, reward)
        if not info:
            return reward, terminated, truncated, {}
        numbers, sums = numbers_in(info), self.info_sums
        for key, number in numbers.items() if self._sums_info else ():
            if key in sums or len(sums) <= MAX_KEYS:
                sums[key] = sums.get(key, 0.0) + number
        return reward, terminated, truncated, numbers

    def state(self) -> dict[str, Any]:
        """The episode's trace, with the observation and RNG state that a replay must reach."""
        now = {"observation": self.observation, "np_random": generator_state(self.env)}
        return self._trace.state() | now

    def restore(self, saved: dict[str, Any]) -> None:
        if saved["steps"] > MAX_STEPS:
            raise CannotRestore(f"an episode is longer than {MAX_STEPS:,} steps")
        with replaying():
            expected = saved["checksums"]
            # Without a checksum for each step, the env must first repeat ever longer beginnings.
            while len(expected) <= saved["steps"]:
                self._replay(saved, expected, steps=2 * len(expected))
                expected = self._trace.state()["checksums"]
            self._replay(saved, expected, saved["steps"])
        if not data_equivalence(self.state(), saved | {"checksums": expected}, exact=True):
            raise CannotRestore(ANOTHER_WAY)

    def _replay(self, saved: dict[str, Any], expected: np.ndarray, steps: int) -> None:
        settings = defaultdict(list)
        for step, *setting in saved["settings"]:
            settings[step].append(Command.setting(*setting))

        def check_and_set(step: int) -> None:
            if 0 <= step < len(expected) and self._trace.checksums[step] != expected[step]:
                raise CannotRestore(ANOTHER_WAY)
            for command in settings[step]:
                self.command(command)

        self._settings = {}
        check_and_set(BEFORE_RESET)
        if saved["generator"] is not None:
            self.reset(0)  # some envs set themselves up in their first, seeded reset
            self.env.unwrapped.np_random.bit_generator.state = saved["generator"]
        self.reset(saved["seed"])
        check_and_set(0)
        samples = saved["samples"].reshape(saved["steps"], self._actions.width)[:steps]
        for sample, action in zip(samples, self._actions.decode(samples), strict=True):
            if not self._observations.allows(self.observation, sample):
                raise RuntimeError("an action has become illegal")
            if any(self.step(action, sample)[1:3]):
                raise RuntimeError("it ended early")
            check_and_set(self._trace.steps)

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
            self.observation = self._observations.encode(observation, mask)
            if self._actions.choices and not ended:
                self._observations.check_playable(self.observation)
        except InputError as error:
            raise self._fault(str(error)) from None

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
        with suppress(TypeError, ValueError, RuntimeError):
            if (flag := _only_item(value)) in (0, 1):
                return bool(flag)
        cause = f"{name} must be True or False, not {value!r:.60}"
        raise self._fault(cause + _MANY_AGENTS * isinstance(value, list | tuple | dict))

    def _fault(self, cause: str) -> InputError:
        return InputError(f"Env {self._index}, step {self._trace.steps} of its episode: {cause}")


def _only_item(value: Any) -> Any:
    """The one element of a scalar, list, array or tensor."""
    return (value if hasattr(value, "item") else np.asarray(value)).item()


def _is_wrapper_unpack_error(error: Exception) -> bool:
    """Whether a wrapper failed to unpack what the env inside it returned."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    in_wrapper = isinstance(frame.f_locals.get("self"), gym.Wrapper)
    return "unpack" in str(error) and in_wrapper and frame.f_code.co_name in ("reset", "step")
