"""`record`: playing episodes, and writing them as a Minari dataset."""

import copy
import os
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from lit_rl.envs.agent_settings import check_player, is_run
from lit_rl.envs.arguments import fingerprint, recorded
from lit_rl.envs.bindings import fingerprints
from lit_rl.envs.commands import Command
from lit_rl.envs.many_agents import ManyAgents
from lit_rl.envs.players import script_for
from lit_rl.envs.recipe import EnvRecipe, EnvSource, NotGymnasium
from lit_rl.envs.single import SingleEnv, codecs_for
from lit_rl.envs.spaces.nesting import assemble, name_of, pick, walk
from lit_rl.envs.spaces.observations import MASK, ObservationCodec, refuse_non_finite
from lit_rl.envs.spaces.parts import FIXED_SIZE
from lit_rl.envs.wrappers import time_limit, unsaved_statistics
from lit_rl.policy.checkpoint import read_checkpoint
from lit_rl.policy.compatibility import check_spaces
from lit_rl.policy.dataset_writer import DatasetWriter
from lit_rl.policy.evaluation import recorded_recipe, recorded_settings
from lit_rl.policy.loading import check_networks, policy_from
from lit_rl.policy.playing import MAX_EPISODE_STEPS, MAX_EPISODES
from lit_rl.policy.run_folder import find_checkpoint
from lit_rl.utils.config_values import as_data
from lit_rl.utils.errors import InputError, RunError, check_range
from lit_rl.utils.extras import import_extra
from lit_rl.utils.notices import log
from lit_rl.utils.process_state import EnvGlobals
from lit_rl.utils.processes.cores import torch_threads
from lit_rl.utils.processes.signals import Stopped, StopSignals
from lit_rl.utils.secrets import without_secrets
from lit_rl.utils.seeding import Stream, seed_globals, spawn_seed


def record(
    player: str | os.PathLike[str] | Callable[..., Any],
    dataset: str,
    episodes: int = 20,
    seed: int = 0,
    *,
    env: EnvSource | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    env_attrs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
    max_steps: int | None = None,
    sample: bool = False,
) -> Any:
    """Play episodes into a new Minari dataset, and return that.

    Each is saved as it ends. After a stop, the same call goes on.

    Args:
        player: A run or checkpoint; or a function from an observation to an action, its
            `module:name`, or `random`.
        dataset: The new dataset's id, such as `robot/expert-v0`.
        episodes: How many to play.
        seed: Chooses the episodes. They differ from those of training and of `evaluate`.
        env: The env for a function. For a run, it replaces the recorded one, and is needed if
            that was a function.
        env_kwargs: The env's arguments; for a run, they override the recorded ones.
        env_attrs: Set in the env. For a run, they replace its curriculum's level.
        wrappers: The env's wrappers. The dataset has the outermost one's observations and actions.
        max_steps: Truncates an episode; by default at 30,000, or the env's own limit if longer.
        sample: A run draws its actions as it did in training, and not greedily.
    """
    check_player("The player", player)
    check_range("episodes", episodes, at_least=1, at_most=MAX_EPISODES)
    check_range("seed", seed, at_least=0)
    check_range("max_steps", max_steps, at_least=1)
    with ExitStack() as stack:
        writer = stack.enter_context(closing(DatasetWriter(dataset)))
        policy, recipe, settings = _source(player, env, env_kwargs, env_attrs, wrappers, sample)
        stack.enter_context(EnvGlobals())
        stack.enter_context(torch_threads(1))
        seed_globals(spawn_seed(seed, Stream.RECORDING))
        kept = stack.enter_context(closing(_KeepObservation(_made(recipe))))
        text = [name_of(x) for x, y in walk(kept.observation_space) if isinstance(y, spaces.Text)]
        ignored = text if policy is None else recipe.ignore_keys
        codec, _ = codecs_for(kept.observation_space, kept.action_space, ignored)
        if policy is None:
            play = script_for(player, codec)
        else:
            check_spaces(policy, _Spaces(codec))
            for refusal in unsaved_statistics(kept.env):
                raise InputError(refusal)
            play = lambda _, seen, mask, __: policy.act(seen, mask, greedy=not sample)  # noqa: E731
        max_steps = max_steps or max(MAX_EPISODE_STEPS, time_limit(kept.env))
        request: dict[str, Any] = {"seed": seed, "max_steps": max_steps, "sample": sample}
        request["env_attrs"] = without_secrets({x.name: as_data(x.arguments[0]) for x in settings})
        numbers = writer.start(kept.env, _hashes(player, policy, recipe, kept, request), episodes)
        if len(writer):
            log.info(f"{dataset} has {len(writer):,} episodes already, and goes on from those.")
        single = SingleEnv(kept, 0, codec, codec.actions)
        for setting in settings:
            single.command(setting)
        try:
            for number in numbers:
                if policy is not None:
                    policy.reset()
                own_seed = spawn_seed(seed, Stream.RECORDING, number)
                fields = _episode(single, kept, codec, play, own_seed, max_steps)
                with _signals_deferred():
                    writer.add(number, own_seed, _stacked(fields, kept))
            while not writer.is_finished:
                with _signals_deferred() as signals:
                    writer.finish(signals)
        except BaseException as error:
            if not len(writer):
                raise
            note = f"{dataset} keeps the {len(writer):,} episodes that were saved."
            if isinstance(error, RunError):
                raise RunError(f"{error} {note} Run it again to go on.") from None
            log.warning(f"{note} Run it again to go on.")
            raise
    return import_extra("minari", "datasets").load_dataset(dataset)


