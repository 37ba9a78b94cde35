"""MuJoCo's hopper as a real robot would be: of uncertain build, and with few sensors."""

from typing import Any

import mujoco
import numpy as np
from gymnasium import spaces
from gymnasium.envs.mujoco.hopper_v5 import HopperEnv

# In Hopper's observation: the leg's three angles and their velocities, and the torso's pitch and
# its velocity. The noise is a standard deviation, in radians and radians a second.
_SENSED = [2, 3, 4, 8, 9, 10, 1, 7]
_NOISE = np.array([0.01, 0.01, 0.01, 0.1, 0.1, 0.1, 0.01, 0.1])


class SensorHopper(HopperEnv):
    """Each episode scales the four masses and the friction by factors within 1 ± `spread`.

    `joints` has the noisy readings of the leg's encoders, and `imu` those of the torso's pitch.
    `state` has what only a simulator knows: Hopper's own observation, which has no noise, and
    adds the torso's height and linear velocity.
    """

    def __init__(self, spread: float = 0.2, render_mode: str | None = None) -> None:
        super().__init__(render_mode=render_mode)
        self._spread = spread
        model = self.model
        self._nominal = [
            x.copy() for x in (model.body_mass, model.body_inertia, model.geom_friction)
        ]
        sizes = {"imu": 2, "joints": 6, "state": 11}
        self.observation_space = spaces.Dict(
            {key: spaces.Box(-np.inf, np.inf, (size,)) for key, size in sizes.items()}
        )

    def reset_model(self) -> Any:
        factors = 1 + self.np_random.uniform(-self._spread, self._spread, 5)
        (mass, inertia, friction), heavier = self._nominal, factors[:4]
        self.model.body_mass[1:] = mass[1:] * heavier  # body 0 is the world
        self.model.body_inertia[1:] = inertia[1:] * heavier[:, None]
        self.model.geom_friction[:, 0] = friction[:, 0] * factors[4]
        mujoco.mj_setConst(self.model, self.data)
        return super().reset_model()

    def _get_obs(self) -> Any:
        state = super()._get_obs()
        sensed = (state[_SENSED] + _NOISE * self.np_random.standard_normal(8)).astype(np.float32)
        return {"imu": sensed[6:], "joints": sensed[:6], "state": state.astype(np.float32)}
