"""The collector for batched envs. It synchronises with their device only once per batch."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from lit_rl.data.episodes import Summary
from lit_rl.data.resumable import MOST_INFO_ARRAYS, Choose, ResumableCollector, Taken
from lit_rl.envs.batched import BatchedEnvs, Progress, Transition
from lit_rl.envs.spaces.batches import IS_REAL, Tensors, stack_tensors
from lit_rl.envs.spaces.observations import MASK, MEMORY
from lit_rl.utils.process_state import EnvGlobals
from lit_rl.utils.totals import LENGTH, RETURN, Totals
from lit_rl.utils.transfers import download, moved


class TensorCollector(ResumableCollector):
    """Autoreset steps, if the envs take any, are marked False under `IS_REAL`."""

    envs: BatchedEnvs
    summary: Summary  # of the latest batch
    steps_between_snapshots = 0  # an env with a `state_dict` may still act on the world

    def __init__(
        self,
        envs: BatchedEnvs,
        actor: Callable[[Any], Choose],
        steps: int,
        env_globals: EnvGlobals,
        memory_width: int,
    ) -> None:
        super().__init__(envs, actor, steps, env_globals)
        self._memory_width = memory_width

    def load_state_dict(self, state_dict: OrderedDict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._observation = moved(self._observation, self.envs.device)

    def _reset(self, seeds: list[int]) -> Tensors:
        observation, shape = self.envs.reset_tensors(seeds), (len(seeds), self._memory_width)
        if not self._memory_width:
            return observation
        return observation | {
            MEMORY: torch.zeros(shape, dtype=torch.float32, device=self.envs.device)
        }

    def _apply(self, vectors: Tensor) -> tuple[Transition, Progress]:
        """Step the envs. Each vector ends with the recurrent state, which is zeroed on reset."""
        if not self._memory_width:
            return self.envs.step_tensors(vectors)
        step, progress = self.envs.step_tensors(vectors[:, : -self._memory_width])
        memory = vectors[:, -self._memory_width :]
        kept = memory.masked_fill((step.terminated | step.truncated)[:, None], 0)
        latest, reached = (
            step.observation | {MEMORY: kept},
            step.next_observation | {MEMORY: memory},
        )
        return step._replace(observation=latest, next_observation=reached), progress

    def _roll_out(self, choose: Choose) -> tuple[TensorDict, list[Taken]]:
        seen, actions, results = [], [], []
        with self._env_globals:
            for _ in range(self.steps):
                seen.append(self._observation)
                actions.append(choose(self._observation).to(self.envs.device))
                results.append(self._apply(actions[-1]))
                self._observation = results[-1][0].observation
        self._steps_taken += self.steps
        steps, progress = zip(*results, strict=True)
        batch = _as_batch(seen, actions, steps, progress, self._memory_width)
        self.summary = self._summarize(batch, progress)
        if self.summary.steps == 0:  # every step was an autoreset step
            return self._roll_out(choose)
        return batch, []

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
    memory_width: int,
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
    vectors = torch.stack([x[:, : x.shape[1] - memory_width] for x in actions], dim=1)
    current: dict[str, Any] = _by_env(seen) | {"action": vectors}
    batch = TensorDict(current | {"next": TensorDict(following, shape)}, shape)
    if is_real := [x.is_real for x in steps if x.is_real is not None]:
        batch[IS_REAL] = torch.stack(is_real, dim=1)
    return batch