def _source(
    player: Any, env: Any, env_kwargs: Any, env_attrs: Any, wrappers: Any, sample: bool
) -> tuple[Any, EnvRecipe, list[Command]]:
    """The policy if the player is a run, its env, and what to set in that."""
    if is_run(player):
        checkpoint = read_checkpoint(find_checkpoint(player))
        # These refuse a checkpoint before any module that it names is imported.
        settings = recorded_settings(checkpoint, env_kwargs, env_attrs)
        check_networks(checkpoint["policy"])
        recipe = recorded_recipe(checkpoint["config"]["data"], env, env_kwargs, wrappers)
        return policy_from(checkpoint["policy"]), recipe, settings
    if env is None:
        raise InputError("A player that is not a run needs an env. Give it as --env, or env=.")
    if sample:
        raise InputError("sample is for a run. Leave it out for a function or for random.")
    settings = [Command.setting(*item) for item in (env_attrs or {}).items()]
    return None, EnvRecipe(env, env_kwargs or {}, wrappers or ()), settings


def _hashes(
    player: Any, policy: Any, recipe: EnvRecipe, env: gym.Env, others: Mapping[str, Any]
) -> dict[str, Any]:
    """What must stay the same, for a stopped recording to go on. A secret may have been renewed."""
    request = {
        "player": _named(player) if policy is None else dict(policy.state_dict()),
        "env": [_named(recipe.env), str(env.observation_space), str(env.action_space)],
        "env_kwargs": recorded(without_secrets(dict(recipe.kwargs))),
        "value in the env's function": _bound(recipe),
        "wrappers": without_secrets(as_data(recipe.wrappers)),
    }
    return {key: fingerprint(x) for key, x in request.items()} | as_data(others)


def _bound(recipe: EnvRecipe) -> dict[str, Any]:
    """Code and files are left out: the user may have mended the one, and the env may write some."""
    found = fingerprints({"env": recipe.maker()})
    return {k: x for k, x in found.items() if not (k.endswith("code") or " file " in k)}


def _named(function: Any) -> Any:
    """A function's code is left out, since the user may have mended what stopped it."""
    if isinstance(function, partial):
        return as_data([function.func, function.args, without_secrets(function.keywords)])
    return as_data(function)


