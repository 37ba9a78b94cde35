"""Telling an image from other arrays, and finding its channels."""

from typing import NamedTuple

import numpy as np
from gymnasium import spaces

_GRID_CELLS = 1024


class ImageLayout(NamedTuple):
    channel_axis: int | None  # None for grey; a fourth, leading axis counts as more channels
    height: int
    width: int

    @property
    def is_grid(self) -> bool:
        """Whether it is small enough to be a grid of symbols, whose bounds are a poor scale."""
        return self.height * self.width <= _GRID_CELLS


def layout_of(shape: tuple[int, ...]) -> ImageLayout:
    """Two equal axes are the height and width. Otherwise, the shorter end axis is the channels."""
    if len(shape) == 2:
        return ImageLayout(None, *shape)
    first, middle, last = shape[-3:]
    if (middle == last != first) or (first != middle and first < last):
        return ImageLayout(len(shape) - 3, middle, last)
    return ImageLayout(len(shape) - 1, first, middle)


def image_layout(space: spaces.Box) -> ImageLayout | None:
    """An image has 2 to 4 axes, isn't tiny, and holds bytes, flags, 0..1 or 0..255.

    With other bounds, or none, it has the shape of a camera's frame, as in Isaac Lab.
    """
    if not 2 <= len(space.shape) <= 4 or 0 in space.shape:
        return None
    layout = layout_of(space.shape)
    if space.dtype in (np.uint8, np.bool_):
        shortest = 8 if len(space.shape) == 2 else 5
    elif (space.low == 0).all() and ((space.high == 1).all() or (space.high == 255).all()):
        shortest = 24 if len(space.shape) == 2 else 5  # a small matrix is more often a table
    elif layout.channel_axis is not None and space.shape[layout.channel_axis] <= 4:
        if space.is_bounded("above") and not 0 < space.high.max() <= 255:
            return None  # it would be divided by that bound
        is_last, is_square = (
            layout.channel_axis == len(space.shape) - 1,
            layout.height == layout.width,
        )
        if not (is_last or is_square):
            return None  # more often a stack of tables
        shortest = 16 if is_square else 32
    else:
        return None
    return layout if min(layout.height, layout.width) >= shortest else None
