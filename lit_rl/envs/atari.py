"""Atari games with the standard preprocessing, which ale-py does natively and on threads."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from lit_rl.envs.batch import EnvBatch
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.envs.step import End, Step
from lit_rl.utils.errors import CannotRestore, InputError, check_range, first_line, suggestion

# These would hide the raw score of a whole game, or change what a step means.
_FIXED: dict[str, Any] = {
    "autoreset_mode": "SameStep",
    "reward_clipping": False,
    "episodic_life": False,
    "life_loss_info": False,
    "continuous": False,
    "batch_size": 0,
}
_INSTEAD = {
    "reward_clipping": "data.clip_rewards",
    "episodic_life": "data.life_loss_terminals",
    "life_loss_info": "data.life_loss_terminals",
}
_GAME_FRAMES = 108_000  # ale-py's default limit: half an hour
_FULL_SCREEN = {"img_height": 210, "img_width": 160, "grayscale": False, "stack_num": 1}


def is_preprocessed(spec: Any, kwargs: Mapping[str, Any]) -> bool:
    """Whether the env is an ALE id without an `obs_type`, which asks for the raw screen or RAM."""
    is_ale = isinstance(spec, EnvSpec) and spec.entry_point == "ale_py.env:AtariEnv"
    return is_ale and "obs_type" not in spec.kwargs | dict(kwargs)


def preprocessed(spec: EnvSpec) -> EnvSpec:
    """Drop the id's frameskip, so that it is 4: "NoFrameskip" ids expect a wrapper to skip."""
    kwargs = {key: value for key, value in spec.kwargs.items() if key != "frameskip"}
    return replace(spec, entry_point=AtariGame, kwargs=kwargs)


def _emulators(settings: Mapping[str, Any], count: int, threads: int) -> Any:
    from ale_py.vector_env import AtariVectorEnv

    known = set(inspect.signature(AtariVectorEnv).parameters) - {*_FIXED, "num_envs", "num_threads"}
    for key in settings.keys() - known:
        hint = f" Use {_INSTEAD[key]}." if key in _INSTEAD else suggestion(key, known)
        raise InputError(f"data.env_kwargs.{key} is not a setting of a preprocessed game.{hint}")
    sticky = settings.get("repeat_action_probability")
    check_range("data.env_kwargs.repeat_action_probability", sticky, at_least=0, at_most=1)
    for key in ("img_height", "img_width", "stack_num", "frameskip"):
        check_range(f"data.env_kwargs.{key}", settings.get(key), at_least=1, at_most=512)
    check_range("data.env_kwargs.noop_max", settings.get("noop_max"), at_least=0)
    # ale-py writes its autoreset mode into `metadata`, which every VectorEnv shares, so copy it.
    kind = type("Emulators", (AtariVectorEnv,), {"metadata": dict(AtariVectorEnv.metadata)})
    try:
        return kind(num_envs=count, num_threads=threads, **settings, **_FIXED)
    except (gym.error.Error, TypeError, RuntimeError) as error:
        raise InputError(f"Can't start Atari with {dict(settings)}: {first_line(error)}") from None


class AtariEnvs(EnvBatch):
    name = "atari"

    def __init__(self, settings: Mapping[str, Any], num_envs: int, threads: int) -> None:
        threads = min(threads, num_envs)
        self._games = _emulators(settings, num_envs, threads)
        self.num_envs = num_envs
        self.summary = f"stepped natively on {threads} thread{'s' * (threads > 1)}"
        self.observation_space = self._games.single_observation_space
        self.action_space = self._games.single_action_space
        self.stacked_frames = self._games.single_observation_space.shape[0]
        frames = settings.get("max_num_frames_per_episode", _GAME_FRAMES)
        self.time_limit = frames // settings.get("frameskip", 4) + 1

    def reset(self, seeds: Sequence[int]) -> Arrays:
        frames, info = self._games.reset(seed=np.array(seeds) % 2**31)
        self.lives = info["lives"]
        return {"observation": frames}

    def step(self, samples: np.ndarray) -> Step:
        latest, reward, terminated, truncated, info = self._games.step(samples[:, 0].astype(int))
        done, reached = terminated | truncated, latest
        if done.any():
            reached = latest.copy()
            reached[done] = info["final_obs"][done]
        life_lost, self.lives = (info["lives"] < self.lives) & ~done, info["lives"]
        observations = {"observation": reached}, {"observation": latest}
        ends = {x: End(terminated[x], truncated[x], {}) for x in done.nonzero()[0].tolist()}
        return Step(*observations, reward.astype(float), ends, life_lost)

    def state(self) -> dict[str, Any]:
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        raise CannotRestore("ale-py can't save its vector env")

    def close(self) -> None:
        self._games.close()


class AtariGame(gym.Env):
    """One preprocessed game as a Gymnasium env, for wrappers, workers and rendering."""

    metadata: ClassVar[dict[str, Any]] = {  # type: ignore[misc]
        "render_modes": ["rgb_array"],
        "render_fps": 15,
        "sums_info": False,  # info has only the lives, which the native back end does not log
    }

    def __init__(self, render_mode: str | None = None, **settings: Any) -> None:
        if render_mode not in (None, "rgb_array"):
            raise InputError("A preprocessed Atari game renders only as rgb_array")
        self.render_mode = render_mode
        # The emulator returns only preprocessed frames, so a second one renders in colour.
        views = [settings, settings | _FULL_SCREEN] if render_mode else [settings]
        self._games = [AtariEnvs(view, 1, 1) for view in views]
        self.observation_space = self._games[0].observation_space
        self.action_space = self._games[0].action_space
        self.stack_size = self._games[0].stacked_frames
        self.max_episode_steps = self._games[0].time_limit
        self._latest: list[Arrays] = []
        self._has_restarted = False  # the emulator autoresets when a game ends

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        if seed is not None or not self._has_restarted:
            seed = int(self.np_random.integers(2**31)) if seed is None else seed
            self._latest = [game.reset([seed]) for game in self._games]
        self._has_restarted, self._shown = False, self._latest[-1]
        return self._latest[0]["observation"][0], {"lives": int(self._games[0].lives[0])}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        steps = [game.step(np.array([[action]])) for game in self._games]
        step, self._shown = steps[0], steps[-1].next_observation
        self._latest, self._has_restarted = [x.observation for x in steps], bool(step.ends)
        info = {} if step.ends else {"lives": int(self._games[0].lives[0])}
        outcome = float(step.reward[0]), bool(step.terminated[0]), bool(step.truncated[0])
        return step.next_observation["observation"][0], *outcome, info

    def render(self) -> Any:
        return self._shown["observation"][0, 0] if self.render_mode else None

    def close(self) -> None:
        for game in self._games:
            game.close()
