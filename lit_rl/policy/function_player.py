"""A user's function in the place of a policy, on one Gymnasium env."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np

from lit_rl.envs.batched_spaces import is_batched
from lit_rl.envs.players import imported_player, script_for
from lit_rl.envs.spaces.observations import MASK, ObservationCodec
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.utils.errors import InputError
from lit_rl.utils.seeding import Stream, spawn_seed


class FunctionPlayer:
    """Has the `choose` of a `Policy`. The env must have `tap` as its last wrapper.

    Through that, the function reads the env's own observation, and the env gets the function's own
    action. Encoding would round both, which matters to a rule that acts right at a limit.
    """

    def __init__(self, function: Any, name: str) -> None:
        self._function = imported_player(function)
        self._name = name
        self.observation: Any = None
        self.action: Any = None
        self.seed = 0

    def tap(self, env: Any) -> gym.Env:
        if not isinstance(env, gym.Env) or is_batched(env):
            raise InputError(
                "A function plays a single Gymnasium env. Give one with --env. "
                "With many agents, use evaluate --against."
            )
        return _Tap(env, self)

    def connect(self, codec: ObservationCodec) -> None:
        self._actions = codec.actions
        self._script = script_for(self._function, codec, self._name, clips=True)

    def choose(self, observation: Arrays, state: Any, *_: Any, **__: Any) -> tuple[np.ndarray, Any]:
        if state is None:  # an episode begins
            self._rng = np.random.default_rng(spawn_seed(self.seed, Stream.RECORDING))
            getattr(self._function, "reset", lambda: None)()
        mask = observation[MASK][0] if MASK in observation else None
        self.action = self._script("the agent", copy.deepcopy(self.observation), mask, self._rng)
        return self._actions.encode(self.action)[None], np.zeros((1, 0), np.float32)


class _Tap(gym.Wrapper):
    def __init__(self, env: gym.Env, player: FunctionPlayer) -> None:
        super().__init__(env)
        self._player = player

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._player.seed = seed or 0
        return self._noted(self.env.reset(seed=seed, options=options))

    def step(self, action: Any) -> Any:
        return self._noted(self.env.step(self._player.action))

    def _noted(self, result: Any) -> Any:
        if isinstance(result, tuple):  # the back end refuses anything else
            self._player.observation = result[0]
        return result
