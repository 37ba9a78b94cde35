"""The base class for envs that are already batched. Their data stays on its device."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_rl.envs.batch import EnvBatch
from lit_rl.envs.batched_ends import EndWatch
from lit_rl.envs.info import MAX_KEYS, last_values, with_sums
from lit_rl.envs.spaces.batches import BatchDecoder, BatchEncoder, Faults, Tensors, as_tensor
from lit_rl.envs.spaces.observations import ObservationCodec
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.envs.step import End, Step
from lit_rl.utils.errors import CannotRestore, InputError
from lit_rl.utils.transfers import CPU, download, moved, upload, widest_float


class Transition(NamedTuple):
    """One step of every env. Each tensor is [envs, ...] and belongs to the caller."""

    observation: Tensors  # to act on next
    next_observation: Tensors  # what the action led to
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    info: Tensors  # NaN where an env gave no value; 0-dimensional for a batch-wide value
    is_real: Tensor | None = None  # False where the step was only an autoreset


class Progress(NamedTuple):
    """Each env's episode, up to and including a step."""

    total_reward: Tensor
    length: Tensor
    info: Tensors  # this step's values, and the episode sums of the per-env ones
    life_lost: Tensor | None  # if the env counts lives


class BatchedEnvs(EnvBatch):
    """Training uses `reset_tensors` and `step_tensors`. Evaluation uses the NumPy methods."""

    reports_info = False  # as its recipe says
    has_reset_steps = False  # with next-step autoreset, some transitions are only resets

    def __init__(
        self, codec: ObservationCodec, num_envs: int, of_env: torch.device, of_learner: str
    ) -> None:
        device = CPU if of_env.type == "cpu" else torch.device(of_learner)  # for the env's data
        self.observation_space, self.action_space = codec.space, codec.actions.space
        self.num_envs, self.device, self.faults = num_envs, device, Faults("Env")
        self._encoder = BatchEncoder(codec, device, self.faults)
        self._decoder = BatchDecoder(codec.actions, device)
        self._zeros = torch.zeros(num_envs, dtype=widest_float(device), device=device)
        self._ends = EndWatch(self._zeros, self.faults)

    # For a subclass.

    @abstractmethod
    def _reset(self, seeds: Sequence[int]) -> Tensors: ...

    @abstractmethod
    def _step(self, action: Any) -> Transition:
        """`action` is nested as the action space is, with the batch first in each tensor."""

    @abstractmethod
    def _state(self) -> Any:
        """A copy of the simulator's state, or a string that says why it can't be saved."""

    @abstractmethod
    def _restore(self, state: Any) -> None: ...

    def _column(self, name: str, value: Any, dtype: torch.dtype) -> Tensor:
        """Copy `value`, which must have one number for each env, into a tensor [envs]."""
        tensor = as_tensor(value, name)
        if tensor.shape not in ((self.num_envs,), (self.num_envs, 1)):
            raise InputError(f"{name} has shape {tuple(tensor.shape)}, not ({self.num_envs},)")
        if dtype == torch.bool and tensor.dtype != dtype:
            self.faults.check((tensor != 0) & (tensor != 1), f"{name} must be True or False")
        return upload(tensor, self.device, dtype).reshape(self.num_envs).clone()

    # With tensors.

    def reset_tensors(self, seeds: Sequence[int]) -> Tensors:
        self._totals = {"reward": self._zeros, "length": self._zeros}
        self._info_sums: Tensors = {}
        self._lives = self._zeros + torch.nan
        self._ends.note_reset()
        self._seeds, self._observation = list(seeds), self._reset(seeds)
        self.faults.check_finite(self._observation)
        self._encoder.check_playable(self._observation)
        return self._observation

    def step_tensors(self, samples: Tensor) -> tuple[Transition, Progress]:
        """Apply the policy's action vectors [envs, width]."""
        step = self._step(self._decoder.decode(samples))
        done = step.terminated | step.truncated
        self.faults.check_finite(step.observation | {"reward": step.reward})
        if step.next_observation is not step.observation:
            self.faults.check_finite(step.next_observation)
        self._encoder.check_playable(step.observation, done if self.has_reset_steps else None)
        self._observation = step.observation
        return step, self._advance_episodes(step, done)

    def _advance_episodes(self, step: Transition, done: Tensor) -> Progress:
        is_real = True if step.is_real is None else step.is_real
        total, length = self._totals["reward"] + step.reward, self._totals["length"] + is_real
        self._ends.note_step(done, length)
        sums = dict(self._info_sums)
        for key, number in step.info.items():
            if number.ndim and (key in sums or len(sums) <= MAX_KEYS):
                is_known = number.isfinite() & is_real
                so_far = sums.get(key, number + torch.nan)  # NaN until the episode gives one
                sums[key] = torch.where(is_known, so_far.nan_to_num() + number, so_far)
        self._totals = {"reward": total.masked_fill(done, 0), "length": length.masked_fill(done, 0)}
        self._info_sums = {key: x.masked_fill(done, torch.nan) for key, x in sums.items()}
        life_lost = None
        if (lives := step.info.get("lives")) is not None:
            life_lost = (lives < self._lives) & ~done
            self._lives = torch.where(done, torch.nan, lives)
        last = {key: x.expand(self.num_envs) for key, x in step.info.items()}
        return Progress(total, length, with_sums(last, sums), life_lost)

    # With arrays.

    def reset(self, seeds: Sequence[int]) -> Arrays:
        return self._arrays(self.reset_tensors(seeds))

    def step(self, samples: np.ndarray) -> Step:
        step, progress = self.step_tensors(upload(torch.from_numpy(samples), self.device))
        columns = {"reward": step.reward, "ended": step.terminated, "cut": step.truncated}
        reward, terminated, truncated = self._arrays(columns).values()
        ended = (terminated | truncated).nonzero()[0].tolist()
        info = self._arrays(progress.info) if ended or self.reports_info else {}

        def known(index: int) -> dict[str, float]:
            return {key: float(x[index]) for key, x in info.items() if np.isfinite(x[index])}

        ends = {index: End(terminated[index], truncated[index], known(index)) for index in ended}
        numbers = [last_values(known(index)) for index in range(self.num_envs * self.reports_info)]
        observations = self._arrays(step.next_observation), self._arrays(step.observation)
        return Step(*observations, reward.astype(float), ends, info=numbers)

    def _arrays(self, tensors: Tensors) -> Arrays:
        self.faults.raise_first()
        return {key: x.numpy() for key, x in download(tensors).items()}

    # Saving.

    def state(self) -> dict[str, Any]:
        """The returned tensors stay on their device, and are never modified in place."""
        if isinstance(simulator := self._state(), str):
            return {"obstacle": simulator}
        episodes = self._observation, self._totals, self._info_sums, self._lives
        own = {"episodes": episodes, "seeds": self._seeds, "ends": self._ends.state}
        return own | {"simulator": simulator}

    def restore(self, state: dict[str, Any]) -> None:
        if "simulator" not in state:
            raise CannotRestore(state["obstacle"])
        # Reset first: a simulator may allocate buffers, or seed an unsaved RNG, in its reset.
        self.reset_tensors(state["seeds"])
        self._restore(state["simulator"])
        episodes = moved(state["episodes"], self.device)
        self._observation, self._totals, self._info_sums, self._lives = episodes
        self._ends.restore(moved(state["ends"], self.device))


def copied(value: Any, like: Any = None) -> Any:
    """Copy nested tensors and arrays. Each tensor goes to the device of its match in `like`."""
    if isinstance(value, dict):
        return {
            k: copied(x, like.get(k) if isinstance(like, dict) else None) for k, x in value.items()
        }
    if isinstance(value, list | tuple):
        fits = isinstance(like, list | tuple) and len(like) == len(value)
        items = list(map(copied, value, like if fits else [None] * len(value)))
        return items if isinstance(value, list) else tuple(items)
    if torch.is_tensor(value):
        return value.detach().to(like.device if torch.is_tensor(like) else value.device, copy=True)
    return value.copy() if isinstance(value, np.ndarray) else value
