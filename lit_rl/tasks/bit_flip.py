"""The smallest goal env: the bit-flipping task of Andrychowicz et al. (2017)."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class BitFlip(gym.Env):
    """Flip one bit a step until all equal the goal's, in at most `bits` steps.

    Each step costs 1 unless it reaches the goal, so random play almost never sees another reward.
    """

    def __init__(self, bits: int = 20) -> None:
        space = spaces.MultiBinary(bits)
        self.observation_space = spaces.Dict(achieved_goal=space, desired_goal=space)
        self.action_space, self.bits = spaces.Discrete(bits), bits

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits))
        self.time = 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self.state[action] ^= 1
        self.time += 1
        reward = float(self.compute_reward(self.state, self.goal, {}))
        solved = bool(self.compute_terminated(self.state, self.goal, {}))
        return self._observe(), reward, solved, self.time == self.bits, {"success": solved}

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return -(achieved_goal != desired_goal).any(-1).astype(float)

    def compute_terminated(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return (achieved_goal == desired_goal).all(-1)

    def _observe(self) -> dict[str, np.ndarray]:
        bits = {"achieved_goal": self.state, "desired_goal": self.goal}
        return {name: x.astype(np.int8) for name, x in bits.items()}
