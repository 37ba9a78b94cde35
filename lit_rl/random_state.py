"""The global generators of Python, NumPy and torch, on which policies and some envs draw."""

import random

import numpy as np
import torch


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
