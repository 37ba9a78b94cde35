"""Observations as a flat dict of arrays, which is how batches and networks hold them."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from lit_rl.envs.spaces.actions import ActionCodec
from lit_rl.envs.spaces.layouts import check_layout
from lit_rl.envs.spaces.nesting import Path, name_of, pick, walk
from lit_rl.envs.spaces.parts import (
    FIXED_SIZE,
    Arrays,
    GraphPart,
    Leaf,
    Part,
    SetPart,
    Table,
    check_part_names,
    unique_key,
)
from lit_rl.utils.errors import InputError, suggestion
from lit_rl.utils.limits import MAX_SIZE, check_memory

MASK = "action_mask"
CANDIDATES = "legal_actions"
MEMORY = "memory"  # a recurrent policy's state
CANDIDATE_PRESENT = f"{CANDIDATES}:present"


class TextPart(InputError):
    """An observation has a part that is text, which `auto` leaves out."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


class ObservationCodec:
    """Turns members of an observation space into arrays.

    The top-level keys `action_mask` and `legal_actions` are not features: they go to the action
    distribution, under the same names.
    """

    def __init__(self, space: Space, actions: ActionCodec) -> None:
        self.space, self.actions = space, actions
        top = space.spaces if isinstance(space, spaces.Dict) else {}
        self.has_mask = MASK in top
        self._candidates = _candidate_table(top, actions) if CANDIDATES in top else None
        self.has_candidates = self._candidates is not None
        self.parts: list[Part] = []
        for path, member in walk(space):
            if path[:1] not in ((MASK,), (CANDIDATES,)):
                taken = [item.key for part in self.parts for item in (part, *part.leaves)]
                key = unique_key(name_of(("observation", *path)), taken)
                self.parts.append(_part(key, path, member))
        self.all_parts = self.parts  # the actor's view has only some of these in `parts`
        self._for_actor: ObservationCodec | None = None
        self._list_arrays()
        self.only_box = self.boxes[0] if isinstance(space, spaces.Box) else None

    def _list_arrays(self) -> None:
        self.leaves = [leaf for part in self.parts for leaf in part.leaves]
        self.boxes = [
            x for x in self.parts if isinstance(x, Leaf) and isinstance(x.space, spaces.Box)
        ]
        # Maps the key of each variable-length array to the key of its padding mask.
        self.padded = {key: x for part in self.parts for key, x in part.padded.items()}
        self.padded |= self._candidates.padded if self._candidates else {}
        self.fixed_size = not self.padded

    def set_layouts(self, chosen: Mapping[Any, str]) -> None:
        """`model.network.layouts`. They change only how a network reads the arrays."""
        check_part_names("model.network.layouts", chosen, self.boxes, "Box")
        by_name = {str(name): layout for name, layout in chosen.items()}
        for box in self.boxes:
            if box.name in by_name:
                check_layout(f"model.network.layouts.{box.name}", by_name[box.name], box.shape)
                box.layout, box.layout_is_guessed = by_name[box.name], False

    def set_critic_only(self, chosen: Sequence[Any]) -> None:
        """`model.network.critic_only`. A name may stand for a Dict or Tuple of several parts."""
        names = {x: {name_of(x.path[: end + 1]) for end in range(len(x.path))} for x in self.parts}
        known = sorted(set().union(*names.values()))
        for name in map(str, chosen):
            if name not in known:
                hint = suggestion(name, known) or f" It has {', '.join(known) or 'only one'}."
                raise InputError(
                    f"model.network.critic_only: the observation has no part {name}.{hint}"
                )
        if chosen:
            view = self._for_actor = copy.copy(self)
            view.parts = [x for x in self.parts if names[x].isdisjoint(map(str, chosen))]
            view._list_arrays()
            if not view.parts:
                raise InputError("model.network.critic_only leaves the actor nothing to read")

    @property
    def for_actor(self) -> "ObservationCodec":
        """Without the parts that only the critic reads. The others keep their keys."""
        return self._for_actor or self

    @property
    def critic_keys(self) -> set[str]:
        """The keys of the arrays that only the critic reads."""
        keys = [{*(x.key for x in codec.leaves), *codec.padded} for codec in (self, self.for_actor)]
        return keys[0] - keys[1]

    def encode(self, observation: Any, mask: Any = None) -> Arrays:
        """`mask` is an action mask that came beside the observation."""
        if mask is None and type(observation) is np.ndarray and (box := self.only_box):
            return {box.key: box.array(observation, box.shape)}
        arrays: Arrays = {}
        key = "observation"
        observation, undeclared = self.without_undeclared_mask(observation)
        try:
            for part in self.parts:
                key = part.key
                arrays |= part.encode(pick(observation, part.path))
            if self._candidates is not None:
                key = CANDIDATES
                arrays |= self._candidates.encode(observation[CANDIDATES], stacked=True)
            key = MASK
            if self.has_mask:
                self._restrict(arrays, observation[MASK])
            for each in undeclared, mask:
                if each is not None:
                    self._restrict(arrays, each)
        except InputError:
            raise
        except (LookupError, TypeError, ValueError):
            raise InputError(f"{key} is missing, or does not have its space's form") from None
        return arrays

    def without_undeclared_mask(self, observation: Any) -> tuple[Any, Any]:
        """The observation, and a mask that it has but its space lacks, as in PettingZoo's tutorial.

        The space may be that of the `observation` beside the mask.
        """
        if self.has_mask or not isinstance(observation, Mapping) or MASK not in observation:
            return observation, None
        mask = observation[MASK] if self.actions.choices else None
        is_declared = isinstance(self.space, spaces.Dict) and "observation" in self.space.spaces
        return observation if is_declared else observation.get("observation", observation), mask

    def _restrict(self, arrays: Arrays, mask: Any) -> None:
        """Apply a mask. An action is legal only if every mask and candidate list allows it."""
        flags = self.actions.encode_mask(mask)
        if self.has_candidates:
            kept = flags[arrays[CANDIDATES]]
            arrays |= {key: arrays[key][kept] for key in (CANDIDATES, CANDIDATE_PRESENT)}
        else:
            arrays[MASK] = flags & arrays.get(MASK, True)

    def allows(self, arrays: Arrays, sample: np.ndarray) -> bool:
        if self.has_candidates:
            return sample[0] in arrays[CANDIDATES]
        return MASK not in arrays or self.actions.allows(arrays[MASK], sample)

    def random_sample(self, arrays: Arrays, rng: np.random.Generator) -> np.ndarray:
        """An encoded action, uniform over those that are legal in this observation."""
        actions = self.actions
        sample = rng.uniform(-1, 1, actions.continuous).tolist()
        if self.has_candidates:
            sample.append(arrays[CANDIDATES][rng.integers(len(arrays[CANDIDATES]))])
        elif actions.choices:
            legal = arrays.get(MASK, np.ones(sum(actions.choices), bool))
            for flags in np.split(legal, np.cumsum(actions.choices)[:-1]):
                sample.append(rng.choice(np.flatnonzero(flags)))
        return np.array(sample)

    def check_playable(self, arrays: Arrays) -> None:
        """Raise if no action is legal. Call it only where the policy must act."""
        if self.has_candidates and len(arrays[CANDIDATES]) == 0:
            raise InputError(f"{CANDIDATES} is empty, but the episode has not ended")
        if MASK in arrays and not self.actions.allows_any(arrays[MASK]):
            raise InputError(f"{MASK} allows no action, but the episode has not ended")


