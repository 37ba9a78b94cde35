"""A wrapper for goal envs whose episodes go on after the goal is reached."""

from typing import Any

import gymnasium as gym


class TerminateAtGoal(gym.Wrapper):
    """Terminates an episode when a step earns the reward of being at the goal.

    A good policy would otherwise spend most of its training steps waiting there, and values would
    be sums of many rewards, which are slower to learn. It suits a task of reaching the goal, and
    not one of staying there.
    """

    training_only = True  # a score is of the env as it comes

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        goals = observation["achieved_goal"], observation["desired_goal"]
        terminated = bool(terminated or self.compute_terminated(*goals, info))
        return observation, reward, terminated, truncated, info

    def compute_terminated(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        reward = self.env.get_wrapper_attr("compute_reward")
        return reward(achieved_goal, desired_goal, info) == reward(desired_goal, desired_goal, info)
