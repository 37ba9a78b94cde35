"""A batch of planar drones that fly to a point, in the manner of an Isaac Lab task."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector.utils import batch_space
from torch import Tensor

_DT = 0.05
_STEPS = 100
_GRAVITY = 9.8
_TORQUE = 8.0
_DRAG, _SPIN_DRAG = 0.5, 4.0
_ARENA = 4.0
_STATE = ("_position", "_velocity", "_tilt", "_spin", "_gust", "_elapsed")


class Hover(gym.Env):
    """Each drone has two rotors, and earns up to 1 a step for being near the origin.

    The group `policy` holds its noisy sensors. The group `critic` holds the true state, the wind
    and the time. A drone is reset within the step in which it leaves the arena or runs out of time,
    and its final observation is not given.

    Args:
        noise: The standard deviation of the errors in position and velocity.
        wind: The strongest acceleration from the wind, which is drawn for each episode.
    """

    def __init__(self, num_envs: int, device: str, noise: float = 0.05, wind: float = 1.0) -> None:
        self.num_envs, self.device, self.noise, self.wind = num_envs, device, noise, wind
        groups = {"policy": 7, "critic": 9}
        self.single_observation_space = gym.spaces.Dict(
            [(name, gym.spaces.Box(-np.inf, np.inf, (size,))) for name, size in groups.items()]
        )
        self.single_action_space = gym.spaces.Box(-1, 1, (2,))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._position, self._velocity, self._gust = (self._zeros(2) for _ in range(3))
        self._tilt, self._spin, self._elapsed = (self._zeros(1) for _ in range(3))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        if seed is not None:
            torch.manual_seed(seed)
        self._restart(self._zeros(1) == 0)
        return self._observe(), {}

    def step(self, action: Tensor) -> Any:
        left, right = action.chunk(2, dim=1)
        thrust = _GRAVITY * (1 + (left + right) / 2)
        push = torch.cat([-thrust * self._tilt.sin(), thrust * self._tilt.cos() - _GRAVITY], dim=1)
        self._velocity += _DT * (push + self._gust - _DRAG * self._velocity)
        self._position += _DT * self._velocity
        self._spin += _DT * (_TORQUE * (right - left) - _SPIN_DRAG * self._spin)
        self._tilt += _DT * self._spin
        self._elapsed += 1

        distance = self._position.square().sum(1).sqrt()
        terminated, truncated = distance > _ARENA, self._elapsed[:, 0] >= _STEPS
        done = terminated | truncated
        ended = done.sum().clamp(min=1)
        log = {"distance": (distance * done).sum() / ended, "lost": terminated.sum() / ended}
        self._restart(done[:, None])
        return self._observe(), 1 / (1 + distance.square()), terminated, truncated, {"log": log}

    def state_dict(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in _STATE}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name in _STATE:
            getattr(self, name).copy_(state[name])

    def _restart(self, chosen: Tensor) -> None:
        """Reset drones with masks, since computing their indices would synchronise with a GPU."""
        position, gust = (2 * torch.rand_like(self._gust) - 1 for _ in range(2))
        self._position = torch.where(chosen, 2 * position, self._position)
        self._gust = torch.where(chosen, self.wind * gust, self._gust)
        for tensor in (self._velocity, self._tilt, self._spin, self._elapsed):
            tensor.masked_fill_(chosen, 0)

    def _observe(self) -> dict[str, Tensor]:
        motion = torch.cat([self._position, self._velocity], dim=1)
        sensed = motion + self.noise * torch.randn_like(motion)
        hidden = motion, self._gust, self._tilt, self._spin, self._elapsed / _STEPS
        return {
            "policy": torch.cat([sensed, self._tilt.sin(), self._tilt.cos(), self._spin], dim=1),
            "critic": torch.cat(hidden, dim=1),
        }

    def _zeros(self, width: int) -> Tensor:
        return torch.zeros(self.num_envs, width, dtype=torch.float32, device=self.device)
