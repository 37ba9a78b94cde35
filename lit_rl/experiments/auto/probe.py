"""A short spell of random play, and what it shows of an env."""

import math
import time
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lit_rl.algorithms.agent_groups import build_policies
from lit_rl.data.datamodule import EnvDataModule
from lit_rl.envs.backends import Backend
from lit_rl.envs.batch import EnvBatch, check_finite
from lit_rl.envs.goal_info import has_goals
from lit_rl.envs.recipe import EnvRecipe
from lit_rl.envs.spaces.actions import ActionCodec
from lit_rl.envs.spaces.agents import STATUS, Agents, Status
from lit_rl.envs.spaces.observations import ObservationCodec
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.envs.vector import VectorEnvs
from lit_rl.experiments.auto.history import Gains, gains_from_history
from lit_rl.networks.action_range import size_correlation, wide_radii
from lit_rl.networks.settings import ActorCriticSettings
from lit_rl.policy.policy import Policy
from lit_rl.policy.random_play import RandomPlayer, at_random
from lit_rl.utils.process_state import EnvGlobals, standard_defaults
from lit_rl.utils.seeding import Stream, seed_globals, spawn_seed

# Not the run's seed, so that all the seeds of an experiment get the same settings.
_SEED = spawn_seed(0, Stream.RECORDING)
_TIMED_BATCH = 64
_FEWEST_STEPS_TO_MODEL = 500
_MOST_FEATURES_TO_MODEL = 256


@dataclass
class Findings:
    """What `choices` may know of an env. It has no name."""

    observation_space: Any
    action_space: Any
    backend: str  # the name of what steps it
    time_limit: int  # declared, or met in play; 0 if unknown
    text_parts: list[str]
    batch_size: int = 0  # of a batched simulator; 1 if it takes any size. No other is played
    steps: int = 0
    timed_steps: int = 0  # further ones, of a larger batch
    step_seconds: float = 0.0
    lengths: list[int] = field(default_factory=list)  # of the episodes that ended
    counts_lives: bool = False
    has_goals: bool = False  # and a `compute_reward` for them
    is_zero_sum: bool = False
    news: float = 1.0  # the share of steps that ended an episode early, or paid something unusual
    size_correlation: float = 0.0  # of the reward with the size of the Box actions
    gains: Gains | None = None  # None where there is too little or too much to model

    @cached_property
    def codec(self) -> ObservationCodec:
        """For an env with one agent."""
        return ObservationCodec(self.observation_space, ActionCodec(self.action_space))


def probe(data: EnvDataModule, rank: int, steps: int, seconds: float) -> Findings:
    """Play one copy of the env for these steps, or until the seconds have passed."""
    with EnvGlobals():
        seed_globals(_SEED)
        recipe = data.recipe.unwatched().from_index(rank * data.num_envs)
        backend = data.backend if data.backend.restarts else Backend("auto")
        envs, ignored = backend.open_without_text(recipe)
        with closing(envs):
            data.check_suits(envs.observation_space)
            spaces = envs.observation_space, envs.action_space
            text = ignored[len(data.recipe.ignore_keys) :]
            found = Findings(*spaces, envs.name, envs.time_limit, text)
            found.has_goals = has_goals(spaces[0]) and _computes_rewards(envs)
            is_batched = envs.name == VectorEnvs.name or envs.num_envs > 1
            found.batch_size = envs.num_envs * is_batched
            played = _play(envs, found, steps, seconds) if envs.num_envs == 1 else []
        if found.batch_size == 1 and math.isfinite(seconds):
            _time_a_batch(found, replace(recipe, ignore_keys=ignored))
    with standard_defaults():
        _analyse(found, played)
    return found


def _computes_rewards(envs: Any) -> bool:
    return not hasattr(envs, "first") or envs.first.has_wrapper_attr("compute_reward")


