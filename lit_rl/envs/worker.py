"""The envs that one worker process holds."""

import random
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from lit_rl.envs.in_process import InProcessEnvs
from lit_rl.envs.recipe import EnvRecipe, NotGymnasium
from lit_rl.errors import InputError
from lit_rl.seeding import Stream, seed_globals, spawn_seed
from lit_rl.spaces.parts import Arrays


class WorkersShare(InProcessEnvs):
    """Also looks after this process's global generators, on which some envs draw."""

    def __init__(self, recipe: EnvRecipe, rows: slice, seed: int) -> None:
        seed_globals(spawn_seed(seed, Stream.CONSTRUCTION, rows.start))
        try:
            super().__init__(recipe, rows.stop - rows.start, rows.start)
        except NotGymnasium:
            raise InputError(
                "data.backend workers and data.restart_failed_envs take only single Gymnasium envs"
            ) from None

    def describe(self) -> tuple[Any, ...]:
        return self.observation_space, self.action_space, self.stacked_frames, self.warnings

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
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        if "torch" in state and (torch := sys.modules.get("torch")):
            torch.set_rng_state(torch.tensor(state["torch"]))
