"""A table of steps as episodes. It is encoded at once, and an episode is a slice of it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from lit_rl.data.datasets.columns import Columns, Parts, space_of
from lit_rl.data.datasets.encoding import EncodedEpisode
from lit_rl.data.datasets.tables import Table
from lit_rl.envs.spaces.actions import ActionCodec, BoxAction
from lit_rl.envs.spaces.nesting import without
from lit_rl.envs.spaces.observations import MASK, ObservationCodec
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.utils.errors import InputError
from lit_rl.utils.extras import import_extra
from lit_rl.utils.notices import log

_MOST_OUTSIDE = 0.05  # of an observation's values


class Log:
    """`known` are the observation space and the action space; by default the data suggests them."""

    def __init__(
        self,
        table: Table,
        columns: Mapping[str, Any],
        known: tuple[Space, Space] | None,
        ignore_keys: Sequence[str],
    ) -> None:
        self._table, self._columns = table, Columns(table, columns)
        self.observation_space, self.action_space = known or self._spaces(ignore_keys)
        self.codec = ObservationCodec(self.observation_space, ActionCodec(self.action_space))
        seen, following = self._observations("observation"), self._observations("next_observation")
        self.actions = self._actions()
        self._add_masks(seen)
        self.has_rewards = (reward := self._columns.one("reward")) is not None
        self.rewards: np.ndarray = np.zeros(len(table.rows))
        if reward is not None:
            self.rewards = table.numbers(reward).reshape(len(table.rows), -1).astype(float)
            if self.rewards.shape[1] > 1:
                raise InputError(f"{reward} has more than one number in a row")
        self.observations, self._following = seen, following
        self._cut()

    def __getitem__(self, index: int) -> EncodedEpisode:
        start, length = self._starts[index], self.lengths[index]
        rows = self._order[start : start + length + 1]
        if self._ends_on_next_row[index]:
            observations = {key: x[rows] for key, x in self.observations.items()}
        else:  # nothing is known of what follows a last step, so its observation stands in
            last, final = rows[length - 1 : length], self.observations | self._following
            observations = {
                key: np.concatenate([x[rows[:length]], final[key][last]])
                for key, x in self.observations.items()
            }
        rows = rows[:length]
        outcomes = self.rewards[rows].ravel(), bool(self._terminated[index])
        return EncodedEpisode(observations, self.actions[rows], *outcomes)

    @property
    def total_reward(self) -> float:
        """Of the rows that are steps."""
        sums = np.r_[0, self.rewards[self._order].cumsum()]
        return float((sums[self._starts + self.lengths] - sums[self._starts]).sum())

    @property
    def arrays(self) -> list[np.ndarray]:
        """All that the episodes are made from."""
        parts = *self.observations.values(), *self._following.values(), self.actions, self.rewards
        return [*parts, self._order, self._starts, self.lengths, self._terminated]

    def _spaces(self, ignore_keys: Sequence[str]) -> tuple[Space, Space]:
        seen, actions = (
            space_of(self._columns.arrays(x, self._columns.parts(x, None), None), x == "action")
            for x in ("observation", "action")
        )
        return without(seen, ignore_keys), actions

    def _parts(
        self, role: str, space: Space, is_needed: bool
    ) -> tuple[Parts, dict[Any, np.ndarray]]:
        parts = self._columns.parts(role, space, is_needed)
        return parts, self._columns.arrays(role, parts, space)

    def _observations(self, role: str) -> Arrays:
        space = without(self.observation_space, [MASK] * self.codec.has_mask)
        parts, arrays = self._parts(role, space, is_needed=role == "observation")
        if self.codec.has_candidates or not self.codec.fixed_size:
            raise InputError(
                "a table can't hold sets, graphs or lists of actions. Give lists of steps."
            )
        encoded = {}
        for leaf in self.codec.leaves if arrays else ():
            values = arrays[leaf.path].reshape(len(self._table.rows), -1)
            if leaf.choices is not None:
                ids = values - np.ravel(leaf.space.start)
                self._refuse_ids(ids, np.ravel(leaf.choices), parts[leaf.path], leaf.space)
            elif leaf.dtype.kind == "f":
                is_huge = (np.abs(values) > np.finfo(leaf.dtype.name).max).any(1)
                self._table.refuse(
                    is_huge, ", ".join(parts[leaf.path]), f"does not fit {leaf.dtype}"
                )
            if role == "observation" and isinstance(leaf.space, Box):
                _warn_of_bounds(values, parts[leaf.path], leaf.space)
            encoded[leaf.key] = leaf.array(arrays[leaf.path], (len(values), *leaf.shape))
        return encoded

    def _actions(self) -> np.ndarray:
        (parts, arrays), codec = self._parts("action", self.action_space, True), self.codec.actions
        vectors = np.zeros((len(self._table.rows), codec.width), np.float32)
        for path, part in codec.parts.items():
            values = arrays[path].reshape(len(vectors), -1).astype(float)
            if not isinstance(part, BoxAction):
                self._refuse_ids(values - part.start, part.sizes, parts[path], part.space)
            vectors[:, codec.columns[part]] = part.encode(values, any_size=True)
        return vectors

    def _refuse_ids(self, ids: np.ndarray, counts: Any, names: list[str], space: Space) -> None:
        is_bad = (ids < 0) | (ids >= counts) | (ids % 1 != 0)
        column = is_bad.any(0).argmax()
        self._table.refuse(
            is_bad[:, column], names[min(column, len(names) - 1)], f"is not in {space}"
        )

    def _add_masks(self, seen: Arrays) -> None:
        actions, parts = self.codec.actions, self._columns.parts(MASK, None, is_needed=False)
        if not (parts and actions.choices):
            return
        names = [name for part in parts.values() for name in part]
        seen[MASK] = legal = np.concatenate([self._table.flags(x) for x in names], axis=1)
        actions.encode_mask(legal[0])
        places = np.cumsum([0, *actions.choices[:-1]]) + self.actions[:, actions.continuous :]
        is_legal: Any = np.take_along_axis(legal, places.astype(int), 1).all(1)
        self._table.refuse(~is_legal, names[0], "forbids that row's action")

    def _flags(self, name: str | None) -> np.ndarray:
        return (
            np.zeros(len(self._order), bool)
            if name is None
            else self._table.flags(name)[self._order, 0]
        )

    def _cut(self) -> None:
        """Find the episodes. The rows of several may be interleaved, if a column numbers them."""
        self._order = order = np.arange(len(self._table.rows))
        is_last = order == order[-1]
        if (name := self._columns.one("episode")) is not None:
            numbers = import_extra("pandas", "datasets").factorize(
                self._table.column(name).ravel()
            )[0]
            self._table.refuse(numbers < 0, name, "is missing")
            self._order = order = np.argsort(numbers, kind="stable")
            is_last[:-1] = np.diff(numbers[order]) != 0
        name = self._columns.one("terminated")
        terminated, truncated = self._flags(name), self._flags(self._columns.one("truncated"))
        is_last |= terminated | truncated | self._flags(self._columns.done())
        if name is not None and name.lower().startswith("done"):
            terminated &= ~truncated
        for key, following in self._following.items():
            pair = following[order[:-1]], self.observations[key][order[1:]]
            agrees = np.isclose(*pair, 1e-5, 0) if following.dtype.kind == "f" else np.equal(*pair)
            is_last[:-1] |= ~agrees.all(tuple(range(1, agrees.ndim)))
        ends = np.flatnonzero(is_last)
        starts = np.r_[0, ends[:-1] + 1]
        # A value needs to know where a step led. So such a last row gives only its observation.
        is_short = ~terminated[ends] & self.has_rewards & (not self._following)
        lengths = ends + 1 - starts - is_short
        self._starts, self.lengths, self._terminated, self._ends_on_next_row = (
            x[lengths > 0] for x in (starts, lengths, terminated[ends], is_short)
        )


def _warn_of_bounds(values: np.ndarray, names: list[str], space: Box) -> None:
    """An env's bounds may only be careless, so this is no refusal."""
    low, high = space.low.ravel(), space.high.ravel()
    numbers = values.astype(space.dtype, copy=False) if space.dtype.kind == "f" else values
    outside = ((numbers < low) | (numbers > high)).mean(0)
    if outside[worst := int(outside.argmax())] > _MOST_OUTSIDE:
        log.warning(
            f"{outside[worst]:.0%} of the log's column {names[min(worst, len(names) - 1)]} is "
            f"outside the env's bounds for it, {low[worst]:g} to {high[worst]:g}. "
            "Check the order of the columns, and their units."
        )
