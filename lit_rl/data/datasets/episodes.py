"""A dataset of episodes, from Minari or from Python, read one episode at a time."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Space

from lit_rl.envs.spaces.actions import ActionCodec
from lit_rl.envs.spaces.agents import Agents
from lit_rl.envs.spaces.description import describe_space, without_bounds
from lit_rl.envs.spaces.images import layout_of
from lit_rl.envs.spaces.nesting import name_of, part_names, pick, walk, without
from lit_rl.envs.spaces.observations import MASK, ObservationCodec, stack
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.utils.errors import InputError, first_line, suggestion
from lit_rl.utils.extras import import_extra, require_extra
from lit_rl.utils.notices import log

Step = Mapping[str, Any]
_FROM_PYTHON = "<episodes from Python>"
# As Gymnasium, Gym and D4RL call them.
_TERMINATED = ("terminated", "terminal", "terminals")
_TRUNCATED = ("truncated", "TimeLimit.truncated", "timeout", "timeouts")
_ENDS = (*_TERMINATED, *_TRUNCATED)
_SPLIT = "Start a new episode after every end, a time limit's included."
_DARKEST_PICTURES = 64  # if no byte is this high, they are ids or counts
_CACHE_BYTES = 100_000_000  # opening an episode takes milliseconds, however short it is


class Episodes:
    """Episodes given in Python, with their spaces.

    Args:
        episodes: Each is a list of steps, in the form that `RecordedEpisodes` takes.
    """

    def __init__(
        self, episodes: Sequence[Sequence[Step]], observation_space: Space, action_space: Space
    ) -> None:
        self.episodes = episodes
        self.observation_space, self.action_space = observation_space, action_space


class EncodedEpisode(NamedTuple):
    observations: Arrays  # [steps + 1, ...]
    actions: np.ndarray  # [steps, width]
    rewards: np.ndarray
    terminated: bool  # if false, the episode was truncated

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


class Dataset:
    """Checks every episode once, when it is made.

    Args:
        where: The config key that names it.
        source: A Minari id or dataset, `Episodes`, or a list of episodes.
        env_spaces: The observation space and the action space of the env, if there is one.
    """

    def __init__(
        self,
        where: str,
        source: Any,
        env_spaces: tuple[Space, Space] | None,
        ignore_keys: Sequence[str] = (),
    ) -> None:
        self._where = where
        if env_spaces is not None and isinstance(env_spaces[0], Agents):
            raise InputError(f"{where} is for an env with one agent")
        if isinstance(source, list | tuple):
            if env_spaces is None:
                raise InputError(f"Without an env, give {where} as lit_rl.Episodes, with spaces")
            source = Episodes(source, *env_spaces)
        self._source = source = (
            _minari_dataset(where, source) if isinstance(source, str) else source
        )
        if not isinstance(source, Episodes) and not hasattr(source, "iterate_episodes"):
            raise InputError(f"{where} must be a Minari id or a list of episodes")
        known = part_names(source.observation_space)
        ignored = [key for key in ignore_keys if key in known or env_spaces is None]
        own = without(source.observation_space, ignored), source.action_space
        spaces: tuple[Space, Space] = env_spaces or own
        self.observation_space, self.action_space = spaces
        self.codec = ObservationCodec(self.observation_space, ActionCodec(self.action_space))
        if env_spaces is not None:
            _check_fits(where, own, env_spaces)
        self._read_through(len(source.episodes if isinstance(source, Episodes) else source))

    def __getitem__(self, index: int) -> EncodedEpisode:
        episode = self._cached[index] if index < len(self._cached) else self._read(index)
        return with_mask(episode, self.codec.actions) if self.has_masks else episode

    @property
    def lacks_masks(self) -> bool:
        return bool(self.codec.actions.choices) and not self.has_masks

    def check_unmasked(self, observation: Arrays) -> None:
        """Check an observation from the env for a mask, which these episodes lack."""
        if MASK not in observation:
            return
        fact = f"The env has action masks, but {self._where} has none"
        remedy = "`record` keeps them, and so does Minari's DataCollector with record_infos=True."
        if self._where == "data.demonstrations":
            raise InputError(f"{fact}, so its values would count on illegal actions. {remedy}")
        log.warning(f"{fact}, so the clone must also learn which actions are legal. {remedy}")

    def _read(self, index: int) -> EncodedEpisode:
        try:
            if isinstance(self._source, Episodes):
                if hasattr(episode := self._source.episodes[index], "terminations"):
                    return _encode_minari(self.codec, episode)
                return encode_steps(self.codec, _with_known_end(list(episode)))
            with require_extra("datasets"):
                return _encode_minari(self.codec, self._source[index])
        except InputError as error:
            raise InputError(f"{self._where}: episode {index}, {error}") from None
        except (OSError, LookupError) as error:
            raise InputError(f"{self._where}: can't read episode {index}: {error}") from None

    def _read_through(self, count: int) -> None:
        lengths, returns, digest = [], [], hashlib.blake2b(digest_size=8)
        self.has_masks, self._cached, size = False, list[EncodedEpisode](), 0
        highest = dict.fromkeys(self._pictures_in_jpeg(), 0)
        for episode in map(self._read, range(count)):
            highest = {key: max(x, episode.observations[key].max()) for key, x in highest.items()}
            lengths.append(len(episode.rewards))
            returns.append(episode.rewards.sum())
            self.has_masks |= MASK in episode.observations
            for array in (*episode.observations.values(), episode.actions, episode.rewards):
                digest.update(array.tobytes())
                size += array.nbytes
            if size <= _CACHE_BYTES:
                self._cached.append(episode)
        if not lengths:
            raise InputError(f"{self._where} holds no episode")
        for key, value in highest.items():
            self._report_jpeg(key, is_picture=value >= _DARKEST_PICTURES)
        self.lengths, self.fingerprint = np.array(lengths), digest.hexdigest()
        self.summary = (
            f"{count:,} episodes, of {sum(lengths):,} steps in all, "
            f"with a mean return of {np.mean(returns):,.4g}"
        )

    def _pictures_in_jpeg(self) -> list[str]:
        """The keys that Minari stored as JPEG. Refuse any that has not a colour picture's shape."""
        if not getattr(getattr(self._source, "storage", None), "jpeg_encoding", False):
            return []
        is_jpeg = import_extra("minari.dataset.minari_storage", "datasets").is_image_space
        for path, space in walk(self._source.action_space):
            if is_jpeg(space):
                self._report_jpeg(name_of(("action", *path)), is_picture=False)
        paths = [path for path, x in walk(self._source.observation_space) if is_jpeg(x)]
        boxes = [box for box in self.codec.boxes if box.path in paths]
        for box in boxes:
            # Once compressed, a grey picture can't be told from a map of ids.
            if len(box.shape) == 2 or layout_of(box.shape).is_grid:
                self._report_jpeg(box.key, is_picture=False)
        return [box.key for box in boxes]

    def _report_jpeg(self, key: str, is_picture: bool) -> None:
        message = (
            f"{self._where} stores {key} as JPEG, which suits pictures, but ruins a grid of ids or "
            "a mask. Write it again with `record`, or with Minari's jpeg_encoding=False."
        )
        if not is_picture:
            as_it_is = "If it is a picture, give the dataset's episodes as lit_rl.Episodes."
            raise InputError(f"{message} {as_it_is}")
        log.warning(message)


