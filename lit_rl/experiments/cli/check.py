"""`check`: a first look at a config's env and network, with nothing trained or written."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from lit_rl.algorithms.base import Algorithm
from lit_rl.algorithms.footprint import check_fits
from lit_rl.algorithms.refusals import check_source
from lit_rl.data.datamodule import EnvDataModule
from lit_rl.envs.backends import Backend
from lit_rl.envs.batch import EnvBatch, check_finite
from lit_rl.envs.batched import BatchedEnvs
from lit_rl.envs.recipe import EnvRecipe, NotGymnasium
from lit_rl.envs.spaces.agents import Agents, describe_groups
from lit_rl.envs.spaces.nesting import name_of, pick, walk
from lit_rl.envs.spaces.observations import CANDIDATES, MASK
from lit_rl.experiments.cli.fit import build
from lit_rl.networks.observation_encoder import BUILT_IN, ObservationEncoder
from lit_rl.networks.readers import ImageReader
from lit_rl.policy.multi_agent_actor import as_player
from lit_rl.policy.policies import AnyPolicy
from lit_rl.policy.policy import Policy
from lit_rl.policy.random_play import at_random
from lit_rl.utils.process_state import EnvGlobals, standard_defaults
from lit_rl.utils.seeding import Stream, seed_globals, spawn_seed

_EPISODES = 20
_SECONDS = 20
_COMPARED_STEPS = 10
_SLOW_STEP_SECONDS = 0.001


def check(arguments: Sequence[str]) -> None:
    trainer, model, data = build(arguments, {})
    with EnvGlobals():
        seed_globals(trainer.seed)
        check_source(model, data)
        if data.is_offline:
            print(f"Dataset: {(dataset := data.open_dataset()).summary}")
            if model.trains_critic:
                dataset.check_rewards()
        if data.has_envs:
            _check(model, data, trainer.seed)
        if data.evaluates_on_other_envs:
            with closing(Backend("in_process").open(data.eval_recipe, 1, 1)) as envs:
                envs.reset([1])  # with this seed, the opponent plays first


def _check(model: Algorithm, data: EnvDataModule, seed: int) -> None:
    outside: set[str] = set()
    with closing(Backend("in_process").open(data.recipe, 1, 1)) as envs:
        data.check_suits(envs.observation_space)
        envs.check_statistics()
        model.open_inputs(envs)
        memory = check_fits(model, envs, data.num_envs)
        if isinstance(envs.observation_space, Agents):
            _check_agents(model, envs, seed, memory)
            return
    with closing(Backend("in_process").open(_watched(data.recipe, outside), 1, 1)) as envs:
        print(f"Observation space: {envs.observation_space}\nAction space: {envs.action_space}")
        with standard_defaults():
            policy = model.build_policy(envs.observation_space, envs.action_space)
        print("Network:", *_describe(policy), sep="\n  ")
        print(f"Memory: about {memory / 1e6:,.0f} MB a rank for the data and the network")
        data.observation_space, data.action_space = envs.observation_space, envs.action_space
        data.open_demonstrations()
        if data.demonstration_set is not None:
            print(f"Demonstrations: {data.demonstration_set.summary}")
        is_batched = isinstance(envs, BatchedEnvs)
        print(*_try_out(envs, policy, seed, is_batched), sep="\n")
    if data.num_envs > 1 and not is_batched:
        for warning in _try_two_copies(data.recipe, policy, seed):
            print(f"Warning: {warning}")
    for name in sorted(outside):
        print(f"Warning: {name} was not always a member of its space. Check its dtype and bounds.")


def _check_agents(model: Algorithm, envs: EnvBatch, seed: int, memory: int) -> None:
    space: Any = envs.observation_space
    with standard_defaults():
        policies = model.build_policy(space, space)
    print(f"Agents act {'in turn' if space.is_turn_based else 'at once'}.", describe_groups(space))
    for name, policy in zip(space.learning, policies.learners, strict=True):
        spaces = (
            f"Observation space: {policy.observation_space}",
            f"Action space: {policy.action_space}",
        )
        print(f"Group {name}:", *spaces, *_describe(policy), sep="\n  ")
    print(f"Memory: about {memory / 1e6:,.0f} MB a rank for the data and the networks")
    print(*_try_out(envs, policies, seed, False), sep="\n")


def _try_two_copies(recipe: EnvRecipe, policy: Policy, seed: int) -> list[str]:
    """Check that one copy of the env behaves the same whatever a second copy does."""

    def course(envs: EnvBatch, other_seed: int) -> list[Any]:
        observation, seen = envs.reset([seed, other_seed]), []
        for _ in range(_COMPARED_STEPS):
            step = envs.step(policy.choose(observation, greedy=True)[0])
            observation = step.observation
            own = {
                key: x[0] for key, x in observation.items() if key not in policy.observations.padded
            }
            seen.append([own, step.reward[0]])
        return seen

    with closing(Backend("in_process").open(recipe, 2, 1)) as envs:
        first, again, beside_another = (course(envs, seed + offset) for offset in (1, 1, 2))
    # An env that is not deterministic for a seed can't be checked in this way.
    if data_equivalence(first, again) and not data_equivalence(first, beside_another):
        return ["what one copy of the env does changes another. Do they share a simulator?"]
    return []


def _watched(recipe: EnvRecipe, outside: set[str]) -> EnvRecipe:
    """The same env, which adds to `outside` any observation parts that leave their spaces."""

    class Watch(gym.Wrapper):
        def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
            return self._look(self.env.reset(seed=seed))

        def step(self, action: Any) -> Any:
            return self._look(self.env.step(action))

        def _look(self, result: Any) -> Any:
            for path, space in walk(self.observation_space):
                try:
                    inside = pick(result[0], path) in space
                except (LookupError, TypeError, ValueError):
                    inside = False
                if not inside:
                    outside.add(name_of(("observation", *path)))
            return result

    def make() -> Any:
        try:
            return Watch(recipe.make())
        except NotGymnasium as other:
            return other.env

    return replace(recipe, env=make, kwargs={}, wrappers=[])


def _describe(policy: Policy) -> Iterator[str]:
    network, description = policy.network, policy.description
    sizes = description["hidden_sizes"]
    encoders: list[Any] = [x for x in network.modules() if isinstance(x, ObservationEncoder)]
    fullest = sorted(encoders, key=lambda x: -len(x.names))[:1]  # the critic may read more
    parts = [zip(x.names, x.parts, x.widths, strict=True) for x in fullest]
    for part, stages, width in chain.from_iterable(parts):
        reader, kind = stages[0], type(stages[1])
        name = next(
            (key for key, (built_in, _) in BUILT_IN.items() if built_in is kind), kind.__name__
        )
        read = f"image of {reader.space.shape}, channels first, into " * isinstance(
            reader, ImageReader
        )
        yield f"{part}: {read}{name}, giving {width} features"
    settings = dict(description["network"])
    path, arguments, _ = (settings.pop(key) for key in ("class_path", "init_args", "encoders"))
    settings["layouts"] = {x.name: x.layout for x in policy.observations.boxes if len(x.shape) > 1}
    listed = ", ".join(f"{key}: {x}" for key, x in (arguments if path else settings).items())
    yield f"{path or f'hidden layers {sizes}'} ({listed})"
    yield f"{sum(weight.numel() for weight in network.parameters()):,} weights"


def _try_out(envs: EnvBatch, policy: AnyPolicy, seed: int, is_batched: bool) -> Iterator[str]:
    """Play at random, within the legal actions, and report."""
    observation = envs.reset([seed] * envs.num_envs)
    keys, rng = set(observation), np.random.default_rng(spawn_seed(seed, Stream.RECORDING))
    player = at_random(policy, rng)
    returns: list[float] = []
    totals, steps, stepping = np.zeros(envs.num_envs), 0, 0.0
    deadline = time.monotonic() + _SECONDS
    while len(returns) < _EPISODES and time.monotonic() < deadline:
        check_finite(observation, "after a reset")
        as_player(policy).choose(observation)  # only to find the network's faults
        samples, started = player.choose(observation)[0], time.perf_counter()
        step = envs.step(samples)
        stepping, steps = stepping + time.perf_counter() - started, steps + 1
        observation, totals = step.observation, totals + step.reward
        check_finite(step.next_observation | {"reward": step.reward}, f"step {steps}")
        keys |= observation.keys()
        for index in step.ends:
            returns.append(totals[index])
            totals[index] = 0
    if isinstance(policy, Policy):
        source = next((f"from {x}" for x in (MASK, CANDIDATES) if x in keys), "all")
        yield f"Legal actions: {source}"
    if returns:
        score = f"{np.mean(returns):.4g} ± {np.std(returns):.4g}"
        yield f"Random policy: return {score} over {len(returns)} episodes"
    else:
        yield f"Warning: no episode ended in {steps:,} steps. Does the env need a time limit?"
    slow = ". Try data.backend: split, or workers" * (
        stepping / steps > _SLOW_STEP_SECONDS and not is_batched
    )
    yield f"Speed: {steps / stepping:,.0f} steps a second for one env, checks included{slow}"
