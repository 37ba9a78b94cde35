"""The share of the envs that one process holds."""

import random
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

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

    def step_on(self, samples: bytes) -> tuple:
        """`step` with built-in values in and out."""
        return self.step(np.frombuffer(samples, np.float32).reshape(self.num_envs, -1)).for_a_pipe()


class WorkersShare(Share):
    """Also seeds, saves and restores the worker's global RNGs, which some envs use."""

    def __init__(self, recipe: EnvRecipe, rows: slice, seed: int) -> None:
        seed_globals(spawn_seed(seed, Stream.CONSTRUCTION, rows.start))
        super().__init__(recipe, rows)

    def reset(self, seeds: Sequence[int]) -> Arrays:
        seed_globals(spawn_seed(seeds[0], Stream.RANK))
        return super().reset(seeds)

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
