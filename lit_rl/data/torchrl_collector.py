"""TorchRL's own collectors in place of ours."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.envs import EnvBase, GymWrapper, SerialEnv

from lit_rl.data.layout import tensordict
from lit_rl.envs.batch import check_finite
from lit_rl.envs.batched_ends import EndWatch
from lit_rl.envs.recipe import EnvRecipe
from lit_rl.envs.single import SingleEnv, codecs_for
from lit_rl.envs.spaces.batches import Faults
from lit_rl.envs.spaces.observations import MASK, is_observation_key
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.envs.torchrl_envs import batched
from lit_rl.envs.torchrl_specs import Translator
from lit_rl.networks.normalizer import Normalizer
from lit_rl.policy.policy import Policy
from lit_rl.utils.errors import InputError
from lit_rl.utils.process_state import EnvGlobals, TorchStream
from lit_rl.utils.seeding import Stream, spawn_seed
from lit_rl.utils.transfers import CPU


class TorchRLCollector:
    """A `Collector`, or with workers a `MultiSyncCollector`, giving batches in our layout.

    `translator` is that of a TorchRL env, and None for a Gymnasium env.
    """

    def __init__(
        self,
        recipe: EnvRecipe,
        translator: Translator | None,
        policy: Policy,
        shape: tuple[int, int],
        workers: int,
        env_globals: EnvGlobals,
    ) -> None:
        if not policy.observations.fixed_size:
            raise InputError("TorchRL's collectors take no sets, graphs or lists of legal actions")
        if workers and shape[0] % workers:
            raise InputError(f"data.num_envs must be a multiple of data.num_workers, {workers}")
        self._policy, self._shape, self._env_globals = policy, shape, env_globals
        self._actor = _Actor(policy, translator or _Untranslated())
        self._lengths = torch.zeros(shape[0])
        self._ends = EndWatch(self._lengths, Faults("Env")) if translator else None
        make = _torchrl_envs if translator else _gymnasium_envs
        each, portable = shape[0] // (workers or 1), recipe.portable()
        makers = [partial(make, portable.from_index(x), each) for x in range(0, shape[0], each)]
        options: dict[str, Any] = {"frames_per_batch": shape[0] * shape[1], "trust_policy": True}
        options["auto_register_policy_transforms"] = False
        with env_globals:
            self.inner: Any = (
                MultiSyncCollector(makers, self._actor, cat_results=0, **options)
                if workers
                else Collector(makers[0], self._actor, **options)
            )

    def set_seed(self, seed: int) -> None:
        self._actor.stream = TorchStream(spawn_seed(seed, Stream.RANK))
        self._lengths = torch.zeros_like(self._lengths)
        if self._ends is not None:
            self._ends.note_reset()
        with self._env_globals:
            self.inner.set_seed(seed)
            self.inner.reset()

    def __iter__(self) -> Iterator[TensorDictBase]:
        batches = iter(self.inner)
        while True:
            self._actor.follow(self._policy)
            if isinstance(self.inner, MultiSyncCollector):
                self.inner.update_policy_weights_()
            with self._env_globals:
                batch = next(batches)
            yield self._in_our_layout(batch)

    def shutdown(self) -> None:
        self.inner.shutdown()

    def _in_our_layout(self, batch: TensorDictBase) -> TensorDictBase:
        if batch.shape != self._shape:
            raise InputError(f"The env is a batch of {batch.shape[0]}: set data.num_envs to that")

        def arrays(steps: TensorDictBase, **columns: torch.Tensor) -> Arrays:
            flat = self._actor.translator.read(steps)
            flat |= {key: item.flatten(0, 1).cpu().numpy().copy() for key, item in columns.items()}
            check_finite(flat, "in a batch of TorchRL's collector", self._shape[1])
            return {key: item.reshape(*self._shape, *item.shape[1:]) for key, item in flat.items()}

        after = batch["next"]
        ends = {
            key: after[key].reshape(*self._shape, 1) for key in ("reward", "done", "terminated")
        }
        following = arrays(after, truncated=ends["done"] & ~ends["terminated"], **ends)
        if self._ends is not None:
            for done in torch.from_numpy(following["done"][..., 0].T):
                self._ends.note_step(done, self._lengths + 1)
                self._lengths = (self._lengths + 1).masked_fill(done, 0)
        current = arrays(batch, action=batch["sample"])
        return tensordict(current, self._shape, next=tensordict(following, self._shape))


class _Actor(nn.Module):
    """A CPU copy of the policy. Its normalisers are buffers, so TorchRL syncs them to workers."""

    def __init__(self, policy: Policy, translator: Any) -> None:
        super().__init__()
        self.policy, self.translator = copy.deepcopy(policy).cpu(), translator
        self.policy.normalizers.keep_on(CPU)
        self.stream: TorchStream | None = None  # a separate RNG, since an env may reseed torch's
        for module in self.policy.modules():
            if isinstance(module, Normalizer):
                for name in ("mean", "std"):
                    module.register_buffer(name, vars(module).pop(name).clone())

    @torch.no_grad()
    def follow(self, policy: Policy) -> None:
        for name, tensor in [*self.policy.named_parameters(), *self.policy.named_buffers()]:
            owner, _, attribute = name.rpartition(".")
            tensor.copy_(getattr(policy.get_submodule(owner), attribute))

    def forward(self, steps: TensorDictBase) -> TensorDictBase:
        observations = self.translator.read(steps, live=True)
        check_finite(observations, "under TorchRL's collector")
        self.stream = self.stream or TorchStream(int(torch.randint(2**31, ())))  # in a worker
        samples, _ = self.stream.swapped_for(self.policy.choose)(observations)
        self.translator.write(steps, samples)
        return steps.set("sample", torch.from_numpy(samples))


class _Untranslated:
    """For `_Encoded` envs, whose TensorDicts already hold our arrays."""

    def read(self, steps: TensorDictBase, live: bool = False) -> Arrays:
        keys = [key for key in steps.keys() if is_observation_key(key)]  # noqa: SIM118
        return {key: steps[key].flatten(0, steps.ndim - 1).numpy().copy() for key in keys}

    def write(self, steps: TensorDictBase, samples: np.ndarray) -> None:
        steps["action"] = torch.from_numpy(samples)


class _Encoded(gym.Env):
    """A Gymnasium env with encoded observations, which takes the policy's flat action vector."""

    def __init__(self, recipe: EnvRecipe) -> None:
        env = recipe.make()
        observations, self._actions = codecs_for(
            env.observation_space, env.action_space, recipe.ignore_keys
        )
        self._env = SingleEnv(env, 0, observations, self._actions)
        self.action_space = gym.spaces.Box(-np.inf, np.inf, (self._actions.width,))
        example, _ = self.reset(seed=0)
        self.observation_space = gym.spaces.Dict({k: _any_like(x) for k, x in example.items()})

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Arrays, dict]:
        self._env.reset(seed)
        return self._observation(), {}

    def step(self, action: np.ndarray) -> tuple[Arrays, float, bool, bool, dict]:
        decoded = self._actions.decode(action.reshape(1, -1))[0]
        _, reward, terminated, truncated = self._env.step(decoded)
        return self._observation(), reward, bool(terminated), bool(truncated), {}

    def close(self) -> None:
        self._env.env.close()

    def _observation(self) -> Arrays:
        """TorchRL's specs are fixed, so an env with discrete actions always gets a mask."""
        options = sum(self._actions.choices)
        return ({MASK: np.ones(options, dtype=bool)} if options else {}) | self._env.observation


def _any_like(array: np.ndarray) -> gym.spaces.Box:
    low, high = (
        (-np.inf, np.inf) if array.dtype.kind in "fi" else (0, 1 if array.dtype == bool else 255)
    )
    return gym.spaces.Box(low, high, array.shape, array.dtype.type)


def _gymnasium_env(recipe: EnvRecipe) -> EnvBase:
    return GymWrapper(_Encoded(recipe))


def _gymnasium_envs(recipe: EnvRecipe, count: int) -> EnvBase:
    return SerialEnv(count, [partial(_gymnasium_env, recipe.from_index(i)) for i in range(count)])


def _torchrl_envs(recipe: EnvRecipe, count: int) -> EnvBase:
    return batched(recipe, replace(recipe, size=count).make_unwrapped(), count)
