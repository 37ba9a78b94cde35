"""Independent random streams, all spawned from the run's one seed."""

import random
import sys
from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    WEIGHTS = 0
    RANK = 1
    ENVS = 2
    EVALUATION = 3
    SCORING = 4  # for `evaluate`, so that it avoids the episodes that chose the best checkpoint
    CONSTRUCTION = 5  # for what envs draw from the global generators while they are made
    REPLAY = 6
    ENV_GLOBALS = 7  # for what envs draw from the global generators afterwards
    SEARCH = 8  # for the settings of each trial
    RECORDING = 9


def spawn_seed(seed: int, stream: Stream, *position: int) -> int:
    """The seed at one position (a rank, an env, an episode) of a stream.

    It has 31 bits, because some simulators take a signed 32-bit integer.
    """
    sequence = np.random.SeedSequence(seed, spawn_key=(stream, *position))
    return int(sequence.generate_state(1)[0] >> 1)


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):  # a worker imports torch only if its env does
        torch.manual_seed(seed)
