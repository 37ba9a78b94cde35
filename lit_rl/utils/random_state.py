"""The global generators of Python, NumPy and torch, on which policies and some envs draw."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def global_state(device: torch.device) -> dict[str, Any]:
    state = {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "cpu": torch.get_rng_state(),
    }
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


@contextmanager
def globals_kept(device: torch.device) -> Iterator[None]:
    """Restore the global RNG states on exit. Lightning's `isolate_rng` leaves out MPS."""
    state = global_state(device)
    try:
        yield
    finally:
        restore_globals(state, device)


@contextmanager
def callers_generators_kept(device: torch.device) -> Iterator[None]:
    """Like `globals_kept`, but for every GPU that `torch.manual_seed` seeds. It starts no CUDA."""
    seed, generators = torch.initial_seed(), torch.cuda.default_generators
    states = [x.get_state() for x in generators] if torch.cuda.is_initialized() else []
    try:
        with globals_kept(torch.device("cpu") if device.type == "cuda" else device):
            yield
    finally:
        torch.cuda.manual_seed_all(seed)  # which is their state if nothing had drawn from them
        for generator, state in zip(generators, states, strict=False):
            generator.set_state(state)


def restore_globals(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
