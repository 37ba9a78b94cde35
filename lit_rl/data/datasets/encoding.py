"""One episode as arrays, from a list of steps or from Minari."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from lit_rl.envs.spaces.actions import ActionCodec
from lit_rl.envs.spaces.nesting import pick
from lit_rl.envs.spaces.observations import MASK, ObservationCodec, stack
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.utils.errors import InputError

Step = Mapping[str, Any]
# As Gymnasium, Gym and D4RL call them.
_TERMINATED = ("terminated", "terminal", "terminals")
_TRUNCATED = ("truncated", "TimeLimit.truncated", "timeout", "timeouts")
_ENDS = (*_TERMINATED, *_TRUNCATED)
_SPLIT = "Start a new episode after every end, a time limit's included."


class EncodedEpisode(NamedTuple):
    observations: Arrays  # [steps + 1, ...]
    actions: np.ndarray  # [steps, width]
    rewards: np.ndarray
    terminated: bool  # if false, the episode was truncated

    def part(self, start: int, stop: int | None) -> "EncodedEpisode":
        """These steps as an episode, which is truncated unless it goes to the end."""
        observations = {key: x[start : stop and stop + 1] for key, x in self.observations.items()}
        outcomes = self.rewards[start:stop], self.terminated and stop is None
        return EncodedEpisode(observations, self.actions[start:stop], *outcomes)

    def steps(self, start: int, stop: int) -> Arrays:
        """Return a range of steps. Keys that belong under a batch's `next` start with "next "."""
        is_last = np.arange(start, stop)[:, None] == len(self.rewards) - 1
        following = {key: x[start + 1 : stop + 1] for key, x in self.observations.items()}
        following |= {"reward": self.rewards[start:stop, None], "done": is_last}
        following["terminated"] = is_last & self.terminated
        following["truncated"] = is_last & (not self.terminated)
        now = {key: x[start:stop] for key, x in self.observations.items()}
        now["action"] = self.actions[start:stop]
        return now | {f"next {key}": x for key, x in following.items()}


def with_mask(episode: EncodedEpisode, actions: ActionCodec) -> EncodedEpisode:
    """Add an all-true action mask if the episode has none, to batch it with masked episodes."""
    allowed = np.ones((len(episode.rewards) + 1, sum(actions.choices)), bool)
    return episode._replace(observations={MASK: allowed} | episode.observations)


def mask_of(step: Step) -> Any:
    return step.get(MASK, step.get("action_masks"))  # the second is SB3's name


def episode_starts(codec: ObservationCodec, steps: list[Any]) -> list[int]:
    """A list may hold several episodes, if a log was split at `done` but not at time limits."""
    starts = [0]
    for time, (step, following) in enumerate(pairwise(steps), 1):
        with suppress(AttributeError, LookupError, TypeError, ValueError):  # encoding names it
            given = step.get("next_observation")
            if any(map(step.get, ("done", *_ENDS))) or not (
                given is None or _agree(codec.encode(given), codec.encode(following["observation"]))
            ):
                starts.append(time)
    return starts


def encode_steps(
    codec: ObservationCodec, steps: list[Step], first: int = 0, any_size: bool = False
) -> EncodedEpisode:
    """From dicts of `observation`, `action`, `reward` and `done`.

    Errors begin with the step, counted from `first`. With `any_size`, a Box's bounds don't apply.
    """
    if not steps:
        raise InputError("step 0: the episode has no steps")
    seen, actions, rewards, following = [], [], [], None
    for time, step in enumerate(steps):
        with _at_step(first + time):
            if not isinstance(step, Mapping):
                raise InputError("give a list of episodes, each a list of dicts")
            seen.append(codec.encode(step["observation"], mask_of(step)))
            if following is not None and not _agree(following, seen[-1]):
                raise InputError(
                    f"its observation is not the next_observation of the step before. {_SPLIT} "
                    "Only an episode's last step needs a next_observation."
                )
            actions.append(codec.actions.encode(step["action"], any_size))
            rewards.append(float(step["reward"]))
            if not codec.allows(seen[-1], actions[-1]):
                raise InputError(f"the action {step['action']} is not legal")
            ends = ["done"] * bool(step["done"]) + [x for x in _ENDS if step.get(x)]
            if ends and time < len(steps) - 1:
                raise InputError(f"it is {ends[0]}, but the episode goes on. {_SPLIT}")
            given = step.get("next_observation")
            following = None if given is None else codec.encode(given)
    if not (terminated := _is_terminal(step)) and following is None:
        raise InputError(
            f"step {first + len(steps) - 1}: the last step must be done and not truncated, "
            "or have a next_observation"
        )
    seen.append(following or seen[-1])
    episode = EncodedEpisode(stack(seen), np.array(actions), np.array(rewards), terminated)
    return _finite(episode, first)


