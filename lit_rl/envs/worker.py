"""The share of the envs that one process holds, and how its steps cross the pipe."""

import random
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from lit_rl.envs.batch import Step
from lit_rl.envs.in_process import InProcessEnvs
from lit_rl.envs.recipe import EnvRecipe, NotGymnasium
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.utils.errors import InputError
from lit_rl.utils.seeding import Stream, seed_globals, spawn_seed


class Share(InProcessEnvs):
    def __init__(self, recipe: EnvRecipe, rows: slice) -> None:
        try:
            super().__init__(recipe, rows.stop - rows.start, rows.start)
        except NotGymnasium:
            raise InputError(
                "data.backend workers or split, and data.restart_failed_envs, take only single "
                "envs, of Gymnasium or PettingZoo"
            ) from None


class WorkersShare(Share):
    """Also seeds, saves and restores the worker's global RNGs, which some envs use."""

    def __init__(self, recipe: EnvRecipe, rows: slice, seed: int) -> None:
        seed_globals(spawn_seed(seed, Stream.CONSTRUCTION, rows.start))
        super().__init__(recipe, rows)

    def reset(self, seeds: Sequence[int]) -> Arrays:
        seed_globals(spawn_seed(seeds[0], Stream.RANK))
        return super().reset(seeds)

    def packed_step(self, samples: Any) -> list[Any]:
        latest, *rest = step = self.step(unpack(samples))
        return [pack(latest) if step.final_info else None, *map(pack, rest)]

    def state(self) -> dict[str, Any]:
        state = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
        if torch := sys.modules.get("torch"):
            state["torch"] = torch.get_rng_state().numpy()
        return super().state() | state

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        if "python" not in state:  # episodes from `BalancedEnvs` use no global RNG
            return
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        if "torch" in state and (torch := sys.modules.get("torch")):
            torch.set_rng_state(torch.tensor(state["torch"]))


def unpack_step(packed: list[Any]) -> Step:
    latest, reached, *rest = map(unpack, packed)
    return Step(latest or reached, reached, *rest)


def pack(value: Any) -> Any:
    """Turn each array into a list of built-in values, which pickles several times as fast."""
    if isinstance(value, dict):
        return {key: pack(item) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        return [value.shape, value.dtype.str, value.tobytes()]
    return value


def unpack(value: Any) -> Any:
    """Undo `pack`. The arrays are read-only."""
    if isinstance(value, dict):
        return {key: unpack(item) for key, item in value.items()}
    return np.ndarray(*value) if isinstance(value, list) else value
