"""The support table's env, in a module that env workers can import without torch."""

from copy import deepcopy

import numpy as np
from gymnasium import spaces

from tests.space_envs import CLUES, AnySpaces

BOX, CHOICE = spaces.Box(-2, 2, (2,)), spaces.Discrete(3)
ACTIONS = {
    "discrete": CHOICE,
    "box": BOX,
    "boxes": spaces.Dict(a=BOX, b=spaces.Tuple([BOX])),
    "multi-discrete": spaces.MultiDiscrete([2, 3]),
    "multi-binary": spaces.MultiBinary(2),
    "mixed": spaces.Dict(move=BOX, fire=CHOICE),
}
FLAT = ("offset", "channels first", "discrete", "multi-discrete", "multi-binary")
OBSERVATIONS = {
    "box": BOX,
    "flat": spaces.Dict({name: CLUES[name][0] for name in FLAT}),
    "structured": spaces.Tuple([CLUES[name][0] for name in ("nested", "set", "graph edges")]),
    "goals": spaces.Dict(achieved_goal=BOX, desired_goal=BOX),
}


class Probe(AnySpaces):
    """Any of the spaces above, with the methods that hindsight replay and self-play call."""

    def __init__(self, actions, observations="box"):
        super().__init__(deepcopy(OBSERVATIONS[observations]), deepcopy(ACTIONS[actions]))

    def step(self, action):
        observation, reward, *rest = super().step(action)
        if self.observation_space == OBSERVATIONS["goals"]:
            reward = self.compute_reward(**observation, info={})
        return observation, reward, *rest

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.abs(achieved_goal).sum(-1)

    def set_opponents(self, opponents):
        self.opponents = opponents