def _is_terminal(step: Step) -> bool:
    by_done = step.get("done") and not any(map(step.get, _TRUNCATED))
    return bool(next((step[name] for name in _TERMINATED if name in step), by_done))


def _agree(first: Arrays, second: Arrays) -> bool:
    """Whether two observations are the same, but for their masks and a log's rounding."""
    pairs = [(x, second[key]) for key, x in first.items() if key != MASK]
    return all(x.shape == y.shape and np.allclose(x, y, 1e-5, 0, True) for x, y in pairs)


def with_known_end(steps: list[Any]) -> list[Step]:
    """If it is not known where a truncated step led, end the episode on its observation."""
    if len(steps) < 2 or not all(isinstance(step, Mapping) for step in steps[-2:]):
        return steps
    *earlier, before, last = steps
    is_cut = any(map(last.get, _TRUNCATED)) and not _is_terminal(last)
    is_unknown = last.get("next_observation") is None and "observation" in last
    if is_cut and is_unknown and not any(map(before.get, ("done", *_ENDS))):
        return [*earlier, {"next_observation": last["observation"], **before}]
    return steps


def encode_minari(codec: ObservationCodec, episode: Any) -> EncodedEpisode:
    """Encode whole arrays at once. Go step by step only to locate an error."""
    length = len(episode.rewards)
    if length == 0:
        raise InputError("step 0: the episode has no steps")
    try:
        observations = {
            x.key: x.array(pick(episode.observations, x.path), (length + 1, *x.shape))
            for x in codec.leaves
        }
        actions = codec.actions.encode_batch(episode.actions)
    except InputError:
        for time in range(length + 1):
            with _at_step(time):
                codec.encode(_row(episode.observations, time))
                codec.actions.encode(_row(episode.actions, min(time, length - 1)), any_size=True)
        raise
    if len(actions) != length:
        raise InputError(f"step {min(length, len(actions))}: it lacks an action or a reward")
    masks = [episode.observations[MASK]] if codec.has_mask else []
    if codec.actions.choices and MASK in (episode.infos or {}):
        masks.append(episode.infos[MASK])
    if masks:
        observations[MASK] = legal = np.ones((length + 1, sum(codec.actions.choices)), bool)
        for time in range(length + 1):
            with _at_step(time):
                for mask in masks:
                    legal[time] &= codec.actions.encode_mask(_row(mask, time))
                if time < length and not codec.actions.allows(legal[time], actions[time]):
                    raise InputError("its action is not legal")
    for name, flags in (("terminated", episode.terminations), ("truncated", episode.truncations)):
        if (ends := np.flatnonzero(flags[:-1])).size:
            raise InputError(f"step {ends[0]}: it is {name}, but the episode goes on. {_SPLIT}")
    rewards = np.asarray(episode.rewards, float).reshape(length)
    return _finite(EncodedEpisode(observations, actions, rewards, bool(episode.terminations[-1])))


def _row(arrays: Any, time: int) -> Any:
    if isinstance(arrays, Mapping):
        return {key: _row(x, time) for key, x in arrays.items()}
    return tuple(_row(x, time) for x in arrays) if isinstance(arrays, tuple) else arrays[time]


def _finite(episode: EncodedEpisode, first: int = 0) -> EncodedEpisode:
    for key, array in (episode.observations | {"the reward": episode.rewards}).items():
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            time = np.argwhere(~np.isfinite(array))[0, 0]
            raise InputError(f"step {first + time}: {key} is NaN or infinite")
    return episode


@contextmanager
def _at_step(time: int) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(f"step {time}: {cause}") from None
