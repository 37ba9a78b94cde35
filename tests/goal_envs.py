import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Bits(gym.Env):
    """Flip bits until they equal the goal's. Only its compute_reward takes a batch."""

    def __init__(self, bits=6):
        space = spaces.MultiBinary(bits)
        self.observation_space = spaces.Dict(achieved_goal=space, desired_goal=space)
        self.action_space, self.bits = spaces.Discrete(bits), bits

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.state, self.goal), self.time = self.np_random.integers(2, size=(2, self.bits)), 0
        return self.observe(), {}

    def step(self, action):
        self.state[action] ^= 1
        self.time += 1
        pair = self.state, self.goal, {}
        ends = self.compute_terminated(*pair), self.time == self.bits
        return self.observe(), self.compute_reward(*pair), *ends, {"success": ends[0]}

    def observe(self):
        return {"achieved_goal": np.int8(self.state), "desired_goal": np.int8(self.goal)}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -(achieved_goal != desired_goal).any(-1).astype(float)

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return np.array_equal(achieved_goal, desired_goal)
