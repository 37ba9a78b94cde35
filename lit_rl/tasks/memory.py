"""Small tasks that can't be solved without memory."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv, PendulumEnv


class BlindCartPole(CartPoleEnv):
    """CartPole, showing the cart's position and the pole's angle but neither velocity."""

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode=render_mode)
        full: Any = self.observation_space
        self.observation_space = spaces.Box(full.low[::2], full.high[::2])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        observation, info = super().reset(seed=seed, options=options)
        return observation[::2], info

    def step(self, action: Any) -> Any:
        observation, *outcome = super().step(action)
        return observation[::2], *outcome


class BlindPendulum(PendulumEnv):
    """Pendulum, showing its angle but not its velocity."""

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode=render_mode)
        self.observation_space = spaces.Box(-1, 1, (2,))

    def _get_obs(self) -> np.ndarray:
        return super()._get_obs()[:2]


class Recall(gym.Env):
    """Shows one of `cues` once, and pays 1 for naming it after a wait of up to `longest_wait`.

    Action 0 waits, and the mask allows nothing else until the question comes.
    """

    def __init__(self, cues: int = 4, longest_wait: int = 6) -> None:
        self.cues, self.longest_wait = cues, longest_wait
        self.action_space = spaces.Discrete(1 + cues)
        self.observation_space = spaces.Dict(
            cue=spaces.Discrete(1 + cues), action_mask=spaces.MultiBinary(1 + cues)
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._cue, self._wait = 1 + self.np_random.integers([self.cues, self.longest_wait])
        return self._observe(self._cue), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        asked = bool(self._wait == 0)
        self._wait -= 1
        return self._observe(0), float(asked and action == self._cue), asked, False, {}

    def _observe(self, cue: int) -> dict[str, Any]:
        answers = np.arange(1 + self.cues) > 0
        return {"cue": cue, "action_mask": (answers == (self._wait == 0)).astype(np.int8)}