def _play(envs: EnvBatch, found: Findings, steps: int, seconds: float) -> list[tuple[Any, ...]]:
    """Count and time the steps, and return those of an env that can be modelled."""
    codec, player = _player(envs)
    is_small = codec is not None and codec.fixed_size and _width(codec) <= _MOST_FEATURES_TO_MODEL
    observation, played, length, durations = envs.reset([_SEED]), [], 0, []
    end, paid = time.monotonic() + seconds, []
    while found.steps < steps and time.monotonic() < end:
        action, started = player.choose(observation)[0], time.perf_counter()
        step = envs.step(action)
        durations.append(time.perf_counter() - started)
        found.steps, length = found.steps + 1, length + 1
        check_finite(step.next_observation | {"reward": step.reward}, f"step {found.steps}")
        seen = (observation, step.next_observation) if is_small else None
        played.append((action[0], step.reward[0], step.terminated[0], length == 1, seen))
        observation = step.observation
        if codec is None:
            paid.append(step.next_observation[STATUS][0, :, Status.REWARD])
        found.counts_lives |= step.life_lost is not None
        if step.ends:
            found.lengths.append(length)
            found.time_limit = found.time_limit or length * int(step.truncated[0])
            length = 0
    # The env's reward is the mean of its agents'.
    found.is_zero_sum = bool(np.any(paid)) and not np.any([abs(x[1]) > 1e-9 for x in played])
    # The first step may load or compile the simulator.
    found.step_seconds = float(np.mean(durations[1:] or durations or [0]))
    return played


def _time_a_batch(found: Findings, recipe: EnvRecipe) -> None:
    """Many copies in one batch may cost hardly more than one."""
    with closing(Backend("auto").open(recipe, _TIMED_BATCH, 1)) as envs:
        player, durations = _player(envs)[1], []
        observation = envs.reset([_SEED] * envs.num_envs)
        for _ in range(3):
            action, started = player.choose(observation)[0], time.perf_counter()
            observation = envs.step(action).observation
            durations.append(time.perf_counter() - started)
        found.step_seconds, found.timed_steps = min(durations) / envs.num_envs, 3 * envs.num_envs


def _player(envs: EnvBatch) -> tuple[ObservationCodec | None, Any]:
    space, rng = envs.observation_space, np.random.default_rng(_SEED)
    if not isinstance(space, Agents):
        codec = ObservationCodec(space, ActionCodec(envs.action_space))
        return codec, RandomPlayer(codec, rng)
    with standard_defaults():
        policies = build_policies(
            space, ActorCriticSettings(), lambda *x: Policy(x[0], x[1], [], x[2], False, math.inf)
        )
    return None, at_random(policies, rng)


def _analyse(found: Findings, played: list[tuple[Any, ...]]) -> None:
    if not played or isinstance(found.observation_space, Agents):
        return
    *columns, seen = zip(*played, strict=True)
    action, reward, terminated, is_first = (torch.tensor(np.array(x)) for x in columns)
    # An end that always comes at the same step is only a time limit.
    is_on_time = len(found.lengths) > 2 and len(set(found.lengths)) == 1
    found.time_limit = found.time_limit or is_on_time * max(found.lengths, default=0)
    is_news = (reward != reward.mode().values) | (terminated & (not is_on_time))
    found.news = float(is_news.float().mean())
    actions = found.codec.actions
    if actions.continuous:
        wide = torch.tensor(wide_radii(actions) > 0)
        numbers = action[:, wide] if wide.any() else action[:, : actions.continuous]
        found.size_correlation = size_correlation(numbers, reward)
    if seen[0] is not None and len(played) >= _FEWEST_STEPS_TO_MODEL:
        codec = found.codec
        before, after = (_features(codec, side) for side in zip(*seen, strict=True))
        choices = zip(action[:, actions.continuous :].long().T, actions.choices, strict=True)
        flags = [functional.one_hot(x, n) for x, n in choices if n <= _MOST_FEATURES_TO_MODEL]
        action = torch.cat([action, *flags], 1).double()
        found.gains = gains_from_history(before, action, reward.double(), after, is_first)


def _width(codec: ObservationCodec) -> int:
    return sum(
        math.prod(x.shape) * (1 if x.choices is None else int(np.max(x.choices)))
        for x in codec.leaves
    )


def _features(codec: ObservationCodec, observations: tuple[Arrays, ...]) -> Tensor:
    columns = []
    for leaf in codec.leaves:
        values = torch.tensor(np.concatenate([x[leaf.key] for x in observations]))
        if leaf.choices is not None:
            values = functional.one_hot(values.long(), int(np.max(leaf.choices)))
        columns.append(values.reshape(len(values), -1).double())
    return torch.cat(columns, 1)