def _check_fits(where: str, own: tuple[Space, Space], of_env: tuple[Space, Space]) -> None:
    for name, theirs, ours in zip(("observation", "action"), own, of_env, strict=True):
        if _shapes(theirs) != _shapes(ours):
            raise InputError(f"{where} has the {name} space {theirs}, but the env has {ours}")
    # Actions of the right shapes may still be misread.
    stored, taken = dict[Any, Any](walk(own[1])), dict[Any, Any](walk(of_env[1]))
    boxes = [path for path, part in taken.items() if isinstance(part, Box)]
    for a, b in ((stored[path], taken[path]) for path in boxes):
        if not np.allclose([a.low, a.high], [b.low, b.high]):
            raise InputError(
                f"{where} has actions in {a}, but the env takes {b}. "
                "Give data.wrappers the wrappers that it was recorded with."
            )
    if [x for x in stored if x not in boxes] != [x for x in taken if x not in boxes]:
        raise InputError(  # a flat mask follows that order
            f"{where} has the discrete parts of its actions in another order than the env: "
            f"{own[1]}. Give the env's Dict that order."
        )


def _shapes(space: Space) -> dict[Any, Any]:
    """By path, since parts are picked by key and so their order may differ."""
    return {path: without_bounds(describe_space(part)) for path, part in walk(space)}


def name_of_source(source: Any) -> str | None:
    """Return the name under which a config records this dataset."""
    if isinstance(source, Iterator):
        raise InputError("Episodes are read more than once, so give a list and not a generator")
    return source if source is None or isinstance(source, str) else _FROM_PYTHON


