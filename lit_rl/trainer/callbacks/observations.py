"""Telling the user how each Box is read, and when its values contradict its declared bounds."""

from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from lit_rl.envs.spaces.agents import Agents
from lit_rl.envs.spaces.layouts import is_doubtful
from lit_rl.envs.spaces.parts import Leaf
from lit_rl.networks.readers import is_normalized
from lit_rl.trainer.callbacks.base import RunCallback
from lit_rl.utils.errors import InputError
from lit_rl.utils.notices import log

_LEAST_SAMPLES = 128  # before an image counts as dark; a game may fade in
_SAMPLES_TO_REFUSE = 4096
_DARK_SHARE = 1 / 50


class ObservationNotices(RunCallback):
    """Checks only batches 1, 2, 4, 8 and so on, so the cost is negligible."""

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        policy, space = pl_module.policy.learners[0], pl_module.policy.observation_space
        groups = space.learning if isinstance(space, Agents) else [None]
        self._watched = {  # each with its group of agents
            leaf: group
            for group, each in zip(groups, pl_module.policy.learners, strict=True)
            for leaf in each.observations.boxes
            if leaf.space.low.size
        }
        self._is_normalized = policy.description["normalize_observations"]
        self._start = self._next_look = pl_module.env_steps
        self._samples = 0
        self._ranges: dict[str, tuple[float, float]] = {}
        self._warned: set[str] = set()
        for leaf in self._watched if pl_module.env_steps == 0 else []:
            if leaf.layout_is_guessed and sum(side > 1 for side in leaf.shape) > 1:
                _announce(leaf)
        actor_reads = {part.path[:1] for part in policy.observations.for_actor.parts}
        if ("critic",) in actor_reads and policy.description["kind"] != "Q":
            log.warning(
                "The actor reads the observation's `critic` too, and will need it when deployed. "
                "If it is for the critic alone, set model.network.critic_only to [critic]."
            )

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *_: Any) -> None:
        end = pl_module.env_steps + trainer.datamodule.steps_in_batch
        if end < self._next_look:
            return
        self._end, self._next_look = end, 2 * end - self._start
        self._samples += batch.numel()
        for leaf, group in list(self._watched.items()):
            if group is None:
                values = batch[leaf.key].flatten(0, 1)
            elif not len(values := batch[group, leaf.key][batch[group, "mask"]]):
                continue
            low, high = _extremes(values)
            self._check_contrast(leaf, low.min(), high.max())
            if warning := _far_outside(leaf, low, high):
                del self._watched[leaf]
                log.warning(warning)

    def _check_contrast(self, leaf: Leaf, low: float, high: float) -> None:
        """An image that is scaled by its bound must use a fair part of that range."""
        if leaf.image is None or (self._is_normalized and is_normalized(leaf)):
            return
        lowest, highest = self._ranges.get(leaf.key, (low, high))
        low, high = self._ranges[leaf.key] = min(low, lowest), max(high, highest)
        bound = max(1.0, float(leaf.space.high.max()))
        if not high - low <= _DARK_SHARE * bound < np.inf:
            return
        if self._samples < _SAMPLES_TO_REFUSE:  # look at every batch until it is settled
            self._next_look = self._end + 1
        if self._samples < _LEAST_SAMPLES or high == low:
            return
        message = (
            f"The image {leaf.name} is read with an upper bound of {bound:g}, but its values only "
            f"reach {high:.4g}, from {low:.4g}, so the network sees almost nothing. Correct its "
            "Box. An image with no upper bound is normalised by its statistics."
        )
        if self._samples >= _SAMPLES_TO_REFUSE and self._start == 0:
            raise InputError(message)
        if leaf.key not in self._warned:
            self._warned.add(leaf.key)
            log.warning(message)


def _extremes(values: Tensor) -> tuple[np.ndarray, np.ndarray]:
    if values.is_cpu:  # torch has no reductions for some integer dtypes
        return values.numpy().min(0).astype(float), values.numpy().max(0).astype(float)
    low, high = torch.stack([values.amin(0), values.amax(0)]).cpu().double().numpy()
    return low, high


def _announce(leaf: Leaf) -> None:
    how = f"The layout of {leaf.name} {leaf.shape} is taken to be {leaf.layout}"
    key = f"model.network.layouts.{leaf.name}"
    if is_doubtful(leaf.space, leaf.image):
        log.warning(
            f"{how}, which is a guess. Set {key} to say if it is an image, and where its "
            "channels are, or a vector, set or sequence."
        )
    else:
        log.info(f"{how} (see {key}).")


def _far_outside(leaf: Leaf, low: np.ndarray, high: np.ndarray) -> str | None:
    """A warning if a value is outside its bounds by more than the width of the range."""
    space: Box = leaf.space
    least, most = space.low.astype(float), space.high.astype(float)
    with np.errstate(invalid="ignore", over="ignore"):
        above, below = high - most > most - least, least - low > most - least
    if not (far := np.flatnonzero((above | below) & (most > least))).size:
        return None
    value = np.where(above, high, low).flat[far[0]]
    effect = " An image is scaled by its bounds." * (leaf.image is not None)
    return (
        f"{leaf.name} has the value {value:.3g}, far outside its declared range of "
        f"{least.flat[far[0]]:g} to {most.flat[far[0]]:g}.{effect} Check the env, or its Box."
    )