@contextmanager
def _signals_deferred() -> Iterator[StopSignals]:
    """Let a signal that comes meanwhile take effect afterwards, so that an episode is saved."""
    with StopSignals() as signals:
        signals.defer()
        with suppress(Stopped):
            yield signals
    if signals.received:
        signal.raise_signal(signals.received)


class _Spaces:
    def __init__(self, codec: ObservationCodec) -> None:
        self.observation_space, self.action_space = codec.space, codec.actions.space


class _KeepObservation(gym.Wrapper):
    """Keeps the latest observation as the env gave it."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self._kept(self.env.reset(seed=seed))

    def step(self, action: Any) -> Any:
        return self._kept(self.env.step(action))

    def _kept(self, result: Any) -> Any:
        self.latest = copy.deepcopy(result[0]) if isinstance(result, tuple) else None
        return result


def _made(recipe: EnvRecipe) -> gym.Env:
    try:
        env = recipe.make()
    except NotGymnasium:
        raise InputError("record needs a single Gymnasium env. Give one with --env.") from None
    leaves = [x for space in (env.observation_space, env.action_space) for _, x in walk(space)]
    if odd := [x for x in leaves if not isinstance(x, (*FIXED_SIZE, spaces.Text))]:
        env.close()
        what = "many agents" if isinstance(env, ManyAgents) else f"a {type(odd[0]).__name__} space"
        raise InputError(
            f"Minari can't store {what}. For one agent, data.dataset also takes lists."
        )
    return env


def _episode(
    env: SingleEnv,
    kept: _KeepObservation,
    codec: ObservationCodec,
    play: Callable[..., Any],
    seed: int,
    max_steps: int,
) -> dict[str, Any]:
    """The fields of Minari's `EpisodeData`, with a list of observations and one of actions."""
    seed_globals(spawn_seed(seed, Stream.ENV_GLOBALS))  # or episodes would repeat after a stop
    env.reset(seed)
    # Use a different seed from the env's, or both would draw the same random numbers.
    rng, ends = np.random.default_rng(spawn_seed(seed, Stream.RECORDING)), [False, False]
    observations, masks, actions, rewards = [kept.latest], [env.observation.get(MASK)], [], []
    while not any(ends):
        action = play("the agent", copy.deepcopy(kept.latest), masks[-1], rng)
        actions.append(copy.deepcopy(action))
        reward, *ends, _ = env.step(action, codec.actions.encode(action))
        refuse_non_finite(env.observation | {"The reward": np.array(reward)})
        observations.append(kept.latest)
        masks.append(env.observation.get(MASK))
        rewards.append(reward)
        ends[1] = ends[1] or (len(rewards) == max_steps and not ends[0])
    infos, free = {}, np.ones(sum(codec.actions.choices), bool)
    if any(mask is not None for mask in masks):
        infos[MASK] = np.array([free if mask is None else mask for mask in masks])
    flags = [[False] * (len(rewards) - 1) + [end] for end in ends]
    return {
        "observations": observations,
        "actions": actions,
        "rewards": rewards,
        "terminations": flags[0],
        "truncations": flags[1],
        "infos": infos,
    }


def _stacked(fields: dict[str, Any], env: gym.Env) -> dict[str, Any]:
    by_key = {"observations": env.observation_space, "actions": env.action_space}
    return fields | {key: _columns(space, fields[key]) for key, space in by_key.items()}


def _columns(space: gym.Space, members: list[Any]) -> Any:
    """Nested as the space is, with time as the first axis of each part."""

    def column(path: Any, part: Any) -> Any:
        values = [pick(member, path) for member in members]
        if isinstance(part, spaces.Text):
            return values
        return np.array(values, part.dtype).reshape(len(values), *part.shape)

    return assemble(space, (column(*leaf) for leaf in walk(space)))
