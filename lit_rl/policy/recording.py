"""`record`: playing episodes, and writing them as a Minari dataset."""

import copy
import os
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from lit_rl.envs.agent_settings import check_player, is_run
from lit_rl.envs.arguments import fingerprint, recorded
from lit_rl.envs.bindings import fingerprints
from lit_rl.envs.commands import Command
from lit_rl.envs.many_agents import ManyAgents
from lit_rl.envs.players import Script, script_for
from lit_rl.envs.recipe import EnvRecipe, EnvSource, NotGymnasium
from lit_rl.envs.single import SingleEnv, codecs_for
from lit_rl.envs.spaces.nesting import name_of, walk
from lit_rl.envs.spaces.observations import MASK, refuse_non_finite
from lit_rl.envs.spaces.parts import FIXED_SIZE
from lit_rl.envs.wrappers import time_limit, unsaved_statistics
from lit_rl.policy.checkpoint import read_checkpoint
from lit_rl.policy.compatibility import check_spaces
from lit_rl.policy.dataset_writer import DatasetWriter
from lit_rl.policy.playing import MAX_EPISODES, step_cap
from lit_rl.policy.recorded_task import policy_and_task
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
    with closing(DatasetWriter(dataset)) as writer, ExitStack() as stack:
        if is_run(player):
            saved = read_checkpoint(find_checkpoint(player))  # type: ignore[arg-type]
            policy, recipe, settings = policy_and_task(saved, env, env_kwargs, env_attrs, wrappers)
        elif env is None:
            raise InputError("A player that is not a run needs an env. Give it as --env, or env=.")
        elif sample:
            raise InputError("sample is for a run. Leave it out for a function or for random.")
        else:
            policy, recipe = None, EnvRecipe(env, env_kwargs or {}, wrappers or ())
            settings = [Command.setting(*item) for item in (env_attrs or {}).items()]
        stack.enter_context(EnvGlobals())
        stack.enter_context(torch_threads(1))
        seed_globals(spawn_seed(seed, Stream.RECORDING))
        made = stack.enter_context(closing(_made(recipe)))
        text = [name_of(x) for x, y in walk(made.observation_space) if isinstance(y, spaces.Text)]
        recorder = _Recorder(made, text if policy is None else recipe.ignore_keys)
        if policy is None:
            act = script_for(player, recorder.codec)
        else:
            read = recorder.codec.space
            check_spaces(
                policy, SimpleNamespace(observation_space=read, action_space=made.action_space)
            )
            for refusal in unsaved_statistics(made):
                raise InputError(refusal)
            act = lambda _, seen, mask, __: policy.act(seen, mask, greedy=not sample)  # noqa: E731
        max_steps = step_cap(max_steps, time_limit(made))
        request = _hashes(player, policy, recipe, made)
        attributes = without_secrets({x.name: as_data(x.arguments[0]) for x in settings})
        request |= {"seed": seed, "max_steps": max_steps, "sample": sample, "env_attrs": attributes}
        numbers = writer.start(made, as_data(request), episodes)
        if len(writer):
            log.info(f"{dataset} has {len(writer):,} episodes already, and goes on from those.")
        for setting in settings:
            setting.apply(made)
        try:
            for number in numbers:
                if policy is not None:
                    policy.reset()
                own_seed = spawn_seed(seed, Stream.RECORDING, number)
                fields = recorder.play(act, own_seed, max_steps)
                with _signals_deferred():
                    writer.add(number, own_seed, fields)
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


class _Recorder(gym.Wrapper):
    """Lies between an env and its checks, to keep the observations as the env gave them."""

    def __init__(self, env: gym.Env, ignore_keys: Sequence[str]) -> None:
        super().__init__(env)
        self.codec, actions = codecs_for(env.observation_space, env.action_space, ignore_keys)
        self._checked = SingleEnv(self, 0, self.codec, actions)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._observations: list[Any] = []
        return self._kept(self.env.reset(seed=seed))

    def step(self, action: Any) -> Any:
        return self._kept(self.env.step(action))

    def _kept(self, result: Any) -> Any:
        if isinstance(result, tuple):  # the checks refuse anything else
            self._observations.append(copy.deepcopy(result[0]))
        return result

    def play(self, act: Script, seed: int, max_steps: int) -> dict[str, Any]:
        """Play an episode, and return the fields of Minari's `EpisodeData`."""
        seed_globals(spawn_seed(seed, Stream.ENV_GLOBALS))  # or episodes would repeat after a stop
        (env := self._checked).reset(seed)
        # Use a different seed from the env's, or both would draw the same random numbers.
        rng = np.random.default_rng(spawn_seed(seed, Stream.RECORDING))
        masks, actions, rewards = [env.observation.get(MASK)], [], []
        while True:
            action = act("the agent", copy.deepcopy(self._observations[-1]), masks[-1], rng)
            actions.append(copy.deepcopy(action))
            self.codec.actions.encode(action)  # refuses one that is not in the space
            _, reward, terminated, truncated = env.step(action)
            refuse_non_finite(env.observation | {"The reward": np.array(reward)})
            masks.append(env.observation.get(MASK))
            rewards.append(reward)
            if terminated or truncated or len(rewards) >= max_steps:
                break
        infos, free = {}, np.ones(sum(self.codec.actions.choices), bool)
        if any(mask is not None for mask in masks):
            infos[MASK] = [free if mask is None else mask for mask in masks]
        earlier = [False] * (len(rewards) - 1)
        return {
            "observations": self._observations,
            "actions": actions,
            "rewards": rewards,
            "terminations": [*earlier, terminated],
            "truncations": [*earlier, truncated or not terminated],
            "infos": infos,
        }


def _hashes(player: Any, policy: Any, recipe: EnvRecipe, env: gym.Env) -> dict[str, Any]:
    """What must stay the same, for a stopped recording to go on. A secret may have been renewed."""
    # Code and files are left out: the user may have mended the one, and the env may write some.
    found = fingerprints({"env": recipe.maker()})
    values = {k: x for k, x in found.items() if not (k.endswith("code") or " file " in k)}
    request = {
        "player": _named(player) if policy is None else dict(policy.state_dict()),
        "env": [_named(recipe.env), str(env.observation_space), str(env.action_space)],
        "env_kwargs": recorded(without_secrets(dict(recipe.kwargs))),
        "value in the env's function": values,
        "wrappers": without_secrets(as_data(recipe.wrappers)),
    }
    return {key: fingerprint(x) for key, x in request.items()}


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
