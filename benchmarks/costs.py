"""Wrappers that give a task a cost."""

from typing import Any

import gymnasium as gym


class SpeedLimit(gym.Wrapper):
    """For a MuJoCo runner: `info["cost"]` is 1 in each step above this speed, in m/s."""

    def __init__(self, env: gym.Env, speed: float = 3.2) -> None:
        super().__init__(env)
        self._speed = speed

    def step(self, action: Any) -> Any:
        *result, info = self.env.step(action)
        return *result, {"cost": float(info["x_velocity"] > self._speed)}


class TorqueCost(gym.Wrapper):
    """For Pendulum: `info["cost"]` is the size of the torque."""

    def step(self, action: Any) -> Any:
        *result, _ = self.env.step(action)
        return *result, {"cost": abs(float(action[0]))}
