"""The policy's actions as the env takes them.

The policy emits one flat float32 vector: unbounded numbers for all Box parts, then an index from 0
for each discrete choice. Batches keep that vector, so a log-probability is always that of the
unclipped sample.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from lit_rl.envs.spaces.nesting import assemble, children, name_of, pick, walk
from lit_rl.utils.errors import InputError
from lit_rl.utils.limits import check_size

_UNBOUNDED = 1e30  # some envs use the largest float32 to mean "no bound"


class BoxAction:
    """Maps -1..1 onto the bounds, or onto the 2 units next to a single bound, and clips."""

    def __init__(self, space: spaces.Box) -> None:
        self.space, self.width, self._shape = space, space.low.size, space.shape
        self.low, self.high = (bound.astype(float).ravel() for bound in (space.low, space.high))
        self.whole = space.dtype.kind != "f"
        # Gymnasium stores an infinite bound of an integer Box as the limit of its dtype.
        wide = space.dtype.kind in "iu" and space.dtype.itemsize >= 4
        limit = float(np.iinfo(space.dtype.str).max) if wide else _UNBOUNDED
        has_low, has_high = self.low > -limit, self.high < limit
        self.has_bounds = has_low & has_high
        self.is_bounded = bool(self.has_bounds.all())
        low = np.where(has_low, self.low, np.where(has_high, self.high - 2, -1))
        high = np.where(has_high, self.high, low + 2)
        self.centre, self.radius = low / 2 + high / 2, high / 2 - low / 2
        # Then float32 gives what float64 would round to, in fewer calls.
        self._is_symmetric = space.dtype == np.float32 and not self.centre.any()
        self._tiled: list[np.ndarray] = [np.zeros(0)]

    def decode(self, samples: np.ndarray) -> np.ndarray:
        if len(samples) != len(self._tiled[0]) or not len(samples):
            # NumPy is several times as fast on small arrays if they have one shape and dtype.
            rows = self.centre, self.radius, self.low, self.high
            dtype = np.float32 if self._is_symmetric else float
            self._tiled = [np.tile(x, (len(samples), 1)).astype(dtype) for x in rows]
        centre, radius, low, high = self._tiled
        scaled = radius * samples if self._is_symmetric else centre + radius * samples
        actions = np.minimum(np.maximum(scaled, low), high)
        actions = actions.round() if self.whole else actions
        return actions.astype(self.space.dtype, copy=False).reshape(len(samples), *self._shape)

    def encode(self, actions: np.ndarray, any_size: bool = False) -> np.ndarray:
        """The inverse of `decode`, for [actions, width]. It allows a rounding error at a bound."""
        slack = np.inf if any_size else 1e-6 * np.maximum(self.radius, np.abs(self.centre))
        is_inside = (actions >= self.low - slack) & (actions <= self.high + slack)
        if not (is_inside & np.isfinite(actions)).all():
            raise ValueError
        return self.scaled(actions)

    def scaled(self, actions: np.ndarray) -> np.ndarray:
        return (actions - self.centre) / np.where(self.radius > 0, self.radius, 1)


class ChoiceAction:
    """A Discrete, MultiDiscrete or MultiBinary, as one or more independent choices."""

    def __init__(self, space: Any) -> None:
        self.space = space
        if isinstance(space, spaces.MultiBinary):
            sizes, start = np.full(space.shape, 2), 0
        else:
            sizes, start = (
                space.n if isinstance(space, spaces.Discrete) else space.nvec,
                space.start,
            )
        self.sizes: list[int] = np.ravel(sizes).tolist()
        self.width = len(self.sizes)
        self.start = np.ravel(start).astype(np.int64)

    def decode(self, samples: np.ndarray) -> np.ndarray:
        actions = samples.astype(np.int64) + self.start
        return actions.astype(self.space.dtype).reshape(len(samples), *self.space.shape)

    def encode(self, actions: np.ndarray, any_size: bool = False) -> np.ndarray:
        """The inverse of `decode`, for [actions, width]."""
        indices = actions - self.start
        if not ((indices >= 0) & (indices < self.sizes) & (indices == indices.round())).all():
            raise ValueError
        return indices


class ActionCodec:
    """Turns the policy's vectors into members of an action space."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.parts = {path: _part(name_of(("action", *path)), leaf) for path, leaf in walk(space)}
        boxes = [part for part in self.parts.values() if isinstance(part, BoxAction)]
        choices = [part for part in self.parts.values() if isinstance(part, ChoiceAction)]
        self.continuous = sum(part.width for part in boxes)
        self.choices = [size for part in choices for size in part.sizes]
        self.width = self.continuous + len(self.choices)
        if self.width == 0:
            raise InputError(f"The action space {space} holds no action")
        check_size(
            "The action space", self.continuous + len(self.choices) * max(self.choices, default=0)
        )
        ordered: list[BoxAction | ChoiceAction] = [*boxes, *choices]
        ends = accumulate(part.width for part in ordered)
        self.columns = {x: slice(end - x.width, end) for x, end in zip(ordered, ends, strict=True)}
        flags = [False, *(flag for part in boxes for flag in part.has_bounds), False]
        edges = np.flatnonzero(np.diff(flags)).tolist()
        self.bounded_columns = list(map(slice, edges[::2], edges[1::2]))  # with both bounds
        self._mask_starts = [0, *accumulate(self.choices[:-1])]
        is_one_id = isinstance(space, spaces.Discrete) and space.dtype == np.int64
        self._first_id = vars(space)["start"] if is_one_id else None
        self._only_part: Any = self.parts.get(()) if space.shape else None

    def decode(self, samples: np.ndarray) -> Sequence[Any]:
        """The action for each row of `samples` [envs, width]."""
        if self._first_id is not None:  # the usual case, which a turn-based game meets at each move
            return [self._first_id + int(row[0]) for row in samples.tolist()]
        if self._only_part is not None:
            return self._only_part.decode(samples)
        decoded: list[Any] = [x.decode(samples[:, self.columns[x]]) for x in self.parts.values()]
        # A Box of shape () must stay an array, whereas a Discrete is a scalar.
        for index, part in enumerate(self.parts.values()):
            if isinstance(part, BoxAction) and not part.space.shape:
                decoded[index] = [np.asarray(value) for value in decoded[index]]
        return [assemble(self.space, iter(values)) for values in zip(*decoded, strict=True)]

    def encode(self, action: Any, any_size: bool = False) -> np.ndarray:
        """The policy's vector for an env action. With `any_size`, a Box's bounds don't apply."""
        return self._encoded(lambda path: [pick(action, path)], any_size)[0]

    def encode_batch(self, actions: Any) -> np.ndarray:
        """The vectors for a batch, whose parts have its axis first. A Box's bounds don't apply."""
        return self._encoded(lambda path: pick(actions, path)[:], any_size=True)

    def _encoded(self, values_at: Callable[[Any], Any], any_size: bool) -> np.ndarray:
        encoded = {}
        for path, part in self.parts.items():
            values = values_at(path)
            try:
                encoded[part] = part.encode(
                    np.array(values, float).reshape(len(values), part.width), any_size
                )
            except (TypeError, ValueError):
                shown = values[0] if len(values) == 1 else values
                raise InputError(f"the action {shown!r:.60} is not in {part.space}") from None
        return np.concatenate([encoded[part] for part in self.columns], axis=1, dtype=np.float32)

    def encode_mask(self, mask: Any) -> np.ndarray:
        """One flag for each option of each choice, from a mask that is flat or nested."""
        flags = _flags(mask, self.space)
        if len(flags) != sum(self.choices):
            options = f"{self.space} has {sum(self.choices)} options"
            raise InputError(f"action_mask has {len(flags)} flags, but {options}")
        return flags

    def only_choices(self) -> "ActionCodec":
        """The codec of the last columns of the vector, which hold its choices."""
        return ActionCodec(spaces.MultiDiscrete(self.choices))

    def check_bounded(self, algorithm: str) -> None:
        if not all(x.is_bounded for x in self.parts.values() if isinstance(x, BoxAction)):
            raise InputError(
                f"{algorithm} needs finite bounds on Box actions, not {self.space}. "
                "Bound them with a wrapper or in single_action_space, or try ppo_default."
            )

    def check_only_bounded(self, algorithm: str) -> None:
        if self.choices:
            raise InputError(f"{algorithm} takes Box actions, not {self.space}. Try sac_default.")
        self.check_bounded(algorithm)

    def allows_any(self, mask: np.ndarray) -> bool:
        return not self.choices or bool(np.logical_or.reduceat(mask, self._mask_starts).all())

    def allows(self, mask: np.ndarray, sample: np.ndarray) -> bool:
        return bool(mask[self._mask_starts + sample[self.continuous :].astype(int)].all())