def with_mask(episode: EncodedEpisode, actions: ActionCodec) -> EncodedEpisode:
    """Add an all-true action mask if the episode has none, to batch it with masked episodes."""
    allowed = np.ones((len(episode.rewards) + 1, sum(actions.choices)), bool)
    return episode._replace(observations={MASK: allowed} | episode.observations)


def _minari_dataset(where: str, name: str) -> Any:
    if name == _FROM_PYTHON:
        raise InputError(f"{where} was given in Python, which a file can't hold. Pass it again.")
    minari = import_extra("minari", "datasets")
    try:
        with require_extra("datasets"):
            return minari.load_dataset(name)
    except FileNotFoundError:
        raise InputError(
            f"{where}: there is no Minari dataset {name} in {minari.storage.get_dataset_path()}."
            f"{suggestion(name, minari.list_local_datasets())} "
            "Make one with `record`, or fetch one with `minari download`."
        ) from None
    except (OSError, ValueError, LookupError, AssertionError) as error:
        raise InputError(f"{where}: can't open {name}: {first_line(error)}") from None


def mask_of(step: Step) -> Any:
    return step.get(MASK, step.get("action_masks"))  # the second is SB3's name


def encode_steps(codec: ObservationCodec, steps: list[Step]) -> EncodedEpisode:
    """From dicts of `observation`, `action`, `reward` and `done`. Errors begin with the step."""
    if not steps:
        raise InputError("step 0: the episode has no steps")
    seen, actions, rewards, following = [], [], [], None
    for time, step in enumerate(steps):
        with _at_step(time):
            if not isinstance(step, Mapping):
                raise InputError("give a list of episodes, each a list of dicts")
            seen.append(codec.encode(step["observation"], mask_of(step)))
            if following is not None and not _agree(following, seen[-1]):
                raise InputError(
                    f"its observation is not the next_observation of the step before. {_SPLIT} "
                    "Only an episode's last step needs a next_observation."
                )
            actions.append(codec.actions.encode(step["action"]))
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
            f"step {len(steps) - 1}: the last step must be done and not truncated, "
            "or have a next_observation"
        )
    seen.append(following or seen[-1])
    return _finite(EncodedEpisode(stack(seen), np.array(actions), np.array(rewards), terminated))


def _is_terminal(step: Step) -> bool:
    by_done = step.get("done") and not any(map(step.get, _TRUNCATED))
    return bool(next((step[name] for name in _TERMINATED if name in step), by_done))


def _agree(first: Arrays, second: Arrays) -> bool:
    """Whether two observations are the same, but for their masks and a log's rounding."""
    pairs = [(x, second[key]) for key, x in first.items() if key != MASK]
    return all(x.shape == y.shape and np.allclose(x, y, 1e-5, 0, True) for x, y in pairs)


def _with_known_end(steps: list[Any]) -> list[Step]:
    """If it is not known where a truncated step led, end the episode on its observation."""
    if len(steps) < 2 or not all(isinstance(step, Mapping) for step in steps[-2:]):
        return steps
    *earlier, before, last = steps
    is_cut = any(map(last.get, _TRUNCATED)) and not _is_terminal(last)
    is_unknown = last.get("next_observation") is None and "observation" in last
    if is_cut and is_unknown and not any(map(before.get, ("done", *_ENDS))):
        return [*earlier, {"next_observation": last["observation"], **before}]
    return steps


def _encode_minari(codec: ObservationCodec, episode: Any) -> EncodedEpisode:
    """Encode whole arrays at once. Go step by step only to locate an error."""
    length = len(episode.rewards)
    if length == 0:
        raise InputError("step 0: the episode has no steps")
    try:
        observations = {
            x.key: x.array(pick(episode.observations, x.path), (length + 1, *x.shape))
            for x in codec.leaves
        }
        actions = codec.actions.encode_batch(episode.actions, slice(None))
    except InputError:
        for time in range(length + 1):
            with _at_step(time):
                codec.encode(_row(episode.observations, time))
                codec.actions.encode(_row(episode.actions, min(time, length - 1)))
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


def _finite(episode: EncodedEpisode) -> EncodedEpisode:
    for key, array in (episode.observations | {"the reward": episode.rewards}).items():
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            time = np.argwhere(~np.isfinite(array))[0, 0]
            raise InputError(f"step {time}: {key} is NaN or infinite")
    return episode


@contextmanager
def _at_step(time: int) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(f"step {time}: {cause}") from None
