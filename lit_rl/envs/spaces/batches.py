"""The codecs for a whole batch at once, as tensor operations on any device."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_rl.envs.spaces.actions import ActionCodec, BoxAction, ChoiceAction
from lit_rl.envs.spaces.nesting import assemble, pick
from lit_rl.envs.spaces.observations import MASK, ObservationCodec
from lit_rl.envs.spaces.parts import Leaf
from lit_rl.utils.errors import InputError
from lit_rl.utils.transfers import CPU, download, upload, widest_float

Tensors = dict[str, Tensor]
IS_REAL = "collector", "mask"  # TorchRL's batch key; False for a step that is only padding


class Faults:
    """Checks on tensor values. On a GPU they are deferred, because reading one forces a sync."""

    def __init__(self, row_name: str) -> None:
        self._row_name = row_name
        self._found: Tensors = {}  # by cause, a flag for each row

    def check(self, is_faulty: Tensor, cause: str) -> None:
        """`is_faulty` is [rows, ...]."""
        if is_faulty.is_cpu and not is_faulty.any():
            return
        rows = is_faulty.reshape(len(is_faulty), -1).any(1)
        self._found[cause] = rows | self._found[cause] if cause in self._found else rows
        if rows.is_cpu:
            self.raise_first()

    def check_finite(self, tensors: Tensors) -> None:
        for key, tensor in tensors.items():
            # On the CPU, a finite sum is the fastest proof that every element is finite.
            if tensor.is_floating_point() and not (tensor.is_cpu and math.isfinite(tensor.sum())):
                self.check(~tensor.isfinite(), f"{key} is NaN or infinite")

    def flags(self) -> Tensors:
        """Whether each deferred check failed, for the caller to copy to the CPU with other data."""
        return {cause: rows.any() for cause, rows in self._found.items()}

    def raise_first(self) -> None:
        found, self._found = download(self._found), {}
        for cause, rows in found.items():
            if rows.any():
                raise InputError(f"{self._row_name} {int(rows.nonzero()[0])}: {cause}")


class BatchEncoder:
    """As `ObservationCodec.encode`, for arrays or tensors whose first axis is the batch."""

    def __init__(self, codec: ObservationCodec, device: torch.device, faults: Faults) -> None:
        self._codec, self._device, self._faults = codec, device, faults
        self._ranges = {
            x.key: [upload(torch.tensor(y).long(), device) for y in (x.space.start, x.choices)]
            for x in codec.leaves
            if x.choices is not None
        }

    def encode(self, observations: Any, size: int, mask: Any = None) -> Tensors:
        """The tensors are copies, since an env may write into the same buffers again."""
        observations, own = self._codec.without_undeclared_mask(observations)
        tensors = {x.key: self._leaf(x, observations, size) for x in self._codec.leaves}
        own = _picked(observations, (MASK,), MASK) if self._codec.has_mask else own
        for each in (x for x in (own, mask) if x is not None):
            flags = self._mask(each, size)
            tensors[MASK] = flags & tensors[MASK] if MASK in tensors else flags
        return tensors

    def check_playable(self, tensors: Tensors, excused: Tensor | None = None) -> None:
        if MASK in tensors and (choices := self._codec.actions.choices):
            is_stuck = ~torch.stack([x.any(1) for x in tensors[MASK].split(choices, 1)]).all(0)
            cause = f"{MASK} allows no action, but the episode has not ended"
            self._faults.check(is_stuck if excused is None else is_stuck & ~excused, cause)

    def _leaf(self, leaf: Leaf, observations: Any, size: int) -> Tensor:
        given = as_tensor(_picked(observations, leaf.path, leaf.key), leaf.key)
        if given.shape != (size, *leaf.shape):
            wanted = "a batch of that" if given.shape == leaf.shape else (size, *leaf.shape)
            raise InputError(f"{leaf.key} has shape {tuple(given.shape)}, not {wanted}")
        tensor = upload(given, self._device, torch_dtype(leaf.dtype))
        if tensor.dtype != given.dtype and not tensor.is_floating_point():
            cause = f"{leaf.key} has values that do not fit the dtype of {leaf.space}"
            self._faults.check(tensor != upload(given, self._device), cause)
        if leaf.key not in self._ranges:
            return tensor.clone(memory_format=torch.contiguous_format)
        start, choices = self._ranges[leaf.key]
        ids = tensor - start
        self._faults.check((ids < 0) | (ids >= choices), f"{leaf.key} is outside {leaf.space}")
        # A bad id would abort a GPU kernel before we can report it.
        return ids.clamp(min=0).minimum(choices - 1)

    def _mask(self, mask: Any, size: int) -> Tensor:
        parts = mask if isinstance(mask, tuple) else [mask]
        tensors = [upload(as_tensor(x, MASK), self._device) for x in parts]
        options = sum(self._codec.actions.choices)
        if (
            any(x.shape[:1] != (size,) for x in tensors)
            or sum(x[0].numel() for x in tensors) != options
        ):
            shapes = ", ".join(str(tuple(x.shape)) for x in tensors)
            raise InputError(f"{MASK} has shape {shapes}, not {(size, options)}")
        flags = torch.cat([x.reshape(size, -1) for x in tensors], dim=1)
        if flags.dtype != torch.bool:
            cause = f"{MASK} must hold 1 for legal and 0 for illegal"
            self._faults.check((flags != 0) & (flags != 1), cause)
        return flags.bool()


class BatchDecoder:
    """Like `ActionCodec.decode`, with one tensor for each part. A test checks that they agree."""

    def __init__(
        self, codec: ActionCodec, device: torch.device = CPU, dtype: torch.dtype | None = None
    ) -> None:
        self._codec, self._dtype = codec, dtype or widest_float(device)
        self._constants: dict[Any, list[Tensor]] = {}
        for part in codec.parts.values():
            if isinstance(part, ChoiceAction):
                self._constants[part] = [upload(torch.tensor(part.start), device)]
            else:
                # On the CPU, one number for all columns is several times faster to broadcast.
                given = part.low, part.high, part.centre, part.radius
                bounds = [x[:1] if len(set(x)) == 1 else x for x in given]
                self._constants[part] = [
                    upload(torch.tensor(x), device, self._dtype) for x in bounds
                ]

    def decode(self, samples: Tensor) -> Any:
        """Nested as the action space is."""
        return assemble(self._codec.space, iter(self.parts(samples)))

    def parts(self, samples: Tensor) -> list[Tensor]:
        return [self._part(x, samples[:, self._codec.columns[x]]) for x in self._constants]

    def _part(self, part: BoxAction | ChoiceAction, samples: Tensor) -> Tensor:
        if isinstance(part, ChoiceAction):
            action = samples.long() + self._constants[part][0]
        else:
            low, high, centre, radius = self._constants[part]
            action = (centre + radius * samples.to(self._dtype)).maximum(low).minimum(high)
            action = action.round() if part.whole else action
        dtype = torch_dtype(part.space.dtype)
        action = action.to(self._dtype if dtype == torch.float64 else dtype)
        return action.reshape(samples.shape[0], *part.space.shape)


def first_part(codec: ObservationCodec, observations: Any) -> Any:
    """The first part of the raw observations.

    The others are assumed to share its type and device.
    """
    observations, _ = codec.without_undeclared_mask(observations)
    return _picked(observations, codec.leaves[0].path, codec.leaves[0].key)


def as_tensor(value: Any, name: str) -> Tensor:
    if torch.is_tensor(value):
        return value.detach()
    if isinstance(value, Mapping):
        keys = ", ".join(map(str, value.keys()))
        raise InputError(f"{name} has the groups {keys}, so its space must be a Dict of them")
    try:
        return torch.from_numpy(np.array(value, order="C"))
    except (TypeError, ValueError):
        raise InputError(f"{name} must be an array or a tensor, not {value!r:.60}") from None


def chosen_rows(rows: Tensor, chosen: Tensors, others: Tensors) -> Tensors:
    """Observations that come from `chosen` in these rows, and from `others` in the rest."""
    pairs = _by_key([chosen, others]).items()
    if rows.is_cpu:  # few rows end in one step
        places = rows.nonzero()[:, 0]
        return {key: y.index_copy(0, places, x.index_select(0, places)) for key, (x, y) in pairs}
    return {key: torch.where(rows.view(-1, *[1] * (x.ndim - 1)), x, y) for key, (x, y) in pairs}


def stack_tensors(items: Sequence[Tensors]) -> Tensors:
    return {key: torch.stack(column) for key, column in _by_key(items).items()}


def torch_dtype(dtype: np.dtype | None) -> torch.dtype:
    return torch.from_numpy(np.zeros(0, dtype)).dtype


def _by_key(items: Sequence[Tensors]) -> dict[str, list[Tensor]]:
    """A missing mask allows everything."""
    examples = {key: tensor for item in items for key, tensor in item.items()}
    return {
        key: [item[key] if key in item else torch.ones_like(example) for item in items]
        for key, example in examples.items()
    }


def _picked(observations: Any, path: tuple[Any, ...], key: str) -> Any:
    if not (path and torch.is_tensor(observations)):  # torch would take the key for an index
        with suppress(LookupError, TypeError, ValueError):
            return pick(observations, path)
    raise InputError(f"{key} is missing, or does not have its space's form")
