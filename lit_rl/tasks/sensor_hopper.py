"""MuJoCo's hopper as a real robot would be: of uncertain build, and with few sensors."""

from typing import Any

import mujoco
import numpy as np
from gymnasium import spaces
from gymnasium.envs.mujoco.hopper_v5 import HopperEnv

_JOINTS = [2, 3, 4, 8, 9, 10]  # in Hopper's observation, the three angles and their velocities
_NOISE = np.repeat([0.01, 0.1], 3)  # standard deviations, in radians and radians a second


class SensorHopper(HopperEnv):
    """Each episode scales the four masses and the friction by factors within 1 ± `spread`.

    `joints` has the noisy readings of the leg's encoders, which tell nothing of the torso. `state`
    has what only a simulator knows: Hopper's own observation, and the five factors.
    """

    def __init__(self, spread: float = 0.2, render_mode: str | None = None) -> None:
        super().__init__(render_mode=render_mode)
        self._spread, self._factors = spread, np.ones(5)
        model = self.model
        self._nominal = [
            x.copy() for x in (model.body_mass, model.body_inertia, model.geom_friction)
        ]
        self.observation_space = spaces.Dict(
            joints=spaces.Box(-np.inf, np.inf, (6,)), state=spaces.Box(-np.inf, np.inf, (16,))
        )

    def reset_model(self) -> Any:
        self._factors = 1 + self.np_random.uniform(-self._spread, self._spread, 5)
        (mass, inertia, friction), heavier = self._nominal, self._factors[:4]
        self.model.body_mass[1:] = mass[1:] * heavier  # body 0 is the world
        self.model.body_inertia[1:] = inertia[1:] * heavier[:, None]
        self.model.geom_friction[:, 0] = friction[:, 0] * self._factors[4]
        mujoco.mj_setConst(self.model, self.data)
        return super().reset_model()

    def _get_obs(self) -> Any:
        state = super()._get_obs()
        joints = state[_JOINTS] + _NOISE * self.np_random.standard_normal(6)
        state = np.concatenate([state, self._factors], dtype=np.float32)
        return {"joints": joints.astype(np.float32), "state": state}
