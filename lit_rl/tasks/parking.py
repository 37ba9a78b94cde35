"""A task with a hybrid action: a choice among manoeuvres, and the size of each."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

ACCELERATE, TURN, BRAKE = range(3)
_RADIUS, _WALL = 0.1, 1.5


class Parking(gym.Env):
    """Stop a vehicle within 0.1 of the origin. At each step it accelerates, turns or brakes.

    A step pays for the distance that it gains, and costs 0.01. Parking pays 1, and leaving the
    square costs 1. The observation is the position, the heading, the speed, and where the origin
    is as seen from the vehicle.
    """

    def __init__(self) -> None:
        self.observation_space = spaces.Box(-3, 3, (7,))
        self.action_space = spaces.Dict(
            manoeuvre=spaces.Discrete(3),
            throttle=spaces.Box(0, 1, (1,)),
            angle=spaces.Box(-np.pi / 2, np.pi / 2, (1,)),
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        # Complex numbers, so that a turn is a product.
        bearing, self._heading = np.exp(2j * np.pi * self.np_random.random(2))
        self._position, self._speed = bearing * self.np_random.uniform(0.4, 1.2), 0.0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        if action["manoeuvre"] == ACCELERATE:
            self._speed = min(0.2, self._speed + 0.02 * float(action["throttle"][0]))
        elif action["manoeuvre"] == TURN:
            self._heading *= np.exp(1j * float(action["angle"][0]))
        else:
            self._speed = max(0.0, self._speed - 0.03)
        before = abs(self._position)
        self._position += self._speed * self._heading
        is_parked = bool(abs(self._position) < _RADIUS and self._speed == 0)
        has_left = bool(max(abs(self._position.real), abs(self._position.imag)) > _WALL)
        reward = float(before - abs(self._position) - 0.01 + is_parked - has_left)
        return self._observe(), reward, is_parked or has_left, False, {"is_success": is_parked}

    def _observe(self) -> np.ndarray:
        pairs = np.array([self._position, self._heading, -self._position / self._heading])
        return np.r_[pairs.real, pairs.imag, 10 * self._speed].astype(np.float32)
