"""The back end for a TorchRL `EnvBase`, with its transforms."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.envs import (
    EnvBase,
    ObservationNorm,
    ParallelEnv,
    SerialEnv,
    StepCounter,
    Transform,
    TransformedEnv,
    VecNorm,
    VecNormV2,
)

from lit_rl.envs.batched import BatchedEnvs, Transition, copied
from lit_rl.envs.commands import Command, layers_of
from lit_rl.envs.recipe import EnvRecipe
from lit_rl.envs.single import OLD_API
from lit_rl.envs.spaces.batches import Tensors
from lit_rl.envs.torchrl_specs import Translator
from lit_rl.envs.wrappers import FOR_OBSERVATIONS, FOR_REWARDS, has_running_statistics
from lit_rl.utils.errors import InputError
from lit_rl.utils.transfers import CPU


def batched(recipe: EnvRecipe, first: EnvBase, num_envs: int) -> EnvBase:
    """Return a batched env unchanged, or else a `SerialEnv` of `num_envs` copies."""
    if first.batch_size:
        return first
    first.close(raise_if_closed=False)
    return SerialEnv(num_envs, [recipe.from_index(i).make_unwrapped for i in range(num_envs)])


class TorchRLEnvs(BatchedEnvs):
    name, gives_tensors = "torchrl", True

    def __init__(self, recipe: EnvRecipe, first: Any, num_envs: int) -> None:
        _check_usable(recipe, first)
        self.translator = Translator(first, recipe.ignore_keys)
        self._is_stateless = not recipe.takes("env_index") and _steps_any_batch(first, num_envs)
        self._env = first if self._is_stateless else batched(recipe, first, num_envs)
        size = num_envs if self._is_stateless else self._env.batch_size[0]
        seen = self._started(0, size)  # this also initialises lazy transforms
        of_env = next(iter(seen.values(include_nested=True, leaves_only=True))).device or CPU
        super().__init__(self.translator.observations, size, of_env, recipe.device)
        self._layers = list(layers_of(self._env))
        self._frozen: list[Any] = []  # the transforms that we froze, and not the user
        self._is_set_up = False
        self.unsaved_statistics = [x for x in map(_refusal_of, self._modules()) if x]
        limits = (x.max_steps or 0 for x in self._modules() if isinstance(x, StepCounter))
        self.time_limit = max(limits, default=0)
        how = "one by one" if isinstance(self._layers[-1], SerialEnv) else "as one batch"
        self.summary = f"stepped {how} through TorchRL, on {self.device}"

    def command(self, command: Command) -> list[Any]:
        inner = self._layers[-1]
        if isinstance(inner, SerialEnv):
            return [command.apply(each) for each in inner._envs]
        if isinstance(inner, ParallelEnv) and command.is_setting:
            raise InputError("A ParallelEnv passes no attribute on. Call a method with call_envs.")
        return [command._replace(in_place=True).apply(self._env)]

    def statistics(self) -> dict[str, Any]:
        if not isinstance(self._env, TransformedEnv | SerialEnv | ParallelEnv):
            return {}
        with warnings.catch_warnings(action="ignore"):
            return copied(_only_tensors(self._env.state_dict()))

    def load_statistics(self, saved: Mapping[str, Any], frozen: bool = False) -> None:
        if not saved:
            return
        while self._frozen:
            self._frozen.pop().unfreeze()
        for module in [] if self._is_set_up else self._modules():
            if isinstance(module, VecNorm):  # it makes its statistics when it first sees a reward
                module.forward(module.parent.fake_tensordict()["next"])
        self._is_set_up = True
        with warnings.catch_warnings(action="ignore"):
            self._env.load_state_dict(_overlaid(self._env.state_dict(), saved))
        for module in self._modules() if frozen else []:
            if hasattr(type(module), "freeze") and not getattr(module, "frozen", False):  # VecNorm
                module.freeze()
                self._frozen.append(module)

    def close(self) -> None:
        self._env.close(raise_if_closed=False)

    def _modules(self) -> list[Any]:
        envs = [self._env, *(x._envs if isinstance(x := self._layers[-1], SerialEnv) else [])]
        return [module for env in envs for module in env.modules()]

    def _started(self, seed: int, size: int) -> TensorDictBase:
        self._env.set_seed(seed)  # TorchRL derives the other envs' seeds from it
        return self._env.reset(TensorDict(batch_size=[size]) if self._is_stateless else None)

    def _reset(self, seeds: Sequence[int]) -> Tensors:
        self._current = self._started(seeds[0], self.num_envs)
        return self._observe(self._current)

    def _step(self, action: Any) -> Transition:
        self.translator.write_action(self._current, action)
        stepped, self._current = self._env.step_and_maybe_reset(self._current)
        following = stepped["next"]
        reward = self._column("reward", following["reward"], torch.float64)
        done, terminated = (
            self._column(x, following[x], torch.bool) for x in ("done", "terminated")
        )
        reached = self._observe(following)
        if not done.is_cpu or done.any():  # an autoresetting env's final observation is NaN
            for key, x in reached.items():
                is_missing = x.isnan() & done.view(-1, *[1] * (x.ndim - 1))
                reached[key] = torch.where(is_missing, self._observation[key], x)
        latest = self._observe(self._current)
        return Transition(latest, reached, reward, terminated, done & ~terminated, {})

    def _observe(self, steps: TensorDictBase) -> Tensors:
        return self._encoder.encode(self.translator.observations_in(steps), self.num_envs)

    def _generators(self) -> dict[str, torch.Generator]:
        return {k: x for k, x in vars(self._layers[-1]).items() if isinstance(x, torch.Generator)}

    def _state(self) -> Any:
        if not self._is_stateless:
            return "a TorchRL env that keeps its own state can't be saved"
        generators = {name: x.get_state() for name, x in self._generators().items()}
        return copied(self._current.to_dict()), generators, self.statistics()

    def _restore(self, state: Any) -> None:
        current, generators, statistics = state
        current = copied(current, like=self._current.to_dict())
        self._current = TensorDict(current, [self.num_envs], device=self._current.device)
        for name, generator in self._generators().items():
            generator.set_state(generators[name])
        self.load_statistics(statistics)


def _check_usable(recipe: EnvRecipe, env: Any) -> None:
    if not isinstance(env, EnvBase):
        remedy = ""
        if any(kind.__module__.split(".")[0] == "gym" for kind in type(env).__mro__):
            remedy = f" It is for the old gym package. {OLD_API}"
        elif hasattr(env, "num_envs"):
            remedy = (
                " A batched one needs single_observation_space and single_action_space. "
                "If this is another library's wrapper, give the env inside it."
            )
        raise InputError(
            f"The env is a {type(env).__name__}, not a Gymnasium or TorchRL env.{remedy}"
        )
    if recipe.wrappers:
        raise InputError("data.wrappers are for Gymnasium envs. Give a TorchRL env transforms.")
    if len(env.batch_size) > 1:
        raise InputError(f"A TorchRL env may have one batch dimension, not {env.batch_size}")
    if env.reward_keys != ["reward"]:
        raise InputError(f"A TorchRL env must have one `reward`, not {env.reward_keys}")


def _refusal_of(module: Any) -> str | None:
    """For a transform with statistics of the run's data, which `load` and `export` would lack."""
    name = type(module).__name__
    if isinstance(module, VecNorm | VecNormV2):
        pairs = zip(module.in_keys, module.out_keys, strict=True)
        keys = [x for x, written in pairs if x != "reward" or written == x]
        keys = [] if module.frozen else keys
    elif isinstance(module, ObservationNorm):
        # `init_stats` fills an `UninitializedBuffer`, which leaves this mark. Constants are fine.
        keys = module.in_keys if hasattr(module.loc, "_is_buffer") else []
    elif isinstance(module, ParallelEnv) and "VecNorm" in repr(module):  # it is in the workers
        name, keys = "VecNorm", ["observation"]
    elif isinstance(module, Transform) and not type(module).__module__.startswith("torchrl."):
        keys = (module.in_keys or ["observation"]) if has_running_statistics(module) else []
    else:
        keys = []
    if not keys:
        return None
    settings = sorted({FOR_REWARDS if key == "reward" else FOR_OBSERVATIONS for key in keys})
    return (
        f"The transform {name} scales by statistics that a saved policy would not have. "
        f"Remove it, and use {', and '.join(settings)}."
    )


