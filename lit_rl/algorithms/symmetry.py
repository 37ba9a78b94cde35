"""Mirror symmetry for PPO, by adding each sample's mirror image (Mittal et al., 2024).

An image keeps its original's advantage, value target and old log-probability: it is a sample of
the mirrored policy, so that is what its importance ratio must be taken against.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from lit_rl.algorithms.following import follow
from lit_rl.algorithms.rollout import Rollout, raw_observations
from lit_rl.data.base import BatchSource
from lit_rl.envs.spaces.batches import IS_REAL
from lit_rl.envs.spaces.observations import MASK, MEMORY
from lit_rl.envs.spaces.raw import RawBatches
from lit_rl.networks.readers import Tensors
from lit_rl.utils.config_values import import_name
from lit_rl.utils.errors import InputError, blamed_on, first_line
from lit_rl.utils.notices import log

_MEMORY = "mirrored memory"  # in the episodes' state


class Mirror:
    def __init__(self, model: Any, data: BatchSource) -> None:
        self._policy, mirror = model.policy, model.mirror
        self._function: Any = import_name(mirror) if isinstance(mirror, str) else mirror
        if not callable(self._function):
            raise InputError(f"model.mirror must be a function or module:name, not {mirror!r:.60}")
        self._needs_next, self._episode_state = model.needs_next_observation, data.episode_state
        if not self._policy.observations.fixed_size:
            raise InputError("model.mirror takes no sets, graphs or lists of legal actions")
        as_tensors = data.is_batched and data.envs.gives_tensors
        self._raw = RawBatches(self._policy.observations, data.device, as_tensors)
        self._is_checked = self._is_used = False

    def beside_its_images(self, batch: TensorDictBase) -> TensorDictBase:
        """The batch with twice the envs, for the normalisers. One side's would clip the other."""
        self._reflection = self._reflected(batch)
        return torch.cat([batch, self._reflection])  # type: ignore[return-value]

    @contextmanager
    def reflecting(self) -> Iterator[None]:
        """Within this context, `added_to` has the images of the latest batch."""
        images = self._reflection
        if self._policy.memory_width:
            images = follow(
                self._policy, images.exclude(MEMORY), self._episode_state, _MEMORY
            ).batch
        self._images, self._is_used = Rollout(images, self._policy), False
        yield
        if not self._is_used:
            raise InputError("model.mirror needs PPO's own `improve`. Call it, or leave that out.")

    def _reflected(self, batch: TensorDictBase) -> TensorDictBase:
        images, action = batch.clone(recurse=False), batch["action"].flatten(0, 1)
        is_real = batch.get(IS_REAL, torch.ones_like(action[:, 0], dtype=torch.bool)).flatten()
        with blamed_on("model.mirror"):
            seen, mirrored = self._mirrored(raw_observations(batch), action, is_real)
            if not self._is_checked:
                self._check_it_undoes_itself(batch, seen, mirrored)
            following = (
                self._mirrored(raw_observations(batch["next"]), action)[0]
                if self._needs_next
                else {}
            )
            self._raw.faults.raise_first()
        for side, tensors in ((images, seen | {"action": mirrored}), (images["next"], following)):
            side.update({key: x.unflatten(0, batch.shape) for key, x in tensors.items()})
        return images

    def added_to(self, samples: Any, minibatches: Tensor) -> tuple[Any, Tensor]:
        """Each minibatch is followed by its own images, so it is twice as large."""
        images = self._images
        mirrored = samples._replace(
            observation=images.observation,
            action=images.action,
            next_observation=images.next_observation if self._needs_next else {},
        )
        self._is_used = True
        both = type(samples)(*map(_joined, samples, mirrored))
        return both, torch.cat([minibatches, minibatches + len(images)], dim=1)

    def _mirrored(
        self, observations: Tensors, action: Tensor, must_be_legal: Tensor | None = None
    ) -> tuple[Tensors, Tensor]:
        raw, size = self._raw, len(action)
        given = [raw.observations(observations), raw.actions(action)]
        if MASK in observations and not self._policy.observations.has_mask:
            given.append(raw.given(observations[MASK]))
        names = ", ".join(("observation", "action", MASK)[: len(given)])
        try:
            inspect.signature(self._function).bind(*given)
        except TypeError:
            raise InputError(f"it must take ({names})") from None
        try:
            result = self._function(*given)
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"it fails with {type(error).__name__}: {first_line(error)}. It gets a batch, "
                "without the keys in data.ignore_keys."
            ) from error
        if not isinstance(result, tuple) or len(result) != len(given):
            raise InputError(f"it must return ({names})")
        seen, mask = raw.encode_observations(result[0], size, *result[2:]), None
        if MASK in seen and must_be_legal is not None:
            mask = seen[MASK] | ~must_be_legal[:, None]
        return seen, raw.encode_actions(result[1], size, mask)

    def _check_it_undoes_itself(self, batch: TensorDictBase, seen: Tensors, action: Tensor) -> None:
        """A slip in an index or a sign would otherwise only make the policy worse."""
        if torch.allclose(action, batch["action"].flatten(0, 1), atol=1e-5):
            log.warning("model.mirror leaves the actions as they are. Check that it should.")
        seen, action = self._mirrored(seen, action)
        first = raw_observations(batch) | {"action": batch["action"].flatten(0, 1)}
        for key, again in (seen | {"action": action}).items():
            original = first[key].float()
            differs = (again.float() - original).abs() > 1e-4 * (
                original.abs().amax(0) + (key == "action")
            )
            if differs.any():
                place = differs.reshape(len(differs), -1).any(0).nonzero()[0].item()
                raise InputError(
                    f"mirroring twice must give back what it was given, but changes {key} "
                    f"at index {place}"
                )
        self._is_checked = True


def _joined(first: Any, second: Any) -> Any:
    if torch.is_tensor(first):
        return torch.cat([first, second])
    return {key: torch.cat([first[key], second[key]]) for key in first}