def _part(name: str, space: Space) -> BoxAction | ChoiceAction:
    if isinstance(space, spaces.Box):
        return BoxAction(space)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return ChoiceAction(space)
    raise InputError(f"{name} is a {type(space).__name__} space, which is not supported")


def _flags(mask: Any, space: Space | None) -> np.ndarray:
    """Flatten a mask. If it mirrors a Dict or Tuple space, a missing part allows every action."""
    members = None if space is None else children(space)
    if mask is None and space is not None:
        parts = [_part("", leaf) for _, leaf in walk(space)]
        return np.ones(sum(sum(x.sizes) for x in parts if isinstance(x, ChoiceAction)), dtype=bool)
    if members and isinstance(mask, Mapping):
        if unknown := [key for key in mask if key not in dict(members)]:
            raise InputError(f"action_mask has the key {unknown[0]!r}, which the action has not")
        return np.concatenate([_flags(mask.get(key), child) for key, child in members])
    if isinstance(mask, tuple | list) and not all(map(np.isscalar, mask)):
        parts_of: list[Space | None] = [child for _, child in members or []]
        parts_of = parts_of if len(parts_of) == len(mask) else [None] * len(mask)
        return np.concatenate(list(map(_flags, mask, parts_of)))
    flags = np.ravel(mask)
    if flags.dtype != bool and not ((flags == 0) | (flags == 1)).all():
        raise InputError(f"action_mask must hold 1 for legal and 0 for illegal, not {mask!r:.60}")
    return flags.astype(bool)
