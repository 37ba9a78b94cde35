"""Functions that play some of an env's agents: the user's own, and random play."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pkgutil import resolve_name
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from lit_rl.envs.agent_settings import RANDOM
from lit_rl.envs.spaces.nesting import assemble, pick, walk
from lit_rl.envs.spaces.observations import ObservationCodec
from lit_rl.utils.errors import InputError, first_line
from lit_rl.utils.notices import warn_once

# Maps (agent, observation, mask from its info or None, the episode's RNG) to an action.
Script = Callable[[Any, Any, Any, np.random.Generator], Any]


def script_for(
    player: Any, codec: ObservationCodec, name: Any = None, clips: bool = False
) -> Script:
    """`name` is for messages. With `clips`, a Box's action is clipped as a policy's is."""
    if player == RANDOM:
        return partial(_at_random, codec)
    function, name = imported_player(player), name or player
    call = offering(function)

    def play(agent: Any, observation: Any, mask: Any, rng: np.random.Generator) -> Any:
        action = call(observation, agent=agent, action_mask=mask, rng=rng)
        if action is None:
            raise InputError(f"{name} gave no action for {agent}")
        with suppress(LookupError, TypeError, ValueError):  # the check names the fault
            action = _clipped(codec.actions.space, action, name) if clips else action
        if not _is_legal(codec, observation, mask, action):
            raise InputError(
                f"{name} gave {action} for {agent}, "
                f"which is not a legal action in {codec.actions.space}"
            )
        return action

    return play


def offering(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, which then gets only those keyword arguments that it names."""
    parameters = inspect.signature(function).parameters
    return lambda x, **offered: function(x, **{k: offered[k] for k in offered if k in parameters})


def _clipped(space: Space, action: Any, name: str) -> Any:
    """In the space's own form, and within its bounds."""
    parts = []
    for path, own in walk(space):
        part = pick(action, path)
        if isinstance(own, spaces.Box):
            given = np.asarray(part, float).reshape(own.shape)
            part = np.asarray(given.clip(own.low, own.high))
            if not np.allclose(part, given, equal_nan=True):
                warn_once(f"{name} gives actions outside {own}, which are clipped.")
            part = (part if own.dtype.kind == "f" else part.round()).astype(own.dtype)
        parts.append(part)
    return assemble(space, iter(parts))


def _is_legal(codec: ObservationCodec, observation: Any, mask: Any, action: Any) -> bool:
    """Many games end at an illegal move, so a faulty script would look like a weak one."""
    arrays = codec.encode(observation, mask)
    try:
        return codec.allows(arrays, codec.actions.encode(action))
    except (InputError, LookupError, TypeError):
        return False


def imported_player(path: Any) -> Callable[..., Any]:
    """The function itself, or the one that a `module:name` leads to."""
    if callable(path):
        return path
    if path.startswith("<"):
        raise InputError(
            f"The run had the function {path}, which a file can't hold. Pass it again."
        )
    try:
        return resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise InputError(f"Can't import the player {path}: {first_line(error)}") from None


def _at_random(
    codec: ObservationCodec, agent: Any, observation: Any, mask: Any, rng: np.random.Generator
) -> Any:
    sample = codec.random_sample(codec.encode(observation, mask), rng)
    return codec.actions.decode(sample[None])[0]
