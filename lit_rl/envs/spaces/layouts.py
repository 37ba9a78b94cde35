"""What the axes of a Box mean: as `model.network.layouts` says, or else as we guess."""

from gymnasium import spaces

from lit_rl.envs.spaces.images import ImageLayout, image_layout
from lit_rl.utils.errors import InputError

BY_ROW = ("set", "sequence")  # the first axis counts items or time steps, which share features
LAYOUTS = {  # with the numbers of axes that each takes
    "vector": range(33),
    "grayscale": range(2, 3),
    "channels_first": range(3, 5),
    "channels_last": range(3, 5),
    "set": range(2, 33),
    "sequence": range(2, 33),
}
_USUAL_CHANNELS = (1, 3, 4)


def guess_layout(space: spaces.Box) -> str:
    if (image := image_layout(space)) is None:
        return "vector"
    if image.channel_axis is None:
        return "grayscale"
    return "channels_last" if image.channel_axis == len(space.shape) - 1 else "channels_first"


def check_layout(where: str, layout: str, shape: tuple[int, ...]) -> None:
    fitting = [name for name, axes in LAYOUTS.items() if len(shape) in axes]
    if layout not in fitting:
        raise InputError(f"{where} must be one of {', '.join(fitting)} for {shape}, not {layout!r}")


def image_of(layout: str, shape: tuple[int, ...]) -> ImageLayout | None:
    if layout == "grayscale":
        return ImageLayout(None, *shape)
    if layout == "channels_first":
        return ImageLayout(len(shape) - 3, *shape[-2:])
    return ImageLayout(len(shape) - 1, *shape[-3:-1]) if layout == "channels_last" else None


def is_doubtful(space: spaces.Box, image: ImageLayout | None) -> bool:
    """Whether what we took for an image may well be a table, or have its channels elsewhere."""
    if image is None:
        return False
    if image.channel_axis is None:
        return space.dtype is not None and space.dtype.kind == "f"
    channels = space.shape[image.channel_axis]
    return channels not in _USUAL_CHANNELS and not image.height == image.width != channels
