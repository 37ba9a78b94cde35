"""The collector for batched envs. It synchronises with their device only once per batch."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from lit_rl.data.episodes import Summary
from lit_rl.data.resumable import MOST_INFO_ARRAYS, Choose, ResumableCollector, Taken
from lit_rl.envs.batched import BatchedEnvs, Progress, Transition
from lit_rl.envs.info import STEP_NUMBERS
from lit_rl.envs.spaces.batches import IS_REAL, Tensors, stack_tensors
from lit_rl.envs.spaces.observations import MASK
from lit_rl.utils.totals import LENGTH, RETURN, Totals
from lit_rl.utils.transfers import download, moved, upload


class TensorCollector(ResumableCollector):
    """Autoreset steps, if the envs take any, are marked False under `IS_REAL`."""

    envs: BatchedEnvs
    summary: Summary  # of the latest batch
    steps_between_snapshots = 0  # an env with a `state_dict` may still act on the world

    def load_state_dict(self, state_dict: OrderedDict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._observation = moved(self._observation, self.envs.device)
        self._policy_state = moved(self._policy_state, self.envs.device)

    def iterator(self) -> Iterator[TensorDict]:
        while True:
            yield self._collect()

    def _reset(self, seeds: list[int]) -> Tensors:
        return self.envs.reset_tensors(seeds)

    def _placed(self, array: np.ndarray) -> Tensor:
        return upload(torch.from_numpy(array), self.envs.device)

    def _roll_out(self, choose: Choose) -> tuple[TensorDict, list[Taken], list[Any]]:
        seen, actions, results, states = [], [], [], []
        with self._env_globals:
            for _ in range(self.steps):
                action, state = choose(self._observation, *self._policy_state)
                seen.append(self._observation)
                actions.append(action.to(self.envs.device))
                results.append(self.envs.step_tensors(actions[-1]))
                step = results[-1][0]
                self._observation = step.observation
                if state is not None:
                    states.append(state.to(self.envs.device))
                    self._policy_state = states[-1], step.terminated | step.truncated
        self._steps_taken += self.steps
        steps, progress = zip(*results, strict=True)
        batch = _as_batch(seen, actions, steps, progress)
        for key in self._info_keys:
            unknown = progress[0].total_reward + torch.nan
            numbers = torch.stack([x.info.get(key, unknown) for x in progress], dim=1)
            self.envs.faults.check(numbers.isinf().any(1), f"info[{key!r}] is infinite")
            batch["next", STEP_NUMBERS, key] = numbers.float()
        self.summary = self._summarize(batch, progress)
        if self.summary.steps == 0:  # every step was an autoreset step
            return self._roll_out(choose)
        return batch, [], states

    def _summarize(self, batch: TensorDict, progress: tuple[Progress, ...]) -> Summary:
        done = batch["next", "done"][..., 0]
        numbers = {
            RETURN: torch.stack([x.total_reward for x in progress], dim=1),
            LENGTH: torch.stack([x.length for x in progress], dim=1),
        }
        numbers |= dict(batch["next", "info"].items())
        table = torch.stack([x.to(numbers[RETURN].dtype) for x in numbers.values()])
        wanted: dict[Any, Tensor] = {
            "totals": _totals(table.masked_fill_(~done, torch.nan).flatten(1)),
            "running": progress[-1].length.masked_fill(done[:, -1], 0).max(),
            "longest": numbers[LENGTH].masked_fill(~done, 0).max(),
        }
        wanted |= {("fault", cause): x for cause, x in self.envs.faults.flags().items()}
        if MASK in batch:
            wanted["is_free"] = batch[MASK].all()
        if (is_real := batch.get(IS_REAL, None)) is not None:
            wanted["steps"] = is_real.sum()
        found: dict[Any, Any] = {key: x.tolist() for key, x in download(wanted).items()}
        if any(x for key, x in found.items() if key[0] == "fault"):
            self.envs.faults.raise_first()
        rows = zip(numbers, found["totals"], strict=True)
        totals = {key: Totals(int(count), *rest) for key, (count, *rest) in rows if count}
        steps, masked = found.get("steps", batch.numel()), not found.get("is_free", True)
        return Summary(steps, masked, totals, int(found["longest"]), int(found["running"]))


def _totals(table: Tensor) -> Tensor:
    """The fields of `Totals` for the finite numbers in each row."""
    is_known = table.isfinite()
    count, total = is_known.sum(1), table.where(is_known, 0).sum(1)
    deviations = (table - (total / count)[:, None]).where(is_known, 0)
    return torch.stack([count, total, deviations.square().sum(1)], dim=1)


def _by_env(steps: list[Tensors]) -> Tensors:
    """Stack to [envs, steps, ...]. For short rows, transposing is faster than `dim=1`."""
    return {key: x.transpose(0, 1).contiguous() for key, x in stack_tensors(steps).items()}


def _as_batch(
    seen: list[Tensors],
    actions: list[Tensor],
    steps: tuple[Transition, ...],
    progress: tuple[Progress, ...],
) -> TensorDict:
    shape = (len(actions[0]), len(steps))
    following: dict[str, Any] = _by_env([x.next_observation for x in steps])
    for name in ("reward", "terminated", "truncated"):
        following[name] = torch.stack([getattr(x, name) for x in steps], dim=1)[..., None]
    following["done"] = done = following["terminated"] | following["truncated"]
    if len(lost := [x.life_lost for x in progress if x.life_lost is not None]) == len(steps):
        following["life_lost"] = torch.stack(lost, dim=1)[..., None]
    unknown, info = progress[0].total_reward + torch.nan, {}
    for key in list(dict.fromkeys(key for x in progress for key in x.info))[:MOST_INFO_ARRAYS]:
        numbers = torch.stack([x.info.get(key, unknown) for x in progress], dim=1)
        info[key] = numbers.masked_fill_(~done[..., 0], torch.nan)
    following["info"] = TensorDict(info, shape)
    current: dict[str, Any] = _by_env(seen) | {"action": torch.stack(actions, dim=1)}
    batch = TensorDict(current | {"next": TensorDict(following, shape)}, shape)
    if is_real := [x.is_real for x in steps if x.is_real is not None]:
        batch[IS_REAL] = torch.stack(is_real, dim=1)
    return batch
