"""A TorchRL env's specs as Gymnasium spaces, and its TensorDicts as our arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from tensordict import TensorDictBase
from torchrl import data as specs
from torchrl.envs import EnvBase

from lit_rl.envs.spaces.actions import ActionCodec
from lit_rl.envs.spaces.batches import BatchDecoder, BatchEncoder, Faults
from lit_rl.envs.spaces.nesting import assemble, pick, walk, without
from lit_rl.envs.spaces.observations import ObservationCodec, check_ignorable
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.utils.errors import InputError
from lit_rl.utils.transfers import CPU

_BOOKKEEPING = ("step_count", "episode_reward", "is_init")  # added by transforms, for logging


class Translator:
    """A lone `observation` or `action` key is the space itself; anything more is a Dict."""

    def __init__(self, env: EnvBase, ignore_keys: Sequence[str]) -> None:
        check_ignorable(ignore_keys)
        self._action_spec = env.full_action_spec_unbatched
        seen = env.full_observation_spec_unbatched
        ignored = [*ignore_keys, *(key for key in _BOOKKEEPING if key in seen)]
        observation, self._observation_root = _unwrap(without(_space(seen), ignored), "observation")
        action, self._action_root = _unwrap(_space(self._action_spec, one_hot_ids=True), "action")
        self.actions = ActionCodec(action)
        self.observations = ObservationCodec(observation, self.actions)

    def observations_in(self, steps: TensorDictBase) -> Any:
        """Nested as the observation space is, for a batch of one dimension."""
        root, space = self._observation_root, self.observations.space
        return assemble(space, (steps.get((*root, *path)) for path, _ in walk(space)))

    def write_action(self, steps: TensorDictBase, action: Any) -> None:
        for path, _ in walk(self.actions.space):
            key = (*self._action_root, *path)
            spec, values = self._action_spec[key], pick(action, path)
            if isinstance(spec, specs.OneHot):
                sizes = spec.nvec if isinstance(spec, specs.MultiOneHot) else [spec.n]
                ids = values.reshape(-1, len(sizes)).T
                values = torch.cat([*map(torch.nn.functional.one_hot, ids, sizes)], dim=1)
            steps.set(key, values.reshape((*steps.shape, *spec.shape)).to(spec.device, spec.dtype))

    def read(self, steps: TensorDictBase, live: bool = False) -> Arrays:
        """The observations of any batch, as arrays [samples, ...]."""
        steps, encoder = steps.reshape(-1), BatchEncoder(self.observations, CPU, Faults("Env"))
        tensors = encoder.encode(self.observations_in(steps), len(steps))
        if live:
            encoder.check_playable(tensors)
        return {key: tensor.numpy() for key, tensor in tensors.items()}

    def write(self, steps: TensorDictBase, samples: np.ndarray) -> None:
        self.write_action(steps, BatchDecoder(self.actions).decode(torch.from_numpy(samples)))


def _unwrap(space: Any, key: str) -> tuple[Space, tuple[str, ...]]:
    return (space[key], (key,)) if list(space) == [key] else (space, ())


def _space(spec: Any, one_hot_ids: bool = False) -> Space:
    if isinstance(spec, specs.Composite):
        members = [(key, item) for key, item in spec.items() if item is not None]
        return spaces.Dict([(key, _space(item, one_hot_ids)) for key, item in members])
    shape = tuple(spec.shape)
    if isinstance(spec, specs.NonTensor) or -1 in shape:
        return spaces.Text(1)  # rejected later with its key named, unless the key is ignored
    if isinstance(spec, specs.OneHot) and one_hot_ids:
        return _space(spec.to_categorical_spec())
    if isinstance(spec, specs.OneHot | specs.Binary) or (spec.dtype == torch.bool and shape):
        return spaces.MultiBinary(list(shape))
    if isinstance(spec, specs.MultiCategorical):
        return spaces.MultiDiscrete(spec.nvec.cpu().expand(shape).numpy())
    if isinstance(spec, specs.Categorical):
        return spaces.MultiDiscrete(np.full(shape, spec.n)) if shape else spaces.Discrete(spec.n)
    dtype = torch.zeros((), dtype=spec.dtype).numpy().dtype
    if isinstance(spec, specs.Bounded):
        low, high = (bound.cpu().expand(shape).numpy() for bound in (spec.low, spec.high))
        return spaces.Box(low, high, shape, dtype)
    if isinstance(spec, specs.Unbounded):
        return (
            spaces.Box(0, 255, shape, dtype)
            if dtype == np.uint8
            else spaces.Box(
                -np.inf, np.inf, shape, np.float32 if dtype == np.float32 else np.float64
            )
        )
    raise InputError(f"The TorchRL spec {type(spec).__name__} is not supported")
