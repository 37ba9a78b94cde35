"""The back end for a Gymnasium `VectorEnv`, and for a simulator that is used like one."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array
from torch import Tensor, nn

from lit_rl.envs import copies
from lit_rl.envs.batched import BatchedEnvs, Transition, copied
from lit_rl.envs.batched_info import FINAL_OBSERVATION, step_numbers
from lit_rl.envs.batched_spaces import single_space
from lit_rl.envs.commands import Command, layers_of, takes_floats
from lit_rl.envs.info import WatchedDict
from lit_rl.envs.recipe import EnvRecipe
from lit_rl.envs.single import codecs_for
from lit_rl.envs.spaces.batches import Tensors, chosen_rows, first_part
from lit_rl.envs.spaces.observations import MASK, ObservationCodec
from lit_rl.envs.wrappers import time_limit, unsaved_statistics
from lit_rl.utils.errors import CannotRestore, InputError
from lit_rl.utils.transfers import CPU, moved
from lit_rl.utils.trees import tree_map

_SYNC_OR_ASYNC = SyncVectorEnv | AsyncVectorEnv
_STATELESS_WRAPPERS = wrappers.OrderEnforcing | wrappers.PassiveEnvChecker
_MASK_METHOD = Command("action_masks")
_STEP_COUNTER = "common_step_counter"  # the curricula of Isaac Lab and mjlab follow it
_LARGEST_SEED = 2**30  # an env may add each copy's index to it, in an int32


class VectorEnvs(BatchedEnvs):
    """The env gives arrays or tensors, and gets its actions as the same kind."""

    name = "vector"

    def __init__(self, recipe: EnvRecipe, env: Any) -> None:
        self._env, self._layers = env, list(layers_of(env))
        self._inner = inner = self._layers[-1]
        declared = _autoreset_mode(env, inner)
        self._mode, self._is_mode_assumed = declared or AutoresetMode.SAME_STEP, declared is None
        self._whole_space = single_space(env, "observation_space")
        action_space = single_space(env, "action_space")
        codec, _ = codecs_for(self._whole_space, action_space, recipe.ignore_keys)
        self._has_choices = bool(codec.actions.choices)
        self._has_mask_method = self._has_choices and self._has(_MASK_METHOD)
        _check_usable(self._layers, codec)
        first = first_part(codec, _parts(env.reset(seed=0), "reset", 2)[0])
        self._env_device = first.device if torch.is_tensor(first) else None  # None for NumPy
        self.gives_tensors = self._env_device is not None
        super().__init__(codec, int(inner.num_envs), self._env_device or CPU, recipe.device)
        self.has_reset_steps = self._mode == AutoresetMode.NEXT_STEP
        # Isaac Lab and mjlab set this flag when the time limit is a true termination.
        cfg, key = getattr(inner, "cfg", None), "is_finite_horizon"
        self._ends_at_limit = cfg.get(key) if isinstance(cfg, Mapping) else getattr(cfg, key, False)
        self.summary = f"stepped as one batch by {type(inner).__name__}, on {self.device}"
        self.unsaved_statistics, self.time_limit = unsaved_statistics(env), time_limit(env)
        copies.claim(inner)

    def command(self, command: Command) -> list[Any]:
        env = self._inner
        if command.owner_in(self._env) is not None or not isinstance(env, _SYNC_OR_ASYNC):
            return [command._replace(in_place=True).apply(self._env)]
        if isinstance(env, SyncVectorEnv):
            return [command.apply(each) for each in env.envs]
        if not self._has(command):  # an error would kill the worker
            raise command.refusal()
        if command.asks_for_float:
            return list(map(takes_floats, env.call("get_wrapper_attr", command.name)))
        if command.is_setting and not callable(env.call("get_wrapper_attr", command.name)[0]):
            env.set_attr(command.name, [command.arguments[0]] * self.num_envs)
            return [None] * self.num_envs
        command.check_may_call()
        return list(env.call(command.name, *command.arguments, **command.keywords))

    def statistics(self) -> dict[str, Any]:
        count = getattr(self._inner, _STEP_COUNTER, None)
        return {_STEP_COUNTER: count} if isinstance(count, int) else {}

    def load_statistics(self, saved: Mapping[str, Any], frozen: bool = False) -> None:
        if _STEP_COUNTER in saved and self.statistics():
            setattr(self._inner, _STEP_COUNTER, int(saved[_STEP_COUNTER]))

    def close(self) -> None:
        copies.release(self._inner)
        if hasattr(self._env, "close"):
            self._env.close()

    def _reset(self, seeds: Sequence[int]) -> Tensors:
        takes_many = isinstance(self._inner, _SYNC_OR_ASYNC)
        seed = list(seeds) if takes_many else seeds[0] % _LARGEST_SEED
        self._has_ended = torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)
        self._has_timed_out = self._has_ended
        return self._observe(*_parts(self._env.reset(seed=seed), "reset", 2))

    def _step(self, action: Any) -> Transition:
        observation, reward, *ends, info = _parts(self._env.step(self._for_env(action)), "step", 5)
        reward = self._column("reward", reward, torch.float64)
        terminated = self._column("terminated", ends[0], torch.bool)
        truncated = self._column("truncated", ends[1], torch.bool)
        if self.has_reset_steps:
            is_real = ~self._has_ended
            terminated, truncated = terminated & is_real, truncated & is_real
            reward = reward.masked_fill(self._has_ended, 0)
        done = terminated | truncated
        if (time_outs := info.get("time_outs")) is not None:  # as rsl_rl marks them
            timed_out = self._column("time_outs", time_outs, torch.bool) & done
            terminated, truncated = terminated & ~timed_out, truncated | timed_out
        terminated = done if self._ends_at_limit else terminated
        outcome = reward, terminated, truncated, step_numbers(info, done)
        latest = reached = self._observe(observation, info)
        if self.has_reset_steps:
            self._has_ended = done
            return Transition(latest, reached, *outcome, is_real)
        if self._mode == AutoresetMode.SAME_STEP:
            if self._is_mode_assumed:
                self._check_it_resets(truncated)
            if not done.is_cpu or done.any():
                reached = chosen_rows(done, self._final_observation(info), latest)
        elif done.any():
            latest = chosen_rows(done, self._reset_some(done), reached)
        return Transition(latest, reached, *outcome)

    def _reset_some(self, rows: Tensor) -> Tensors:
        options = WatchedDict(reset_mask=self._for_env(rows.clone()))
        result = self._env.reset(options=options)
        if not options.was_read:
            raise InputError(
                "The env's autoreset_mode is DISABLED, so its reset must restart only the copies "
                "in options['reset_mask']. It did not read that."
            )
        return self._observe(*_parts(result, "reset", 2))

    def _for_env(self, tensors: Any) -> Any:
        if self._env_device is None:
            return tree_map(Tensor.numpy, tensors)
        return moved(tensors, self._env_device)

    def _observe(self, observation: Any, info: Mapping[str, Any]) -> Tensors:
        return self._encoder.encode(observation, self.num_envs, self._mask(info))

    def _mask(self, info: Mapping[str, Any], may_ask: bool = True) -> Any:
        mask = info.get(MASK) if self._has_choices else None
        if isinstance(mask, Mapping):
            raise InputError(f"A batched env's {MASK} must be one flat array, and not a dict")
        if mask is None and self._has_mask_method and may_ask:
            masks = self.command(_MASK_METHOD)
            return masks[0] if _MASK_METHOD.owner_in(self._env) is not None else masks
        if mask is None or f"_{MASK}" not in info:
            return mask
        is_given = np.asarray(info[f"_{MASK}"])
        given = np.array(list(mask[is_given]))  # an env's list arrives in an array of objects
        whole = np.ones((self.num_envs, *given.shape[1:]), given.dtype)
        whole[is_given] = given
        return whole

    def _final_observation(self, info: Mapping[str, Any]) -> Tensors:
        """If the env gives no final observation, a truncation bootstraps from the previous one."""
        final = next((info[key] for key in FINAL_OBSERVATION if info.get(key) is not None), None)
        if final is None:
            return self._observation
        if isinstance(final, np.ndarray) and final.dtype == object:  # None where none has ended
            ended = np.flatnonzero(np.frompyfunc(lambda x: x is not None, 1, 1)(final))
            space = self._whole_space
            rows: Any = create_empty_array(space, len(ended))
            rows = concatenate(space, final[ended], rows)
            places = np.searchsorted(ended, np.arange(self.num_envs)).clip(max=len(ended) - 1)
            final = tree_map(lambda x: x[places] if isinstance(x, np.ndarray) else x, rows)
        final_info = info.get("final_info")
        mask = self._mask(final_info, may_ask=False) if isinstance(final_info, Mapping) else None
        try:
            return self._encoder.encode(final, self.num_envs, mask)
        except InputError as error:
            raise InputError(f"In the final observation under info: {error}") from None

    def _check_it_resets(self, truncated: Tensor) -> None:
        """Detect an env without autoreset, which stays truncated on consecutive steps."""
        self.faults.check(
            truncated & self._has_timed_out,
            "it timed out again at once, so its step does not reset it. "
            "Wrap it so that it does, or set metadata['autoreset_mode'].",
        )
        self._has_timed_out = truncated & (self._totals["length"] > 0)

    def _has(self, command: Command) -> bool:
        if command.owner_in(self._env) is not None:
            return True
        is_of_single_envs = isinstance(self._inner, _SYNC_OR_ASYNC)
        return is_of_single_envs and all(self._inner.call("has_wrapper_attr", command.name))

    def _state(self) -> Any:
        keeper = next(x for x in self._layers if not isinstance(x, _STATELESS_WRAPPERS))
        if not _saves_its_state(keeper):
            return f"{type(keeper).__name__} has no state_dict and load_state_dict of its own"
        self._keeper = keeper
        return copied(dict(keeper.state_dict())), self._has_ended, self._has_timed_out

    def _restore(self, state: Any) -> None:
        if isinstance(present := self._state(), str):
            raise CannotRestore(present)
        simulator, self._has_ended, self._has_timed_out = copied(state, like=present)
        self._keeper.load_state_dict(simulator)


def _autoreset_mode(env: Any, inner: Any) -> AutoresetMode | None:
    """None for a simulator that declares no mode. Isaac Lab and mjlab use same-step autoreset."""
    if isinstance(inner, _SYNC_OR_ASYNC):
        is_next_step = inner.autoreset_mode == AutoresetMode.NEXT_STEP
        if is_next_step and not getattr(inner, "shared_memory", True):
            raise InputError(
                "Without shared_memory, AsyncVectorEnv may reset a copy twice and drop an action. "
                "Make it with autoreset_mode SAME_STEP, or with shared_memory."
            )
        # Resetting them ourselves avoids reset-only steps, but a wrapper may not support it.
        return AutoresetMode.DISABLED if env is inner and is_next_step else inner.autoreset_mode
    declared = getattr(env, "metadata", {}).get("autoreset_mode")
    if declared is None and not isinstance(env, VectorEnv):
        return None
    try:
        return AutoresetMode(declared)
    except ValueError:
        raise InputError(
            "The env must say when it resets a copy. Set its metadata['autoreset_mode'] to "
            "gymnasium.vector.AutoresetMode.NEXT_STEP, SAME_STEP or DISABLED."
        ) from None


def _check_usable(layers: list[Any], codec: ObservationCodec) -> None:
    if not codec.fixed_size:
        raise InputError(
            "A batched env can't have sets, graphs or lists of legal actions. "
            "Give the single env, and lit_rl makes the copies."
        )
    if any(isinstance(layer, wrappers.TimeLimit) for layer in layers):
        raise InputError(
            "TimeLimit and max_episode_steps are for single envs. A batched one sets `truncated`."
        )
    try:
        inspect.signature(layers[0].reset).bind(seed=0)
    except TypeError:
        raise InputError("A batched env's reset must take the keyword `seed`") from None


def _saves_its_state(env: Any) -> bool:
    """The default `nn.Module.state_dict` does not count: it omits plain tensor attributes."""
    if isinstance(env, nn.Module):
        names = "state_dict", "get_extra_state"
        return any(getattr(type(env), name) is not getattr(nn.Module, name) for name in names)
    return hasattr(env, "state_dict") and hasattr(env, "load_state_dict")


def _parts(result: Any, method: str, count: int) -> tuple[Any, ...]:
    if not (isinstance(result, tuple) and len(result) == count and isinstance(result[-1], Mapping)):
        middle = "rewards, terminated, truncated, " * (count == 5)
        raise InputError(
            f"A batched env's {method} must return the tuple (observations, {middle}info), "
            "with one dict for info"
        )
    return result
