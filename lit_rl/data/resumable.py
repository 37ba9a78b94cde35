"""What our collectors share: seeding the envs, and saving where they are."""

from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.utils.env_checker import data_equivalence
from tensordict import TensorDict
from torchrl.collectors import BaseCollector

from lit_rl.envs.batch import EnvBatch
from lit_rl.envs.info import MAX_KEYS
from lit_rl.envs.spaces.observations import MEMORY
from lit_rl.envs.trace import ANOTHER_WAY, replaying
from lit_rl.utils.errors import CannotRestore
from lit_rl.utils.process_state import EnvGlobals
from lit_rl.utils.seeding import Stream, spawn_seed
from lit_rl.utils.trees import tree_map_only

# `Policy.step` on arrays or on tensors: (observation, state, is_first) to (action, state).
Choose = Callable[[Any, Any, Any], tuple[Any, Any]]
# A step's actions, and a checksum of what came of them, if one was kept.
Taken = tuple[Any, int | None]
MOST_INFO_ARRAYS = 4 * MAX_KEYS  # more than are logged, so that an excess is noticed


class ResumableCollector(BaseCollector):
    """Yields [envs, steps] batches in TorchRL's layout, without end.

    A batch holds raw observations, the policy's unclipped `action`, and under `next` the
    observation that followed, `reward`, `terminated`, `truncated` and `done`. The numbers in an
    episode's last `info`, and their sums, are under `("next", "info")`, and NaN at other steps.
    If the policy has a memory, `memory` holds it before each step, and after it under `next`.

    Args:
        actor: Given the learner's `TorchStream` and a batch's first arguments for a `Choose`,
            returns the one for that batch.
        widths: The sizes of the policy's state, and of the memory that it begins with.
        info_keys: These numbers of each step's `info` go under `("next", STEP_NUMBERS)`, as
            [envs, steps]. They are NaN where a step has none.
    """

    steps_between_snapshots = 256  # with 0, each batch has its own, and no action is replayed

    def __init__(
        self,
        envs: EnvBatch,
        actor: Callable[..., Choose],
        widths: tuple[int, int],
        steps: int,
        env_globals: EnvGlobals,
        info_keys: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self._info_keys = info_keys
        self.envs, self.actor, self.steps, self._env_globals = envs, actor, steps, env_globals
        self.frames_per_batch = envs.num_envs * steps
        self.total_frames = -1
        self._steps_taken = 0
        self._observation: dict[str, Any] = {}
        self._state_width, self._memory_width = widths
        self._policy_state: tuple[Any, Any] = None, None  # with its `is_first`
        # A failed env can't report its state, and saving it before each batch would be slow.
        # So keep a recent state and the actions taken since.
        self._snapshot: OrderedDict[str, Any] | None = None  # a recent `state_dict`
        self._taken_since: list[Taken] = []
        self._before_batch = self._position()

    @abstractmethod
    def _reset(self, seeds: list[int]) -> dict[str, Any]: ...

    def _step(self, action: np.ndarray) -> tuple[dict[str, Any], int | None]:
        """Take a saved action again. Return the observation to act on next, and its checksum."""
        raise NotImplementedError

    @abstractmethod
    def _roll_out(self, choose: Choose) -> tuple[Any, list[Taken], list[Any]]:
        """Return a batch, its steps and the policy's state after each. Advance `_position`."""

    def _placed(self, array: np.ndarray) -> Any:
        """An array in the form that the envs' observations have."""
        return array

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Start new episodes, with a different seed for each env."""
        seeds = [spawn_seed(seed, Stream.ENVS, index) for index in range(self.envs.num_envs)]
        self.note_change()
        with self._env_globals:
            self._observation = self._reset(seeds)
        if self._state_width:
            state = np.zeros((len(seeds), self._state_width), np.float32)
            self._policy_state = self._placed(state), self._placed(np.ones(len(seeds), bool))
        return seeds[-1]

    def note_change(self) -> None:
        """Call this when the envs change in a way that replaying actions would not reproduce."""
        self._snapshot = None

    def iterator(self) -> Iterator[TensorDict]:
        while True:
            batch = self._collect()
            yield TensorDict(batch, batch["action"].shape[:2])

    def shutdown(
        self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True
    ) -> None:
        """Nothing to do: the envs belong to the caller."""

    def state_dict(self) -> OrderedDict[str, Any]:
        return OrderedDict(
            self._position(),
            backend=self.envs.name,
            envs=self.envs.state(),
            random=self._env_globals.state_dict(),
        )

    def state_before_batch(self) -> dict[str, Any] | None:
        """The state before the latest batch, as an earlier state and the actions since."""
        if self._snapshot is None:
            return None
        steps = self._before_batch["steps_taken"] - self._snapshot["steps_taken"]
        taken = self._taken_since[:steps]
        return {
            **self._snapshot,
            **self._before_batch,
            "actions": np.array(_as_arrays([action for action, _ in taken])),
            "checksums": [checksum for _, checksum in taken],
        }

    def load_state_dict(self, state_dict: OrderedDict[str, Any]) -> None:
        if state_dict["backend"] != self.envs.name:
            raise CannotRestore("the envs now run on another back end")
        self.note_change()
        with self._env_globals:
            self.envs.restore(state_dict["envs"])
        self._env_globals.load_state_dict(state_dict["random"])
        if len(actions := state_dict.get("actions", [])):
            self._replay(
                list(zip(actions, state_dict["checksums"], strict=True)), state_dict["observation"]
            )
        self._steps_taken, self._observation = state_dict["steps_taken"], state_dict["observation"]
        self._policy_state = state_dict["policy_state"]

    def _position(self) -> dict[str, Any]:
        return {
            "steps_taken": self._steps_taken,
            "observation": self._observation,
            "policy_state": self._policy_state,
        }

    def _replay(self, taken: list[Taken], expected: dict[str, Any]) -> None:
        # Replay batch by batch, as collected: each RNG swap drops NumPy's cached Gaussian draw.
        for first in range(0, len(taken), self.steps):
            with self._env_globals, replaying():
                for action, checksum in taken[first : first + self.steps]:
                    reached, found = self._step(action)
                    if checksum not in (None, found):
                        raise CannotRestore(ANOTHER_WAY)
        if not data_equivalence(_as_arrays(reached), _as_arrays(expected), exact=True):
            raise CannotRestore(ANOTHER_WAY)

    def _collect(self) -> Any:
        if self._snapshot is None or len(self._taken_since) >= self.steps_between_snapshots:
            self.note_change()  # in case the envs fail to answer
            self._snapshot, self._taken_since = self.state_dict(), []
        self._before_batch, first = self._position(), self._policy_state
        choose = self.actor(self._env_globals.torch_stream, self._observation, *first)
        batch, taken, states = self._roll_out(choose)
        self._taken_since += taken
        if self._memory_width:
            _add_memory(batch, first, states, self._memory_width)
        return batch


def _add_memory(batch: Any, start: tuple[Any, Any], states: list[Any], width: int) -> None:
    first, is_first = map(torch.as_tensor, start)
    after = torch.stack(list(map(torch.as_tensor, states)), dim=1)[..., :width]
    before = torch.cat([first[:, None, :width], after[:, :-1]], dim=1)
    starts = torch.cat([is_first[:, None, None], batch["next"]["done"][:, :-1]], dim=1)
    batch[MEMORY], batch["next"][MEMORY] = before.masked_fill(starts, 0), after


def _as_arrays(tree: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda x: x.cpu().numpy(), tree)
