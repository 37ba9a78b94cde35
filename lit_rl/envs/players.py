"""Functions that play some of an env's agents: the user's own, and random play."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pkgutil import resolve_name
from typing import Any

import numpy as np

from lit_rl.envs.agent_settings import RANDOM
from lit_rl.envs.spaces.observations import MASK, ObservationCodec
from lit_rl.utils.errors import InputError, first_line

# Maps (agent, observation, mask from its info or None, the episode's RNG) to an action.
Script = Callable[[Any, Any, Any, np.random.Generator], Any]


def script_for(
    player: Any,
    codec: ObservationCodec,
    name: Any = None,
    adapt: Callable[[Any], Any] | None = None,
) -> Script:
    """`name` is for messages, and `adapt` may mend each action before it is checked."""
    if player == RANDOM:
        return partial(_at_random, codec)
    function, name = player if callable(player) else imported_player(player), name or player
    parameters = inspect.signature(function).parameters

    def play(agent: Any, observation: Any, mask: Any, rng: np.random.Generator) -> Any:
        offered = {"agent": agent, MASK: mask, "rng": rng}
        action = function(observation, **{k: x for k, x in offered.items() if k in parameters})
        if action is None:
            raise InputError(f"{name} gave no action for {agent}")
        with suppress(LookupError, TypeError, ValueError):  # the check names the fault
            action = adapt(action) if adapt else action
        if not _is_legal(codec, observation, mask, action):
            raise InputError(
                f"{name} gave {action} for {agent}, "
                f"which is not a legal action in {codec.actions.space}"
            )
        return action

    return play


def _is_legal(codec: ObservationCodec, observation: Any, mask: Any, action: Any) -> bool:
    """Many games end at an illegal move, so a faulty script would look like a weak one."""
    arrays = codec.encode(observation, mask)
    try:
        return codec.allows(arrays, codec.actions.encode(action))
    except (InputError, LookupError, TypeError):
        return False


def imported_player(path: str) -> Callable[..., Any]:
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
