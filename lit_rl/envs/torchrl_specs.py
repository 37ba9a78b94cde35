"""A TorchRL env's specs as Gymnasium spaces, and its TensorDicts as our arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from tensordict import TensorDictBase
from torchrl import data as specs
from torchrl.envs import EnvBase

from lit_rl.errors import InputError
from lit_rl.spaces.actions import ActionCodec
from lit_rl.spaces.nesting import assemble, pick, walk, without
from lit_rl.spaces.observations import ObservationCodec, stack
from lit_rl.spaces.parts import Arrays

_BOOKKEEPING = ("step_count", "episode_reward", "is_init")  # added by transforms, for logging


class Translator:
    """A lone `observation` or `action` key is the space itself; anything more is a Dict."""

    def __init__(self, env: EnvBase, ignore_keys: Sequence[str]) -> None:
        self._action_spec = env.full_action_spec_unbatched
        seen = env.full_observation_spec_unbatched
        ignored = [*ignore_keys, *(key for key in _BOOKKEEPING if key in seen)]
        observation, self._observation_root = _unwrap(without(_space(seen), ignored), "observation")
        action, self._action_root = _unwrap(_space(self._action_spec, one_hot_ids=True), "action")
        self.actions = ActionCodec(action)
        self.observations = ObservationCodec(observation, self.actions)

    def read(self, steps: TensorDictBase, live: bool = False) -> Arrays:
        """The observations of any batch, as arrays [samples, ...]."""
        steps = steps.reshape(-1).cpu()
        root, space = self._observation_root, self.observations.space
        columns = {path: steps.get((*root, *path)).numpy() for path, _ in walk(space)}
        encoded = []
        for row in range(len(steps)):
            observation = assemble(space, (column[row] for column in columns.values()))
            encoded.append(self.observations.encode(observation))
            if live:
                self.observations.check_playable(encoded[-1])
        return stack(encoded)

    def write(self, steps: TensorDictBase, samples: np.ndarray) -> None:
        actions = self.actions.decode(samples)
        for path, _ in walk(self.actions.space):
            key = (*self._action_root, *path)
            spec = self._action_spec[key]
            values = torch.from_numpy(np.array([pick(action, path) for action in actions]))
            if isinstance(spec, specs.OneHot):
                sizes = spec.nvec if isinstance(spec, specs.MultiOneHot) else [spec.n]
                ids = values.reshape(-1, len(sizes)).T
                values = torch.cat([*map(torch.nn.functional.one_hot, ids, sizes)], dim=1)
            steps.set(key, values.reshape((*steps.shape, *spec.shape)).to(spec.device, spec.dtype))


def _unwrap(space: Any, key: str) -> tuple[Space, tuple[str, ...]]:
    return (space[key], (key,)) if list(space) == [key] else (space, ())


def _space(spec: Any, one_hot_ids: bool = False) -> Space:
    if isinstance(spec, specs.Composite):
        members = [(key, item) for key, item in spec.items() if item is not None]
        return spaces.Dict([(key, _space(item, one_hot_ids)) for key, item in members])
    shape = tuple(spec.shape)
    if isinstance(spec, specs.NonTensor) or -1 in shape:
        return spaces.Text(1)  # refused by its key, unless that is ignored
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
