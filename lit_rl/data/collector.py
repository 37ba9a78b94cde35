"""The default collector: a tight NumPy loop that builds one TensorDict a batch."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from tensordict import TensorDict
from torchrl.collectors import BaseCollector

from lit_rl.data.layout import tensordict
from lit_rl.envs.batch import EnvBatch, Step, check_finite
from lit_rl.envs.info import MAX_KEYS
from lit_rl.envs.trace import ANOTHER_WAY, replaying
from lit_rl.errors import CannotRestore
from lit_rl.process_state import EnvGlobals
from lit_rl.seeding import Stream, spawn_seed
from lit_rl.spaces.observations import MEMORY, stack
from lit_rl.spaces.parts import Arrays

Choose = Callable[[Arrays], np.ndarray]
_STEPS_BETWEEN_ANCHORS = 256
_MOST_INFO_ARRAYS = 4 * MAX_KEYS  # past the limit of what is logged, so that it is noticed


class FastCollector(BaseCollector):
    """Yields [envs, steps] batches in TorchRL's layout, without end.

    A batch holds raw observations, the policy's unclipped `action`, and under `next` the
    observation that followed, `reward`, `terminated`, `truncated` and `done`. The numbers in an
    episode's last `info`, and their sums, are under `("next", "info")`, and NaN at other steps.
    """

    def __init__(
        self, envs: EnvBatch, actor: Callable[[Arrays], Choose], steps: int, env_globals: EnvGlobals
    ) -> None:
        super().__init__()
        self.envs, self.actor, self.steps, self._env_globals = envs, actor, steps, env_globals
        self.frames_per_batch = envs.num_envs * steps
        self.total_frames = -1
        self._steps_taken = 0
        self._observation: Arrays = {}
        # Envs that fail can't say where they were, and asking before each batch would be slow.
        self._anchor: OrderedDict[str, Any] | None = None  # a recent `state_dict`
        self._actions_since: list[np.ndarray] = []
        self._before_batch: tuple[int, Arrays] = 0, {}  # the steps taken, and the observation

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Start new episodes, each env on a stream of its own."""
        seeds = [spawn_seed(seed, Stream.ENVS, index) for index in range(self.envs.num_envs)]
        self.note_change()
        with self._env_globals:
            self._observation = self.envs.reset(seeds)
        return seeds[-1]

    def note_change(self) -> None:
        """Call this when the envs change in a way that their actions would not repeat."""
        self._anchor = None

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
            random=self._env_globals.state_dict(),
        )

    def state_before_batch(self) -> dict[str, Any] | None:
        """The state before the latest batch, as an earlier state and the actions since."""
        if self._anchor is None:
            return None
        steps, observation = self._before_batch
        actions = np.array(self._actions_since[: steps - self._anchor["steps_taken"]])
        return self._anchor | {"steps_taken": steps, "observation": observation, "actions": actions}

    def load_state_dict(self, state_dict: OrderedDict[str, Any]) -> None:
        if state_dict["backend"] != self.envs.name:
            raise CannotRestore("the envs now run on another back end")
        self.note_change()
        with self._env_globals:
            self.envs.restore(state_dict["envs"])
        self._env_globals.load_state_dict(state_dict["random"])
        if len(actions := state_dict.get("actions", [])):
            self._replay(actions, state_dict["observation"])
        self._steps_taken, self._observation = state_dict["steps_taken"], state_dict["observation"]

    def _replay(self, actions: np.ndarray, expected: Arrays) -> None:
        # Batch by batch, as they were taken: NumPy drops a spare Gaussian draw at each swap.
        for first in range(0, len(actions), self.steps):
            with self._env_globals, replaying():
                for action in actions[first : first + self.steps]:
                    reached = self.envs.step(action).observation
        if not data_equivalence(reached, expected, exact=True):
            raise CannotRestore(ANOTHER_WAY)

    def _collect(self) -> TensorDict:
        if self._anchor is None or len(self._actions_since) >= _STEPS_BETWEEN_ANCHORS:
            self.note_change()  # in case the envs fail to answer
            self._anchor, self._actions_since = self.state_dict(), []
        self._before_batch = self._steps_taken, self._observation
        choose = self._env_globals.torch_stream.swapped_for(self.actor(self._observation))
        seen, actions, steps = [], [], []
        with self._env_globals:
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
        self._actions_since += actions
        return _as_batch(seen, actions, steps)

    def _check_finite(self, arrays: Arrays) -> None:
        check_finite(arrays, f"step {self._steps_taken} of the run")


def _as_batch(seen: list[Arrays], actions: list[np.ndarray], steps: list[Step]) -> TensorDict:
    shape = (len(actions[0]), len(steps))
    following = stack([step.next_observation for step in steps], axis=1)
    for name in ("reward", "terminated", "truncated"):
        following[name] = np.stack([getattr(step, name) for step in steps], axis=1)[..., None]
    following["done"] = following["terminated"] | following["truncated"]
    for name in ("life_lost", "failed"):
        if all(getattr(step, name) is not None for step in steps):
            following[name] = np.stack([getattr(step, name) for step in steps], axis=1)[..., None]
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
