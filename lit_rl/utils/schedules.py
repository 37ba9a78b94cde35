"""Values that change over the course of a run."""

import math


def ramp(start: float, end: float, step: float, steps: float, shape: str = "linear") -> float:
    """From `start` at step 0 to `end` at `steps`, and constant outside that range.

    The shape is `linear`, or `cosine` for half a cosine wave (Loshchilov and Hutter, 2017).
    """
    done = min(1.0, max(0, step) / steps)
    if shape == "cosine":
        done = (1 - math.cos(math.pi * done)) / 2
    return start + done * (end - start)


def kl_adapted(lr: float, kl: float, desired: float) -> float:
    """The next learning rate, after an update that moved the policy by `kl`."""
    factor = 1 / 1.5 if kl > 2 * desired else 1.5 if 0 < kl < desired / 2 else 1.0
    return min(max(lr * factor, 1e-5), 1e-2)