def is_observation_key(key: str) -> bool:
    return key.startswith(("observation", CANDIDATES, MASK, MEMORY))


def check_ignorable(keys: Sequence[str]) -> None:
    if dropped := sorted({MASK, CANDIDATES} & set(keys)):
        raise InputError(f"data.ignore_keys: without {dropped[0]}, illegal actions would be played")


def refuse_non_finite(arrays: Arrays) -> None:
    for key, array in arrays.items():
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise InputError(f"{key} is NaN or infinite")


def stack(items: Sequence[Arrays], axis: int = 0) -> Arrays:
    if len(items) == 1:
        return {key: stacked([item], axis) for key, item in items[0].items()}
    return {key: stacked(_alike(items, key), axis) for key in _keys(items)}


def stacked(arrays: Sequence[np.ndarray], axis: int = 0) -> np.ndarray:
    """A faster `np.stack` for axis 0 or 1. NumPy's costs a microsecond for each array."""
    joined = np.array(arrays)
    return np.ascontiguousarray(joined.swapaxes(0, 1)) if axis else joined


def concatenate(batches: Sequence[Arrays]) -> Arrays:
    return {key: np.concatenate(_alike(batches, key, first_axis=1)) for key in _keys(batches)}


def _keys(items: Sequence[Arrays]) -> list[str]:
    late_mask = MASK not in items[0] and any(MASK in item for item in items)
    return [*items[0], MASK] if late_mask else list(items[0])


def _alike(items: Sequence[Arrays], key: str, first_axis: int = 0) -> list[np.ndarray]:
    """One key's arrays, padded with zeros to one shape. A missing mask allows everything."""
    if key == MASK and not all(MASK in item for item in items):
        example = next(item[MASK] for item in items if MASK in item)
        rows = [next(iter(item.values())).shape[:first_axis] for item in items]
        free = [np.ones(count + example.shape[first_axis:], dtype=bool) for count in rows]
        return [item.get(MASK, allowed) for item, allowed in zip(items, free, strict=True)]
    arrays = [item[key] for item in items]
    shapes = {array.shape[first_axis:] for array in arrays}
    if len(shapes) == 1:
        return arrays
    largest = tuple(map(max, *shapes))
    if (size := len(arrays) * math.prod(largest)) > MAX_SIZE:
        check_memory(
            f"Padding {key} to {largest}", 2 * size * arrays[0].itemsize, "Use fewer steps."
        )
    padded = [np.zeros(array.shape[:first_axis] + largest, array.dtype) for array in arrays]
    for target, array in zip(padded, arrays, strict=True):
        target[tuple(map(slice, array.shape))] = array
    return padded


def _part(key: str, path: Path, space: Space) -> Part:
    try:
        if isinstance(space, FIXED_SIZE):
            return Leaf(key, path, space)
        if isinstance(space, spaces.Sequence):
            return SetPart(key, path, space)
        if isinstance(space, spaces.Graph):
            return GraphPart(key, path, space)
        raise InputError(f"{key} is a {type(space).__name__} space, which is not supported")
    except InputError as error:
        leave_out = (
            f"Leave it out with data.ignore_keys: [{name_of(path)}], or convert"
            if path
            else "Convert"
        )
        message = f"{error}. {leave_out} it with a wrapper."
        if path and (isinstance(space, spaces.Text) or str(space.dtype).startswith("<U")):
            raise TextPart(message, name_of(path)) from None
        raise InputError(message) from None


def _candidate_table(top: dict[str, Space], actions: ActionCodec) -> Table:
    space = top[CANDIDATES]
    ids = isinstance(space, spaces.Sequence) and isinstance(space.feature_space, spaces.Discrete)
    if not ids or not isinstance(actions.space, spaces.Discrete):
        raise InputError(
            f"{CANDIDATES} must be a Sequence of Discrete ids, for a Discrete action space; "
            f"it is {space}, for {actions.space}"
        )
    return Table(CANDIDATES, actions.space)
