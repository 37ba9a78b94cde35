"""A batch's observations and actions in the env's own form again, for a user's function."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from lit_rl.envs.spaces.actions import BoxAction
from lit_rl.envs.spaces.batches import BatchEncoder, Faults, Tensors, as_tensor, torch_dtype
from lit_rl.envs.spaces.nesting import assemble, name_of, pick, walk
from lit_rl.envs.spaces.observations import CANDIDATE_PRESENT, CANDIDATES, MASK, ObservationCodec
from lit_rl.envs.spaces.parts import Arrays, GraphPart, Leaf, Part, Table
from lit_rl.utils.errors import InputError
from lit_rl.utils.transfers import upload, widest_float
from lit_rl.utils.trees import tree_map


def raw_observation(codec: ObservationCodec, arrays: Arrays) -> Any:
    """The inverse of `codec.encode`. The arrays may be padded."""
    values = {part.path: _raw_part(part, arrays) for part in codec.parts}
    if codec.has_candidates:
        ids = arrays[CANDIDATES][arrays[CANDIDATE_PRESENT]] + vars(codec.actions.space)["start"]
        values[CANDIDATES,] = ids if pick(codec.space, (CANDIDATES,)).stack else tuple(ids)
    if codec.has_mask and MASK in arrays:
        values |= {path: x[0] for path, x in _masks(codec, torch.tensor(arrays[MASK][None]), True)}
    return assemble(codec.space, (values.get(path) for path, _ in walk(codec.space)))


def _raw_part(part: Part, arrays: Arrays) -> Any:
    if isinstance(part, Leaf):
        value = _raw_leaf(part, arrays[part.key])
        return value if part.choices is None else value[()]  # a Discrete is a scalar
    if isinstance(part, GraphPart):
        edges = part.edges and _raw_columns(part.edges, arrays)[0]
        links = arrays[part.links][arrays[part.linked]]
        return spaces.GraphInstance(
            _raw_columns(part.nodes, arrays)[0], *((edges, links) if len(links) else (None, None))
        )
    columns, space = _raw_columns(part.items, arrays), part.space.feature_space
    if part.space.stack:
        return assemble(space, iter(columns))
    return tuple(assemble(space, iter(row)) for row in zip(*columns, strict=True))


def _raw_columns(table: Table, arrays: Arrays) -> list[np.ndarray]:
    return [_raw_leaf(x, arrays[x.key][arrays[table.present]]) for x in table.leaves]


def _raw_leaf(leaf: Leaf, array: np.ndarray) -> np.ndarray:
    return np.array(array if leaf.choices is None else array + leaf.space.start, leaf.space.dtype)


def _masks(codec: ObservationCodec, flags: Tensor, as_arrays: bool) -> Iterator[tuple[Any, Any]]:
    """The parts of a mask [batch, options] that the observation space declares, by their paths."""
    for path, space in walk(pick(codec.space, (MASK,)), (MASK,)):
        shape: Any = space.shape
        own, flags = flags.tensor_split([int(np.prod(shape))], 1)
        own = own.reshape(-1, *shape).to(torch_dtype(space.dtype), copy=True)
        yield path, own.numpy() if as_arrays else own


class RawBatches:
    """For spaces of a fixed size. It gives copies: tensors on the device, or else arrays."""

    def __init__(self, codec: ObservationCodec, device: torch.device, as_tensors: bool) -> None:
        self._codec, self._device, self._as_tensors = codec, device, as_tensors
        self.faults = Faults("Row")
        self._encoder = BatchEncoder(codec, device, self.faults)
        self._options = self._constant(codec.actions.choices)
        self._starts = {
            x.key: self._constant(x.space.start).long()
            for x in codec.leaves
            if x.choices is not None
        }
        # An env's action is offset + factor * the policy's.
        self._maps = {
            x: (self._constant(x.centre), self._constant(np.where(x.radius > 0, x.radius, 1)))
            if isinstance(x, BoxAction)
            else (self._constant(x.start), self._constant(1))
            for x in codec.actions.parts.values()
        }

    def observations(self, tensors: Tensors) -> Any:
        codec, values = self._codec, {}
        for leaf in codec.leaves:
            x = tensors[leaf.key]
            values[leaf.path] = x + self._starts[leaf.key] if leaf.key in self._starts else x
        if codec.has_mask:
            values |= dict(_masks(codec, tensors[MASK], False))
        return self.given(assemble(codec.space, (values[path] for path, _ in walk(codec.space))))

    def actions(self, vectors: Tensor) -> Any:
        """A Box's numbers are neither clipped nor rounded, so `encode_actions` can undo this."""
        parts = []
        for part, (offset, factor) in self._maps.items():
            action = offset + factor * vectors[:, self._codec.actions.columns[part]]
            action = action.float() if isinstance(part, BoxAction) else action.long()
            parts.append(action.reshape(-1, *part.space.shape))
        return self.given(assemble(self._codec.actions.space, iter(parts)))

    def given(self, tensors: Any) -> Any:
        return tree_map(Tensor.clone if self._as_tensors else lambda x: x.numpy().copy(), tensors)

    def encode_observations(self, observations: Any, size: int, mask: Any = None) -> Tensors:
        tensors = self._encoder.encode(observations, size, mask)
        self.faults.check_finite(tensors)
        return tensors

    def encode_actions(self, actions: Any, size: int, mask: Tensor | None) -> Tensor:
        """The policy's vectors. Each choice must be one that the flat `mask` allows."""
        codec, encoded = self._codec.actions, {}
        for path, part in codec.parts.items():
            name, (offset, factor) = name_of(("action", *path)), self._maps[part]
            try:
                action = as_tensor(pick(actions, path), name)
            except (LookupError, TypeError):
                raise InputError(f"{name} is missing, or lacks its space's form") from None
            if action.shape[:1] != (size,) or action.numel() != size * part.width:
                wanted = size, *part.space.shape
                raise InputError(f"{name} has shape {tuple(action.shape)}, not {wanted}")
            encoded[part] = (
                upload(action, self._device).reshape(size, -1).to(offset) - offset
            ) / factor
        vectors = torch.cat([encoded[part] for part in codec.columns], 1).float()
        self.faults.check_finite({"the action": vectors})
        given = vectors[:, codec.continuous :]
        choices = given.nan_to_num().round().clamp(min=0).minimum(self._options - 1)
        is_legal = given == choices
        if mask is not None and codec.choices:
            is_legal &= mask.gather(1, (choices + self._options.cumsum(0) - self._options).long())
        self.faults.check(~is_legal, f"the action is not a legal one in {codec.space}")
        return vectors

    def _constant(self, value: Any) -> Tensor:
        return upload(torch.tensor(value), self._device, widest_float(self._device))