def _steps_any_batch(env: EnvBase, size: int) -> bool:
    """Whether all its state is in the TensorDict, and it and its transforms take a batch."""
    if env.batch_locked or env.batch_size:
        return False
    try:
        env.set_seed(0)
        first = env.reset(TensorDict(batch_size=[size])).update(env.full_action_spec.zero([size]))
        return env.step(first)["next", "reward"].shape[:1] == (size,)
    except (RuntimeError, ValueError, LookupError, TypeError):
        return False


def _only_tensors(state: Mapping[str, Any]) -> dict[str, Any]:
    """Keep only initialised tensors, since a checkpoint can't hold arbitrary objects."""
    nested = {key: _only_tensors(x) for key, x in state.items() if isinstance(x, Mapping)}
    tensors = {key: x for key, x in state.items() if torch.is_tensor(x)}
    ready = {key: x for key, x in tensors.items() if not torch.nn.parameter.is_lazy(x)}
    return ready | {key: x for key, x in nested.items() if x}


def _overlaid(own: Any, saved: Any) -> Any:
    """Merge `saved` into `own`. If the batch size differs, per-env statistics are averaged."""
    if isinstance(own, Mapping):
        return {key: _overlaid(x, saved[key]) if key in saved else x for key, x in own.items()}
    if not torch.is_tensor(own) or (own.ndim, own.shape[1:]) != (saved.ndim, saved.shape[1:]):
        return own
    if own.shape != saved.shape:
        saved = saved.float().mean(0).to(own.dtype).expand_as(own).contiguous()
    return copied(saved, like=own)
