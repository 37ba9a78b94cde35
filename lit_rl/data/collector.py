"""The default collector: a tight NumPy loop that builds one TensorDict a batch."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from tensordict import TensorDict
from torchrl.collectors import BaseCollector

from lit_rl.data.layout import tensordict
from lit_rl.envs.batch import EnvBatch, Step, check_finite
from lit_rl.envs.info import MAX_KEYS
from lit_rl.errors import CannotRestore
from lit_rl.seeding import Stream, spawn_seed
from lit_rl.spaces.observations import MEMORY, stack
from lit_rl.spaces.parts import Arrays

Choose = Callable[[Arrays], np.ndarray]
_MOST_INFO_ARRAYS = 4 * MAX_KEYS  # past the limit of what is logged, so that it is noticed


class FastCollector(BaseCollector):
    """Yields [envs, steps] batches in TorchRL's layout, without end.

    A batch holds raw observations, the policy's unclipped `action`, and under `next` the
    observation that followed, `reward`, `terminated`, `truncated` and `done`. The numbers in an
    episode's last `info`, and their sums, are under `("next", "info")`, and NaN at other steps.
    """

    def __init__(self, envs: EnvBatch, actor: Callable[[Arrays], Choose], steps: int) -> None:
        super().__init__()
        self.envs, self.actor, self.steps = envs, actor, steps
        self.frames_per_batch = envs.num_envs * steps
        self.total_frames = -1
        self._steps_taken = 0
        self._observation: Arrays = {}

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Start new episodes, each env on a stream of its own."""
        seeds = [spawn_seed(seed, Stream.ENVS, index) for index in range(self.envs.num_envs)]
        self._observation = self.envs.reset(seeds)
        return seeds[-1]

    def iterator(self) -> Iterator[TensorDict]:
        while True:
            yield self._collect()

    def shutdown(
        self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True
    ) -> None:
        """Nothing to do: the envs belong to the caller."""

    def state_dict(self) -> OrderedDict[str, Any]:
        return OrderedDict(
            steps_taken=self._steps_taken,
            observation=self._observation,
            backend=self.envs.name,
            envs=self.envs.state(),
        )

    def load_state_dict(self, state_dict: OrderedDict[str, Any]) -> None:
        if state_dict["backend"] != self.envs.name:
            raise CannotRestore("the envs now run on another back end")
        self.envs.restore(state_dict["envs"])
        self._steps_taken, self._observation = state_dict["steps_taken"], state_dict["observation"]

    def _collect(self) -> TensorDict:
        seen, actions, steps = [], [], []
        choose = self.actor(self._observation)
        for _ in range(self.steps):
            self._check_finite(self._observation)
            action = choose(self._observation)
            step = self.envs.step(action)
            self._steps_taken += 1
            self._check_finite({"reward": step.reward})
            if step.final_info:
                self._check_finite(step.next_observation)
            seen.append(self._observation)
            actions.append(action)
            steps.append(step)
            self._observation = step.observation
        self._check_finite(self._observation)
        return _as_batch(seen, actions, steps)

    def _check_finite(self, arrays: Arrays) -> None:
        check_finite(arrays, f"step {self._steps_taken} of the run")


def _as_batch(seen: list[Arrays], actions: list[np.ndarray], steps: list[Step]) -> TensorDict:
    shape = (len(actions[0]), len(steps))
    following = stack([step.next_observation for step in steps], axis=1)
    for name in ("reward", "terminated", "truncated"):
        following[name] = np.stack([getattr(step, name) for step in steps], axis=1)[..., None]
    following["done"] = following["terminated"] | following["truncated"]
    if len(lost := [step.life_lost for step in steps if step.life_lost is not None]) == len(steps):
        following["life_lost"] = np.stack(lost, axis=1)[..., None]
    info: Arrays = {}
    for time, step in enumerate(steps):
        for index, numbers in step.final_info.items():
            for key, number in numbers.items():
                if key not in info and len(info) < _MOST_INFO_ARRAYS:
                    info[key] = np.full(shape, np.nan)
                if key in info:
                    info[key][index, time] = number

    if MEMORY in following:  # the policy's state has come off the end of its action vector
        actions = [action[:, : -following[MEMORY].shape[-1]] for action in actions]
    current = stack(seen, axis=1) | {"action": np.stack(actions, axis=1)}
    after = tensordict(following, shape, info=tensordict(info, shape))
    return tensordict(current, shape, next=after)
