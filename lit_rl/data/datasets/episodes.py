"""A dataset of episodes, from Minari, a log or Python, read one episode at a time."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Space

from lit_rl.data.datasets.clipping import Clipping
from lit_rl.data.datasets.encoding import (
    EncodedEpisode,
    encode_minari,
    encode_steps,
    episode_starts,
    with_known_end,
    with_mask,
)
from lit_rl.data.datasets.logs import Log
from lit_rl.data.datasets.tables import CsvFormat, Table, is_table
from lit_rl.envs.spaces.actions import ActionCodec
from lit_rl.envs.spaces.agents import Agents
from lit_rl.envs.spaces.description import describe_space, without_bounds
from lit_rl.envs.spaces.images import layout_of
from lit_rl.envs.spaces.nesting import name_of, part_names, walk, without
from lit_rl.envs.spaces.observations import MASK, ObservationCodec
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.utils.errors import InputError, blamed_on, first_line, suggestion
from lit_rl.utils.extras import import_extra, require_extra
from lit_rl.utils.notices import log

_FROM_PYTHON = "<episodes from Python>"
_DARKEST_PICTURES = 64  # if no byte is this high, they are ids or counts
_CACHE_BYTES = 100_000_000  # opening an episode takes milliseconds, however short it is


class Episodes:
    """Episodes given in Python, with their spaces.

    Args:
        episodes: A list of them, each a list of steps in the form that `RecordedEpisodes` takes.
            Or a log: a DataFrame, a dict of arrays, or a file.
    """

    def __init__(self, episodes: Any, observation_space: Space, action_space: Space) -> None:
        self.episodes = episodes
        self.observation_space, self.action_space = observation_space, action_space


class Reading(NamedTuple):
    """The keys of `data` that say how a dataset is read."""

    ignore_keys: Sequence[str] = ()
    columns: Mapping[str, Any] = {}
    csv: CsvFormat = CsvFormat()


class Dataset:
    """Checks every episode once, when it is made.

    Args:
        where: The config key that names it.
        source: A Minari id or dataset, a log, `Episodes`, or a list of episodes.
        env_spaces: The observation space and the action space of the env, if there is one.
    """

    lengths: np.ndarray  # of each episode

    def __init__(
        self,
        where: str,
        source: Any,
        env_spaces: tuple[Space, Space] | None,
        reading: Reading = Reading(),  # noqa: B008
    ) -> None:
        self._where, self._cached, self._border = where, list[EncodedEpisode](), 0
        if env_spaces is not None and isinstance(env_spaces[0], Agents):
            raise InputError(f"{where} is for an env with one agent")
        self._source = source = _opened(where, source, env_spaces, reading)
        known = part_names(source.observation_space)
        is_declared = env_spaces is None and not isinstance(source, Log)
        ignored = [key for key in reading.ignore_keys if key in known or is_declared]
        own = without(source.observation_space, ignored), source.action_space
        spaces: tuple[Space, Space] = env_spaces or own
        self.observation_space, self.action_space = spaces
        self.codec = ObservationCodec(self.observation_space, ActionCodec(self.action_space))
        if env_spaces is not None:
            _check_fits(where, own, env_spaces)
        self._clipping, self._digest = Clipping(self.codec.actions), hashlib.blake2b(digest_size=8)
        self.has_masks, self.has_rewards = False, True
        total = self._take_log(source) if isinstance(source, Log) else self._read_through()
        if not len(self.lengths):
            raise InputError(f"{where} holds no episode, or none with a step whose result is known")
        self.fingerprint, count = self._digest.hexdigest(), len(self.lengths)
        self.summary = (
            f"{count:,} episode{'s' * (count > 1)}, of {self.lengths.sum():,} steps in all, "
        )
        self.summary += (
            f"with a mean return of {total / count:,.4g}" if self.has_rewards else "with no rewards"
        )
        self.summary += self._clipping.verdict(where)
        if env_spaces is None and isinstance(source, Log):
            self.summary += f". Its observations are {spaces[0]}, and its actions {spaces[1]}"

    def __getitem__(self, index: int) -> EncodedEpisode:
        own = 0 if self._border else index
        episode = self._cached[own] if own < len(self._cached) else self._read(own)
        if self._border:
            episode = episode.part(self._border, None) if index else episode.part(0, self._border)
        episode = episode._replace(actions=self._clipping(episode.actions))
        return with_mask(episode, self.codec.actions) if self.has_masks else episode

    def cut_in_two(self, share: float) -> None:
        """Make a second episode of this last share of the only one."""
        length = int(self.lengths[0])
        self._border = min(length - 1, round((1 - share) * length))
        if not self._border:
            raise InputError("The dataset has only one step, so set data.held_out to 0")
        self.lengths = np.array([self._border, length - self._border])

    def check_rewards(self) -> None:
        if not self.has_rewards:
            raise InputError(
                f"{self._where} has no rewards, which only BC can do without. "
                "If a column holds them, name it in data.columns.reward."
            )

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
        if isinstance(self._source, Log):
            return self._source[index]
        number, start, stop = self._places[index]
        try:
            if isinstance(self._source, Episodes):
                if hasattr(episode := self._source.episodes[number], "terminations"):
                    return encode_minari(self.codec, episode)
                steps = list(episode)[start:stop]
                if not self.has_rewards:
                    steps = [{"reward": 0, **x} if isinstance(x, Mapping) else x for x in steps]
                return encode_steps(self.codec, with_known_end(steps), start, any_size=True)
            with require_extra("datasets"):
                return encode_minari(self.codec, self._source[number])
        except InputError as error:
            raise InputError(f"{self._where}: episode {number}, {error}") from None
        except (OSError, LookupError) as error:
            raise InputError(f"{self._where}: can't read episode {number}: {error}") from None

    def _take_log(self, log: Log) -> float:
        """Return the sum of the rewards."""
        self.lengths, self.has_rewards = log.lengths, log.has_rewards
        self.has_masks = MASK in log.observations
        self._clipping.count(log.actions)
        for array in log.arrays:
            self._digest.update(np.ascontiguousarray(array).data)
        return log.total_reward

    def _find_episodes(self) -> None:
        """Note the place of each: its number in the source, and its steps there."""
        listed = self._source.episodes if isinstance(self._source, Episodes) else None
        self._places: list[tuple[int, int, int | None]] = []
        rewarded: set[bool] = set()
        for number in range(len(self._source if listed is None else listed)):
            if listed is None or hasattr(episode := listed[number], "terminations"):
                self._places.append((number, 0, None))
                rewarded.add(True)
                continue
            starts = episode_starts(self.codec, steps := list(episode))
            self._places += [(number, *x) for x in zip(starts, [*starts[1:], None], strict=True)]
            rewarded |= {"reward" in step for step in steps if isinstance(step, Mapping)}
        self.has_rewards = rewarded != {False}

    def _read_through(self) -> float:
        """Return the sum of the rewards."""
        self._find_episodes()
        lengths, total, size = [], 0.0, 0
        highest = dict.fromkeys(self._pictures_in_jpeg(), 0)
        for episode in map(self._read, range(len(self._places))):
            highest = {key: max(x, episode.observations[key].max()) for key, x in highest.items()}
            lengths.append(len(episode.rewards))
            total += episode.rewards.sum()
            self.has_masks |= MASK in episode.observations
            self._clipping.count(episode.actions)
            for array in (*episode.observations.values(), episode.actions, episode.rewards):
                self._digest.update(array.tobytes())
                size += array.nbytes
            if size <= _CACHE_BYTES:
                self._cached.append(episode)
        for key, value in highest.items() if lengths else ():
            self._report_jpeg(key, is_picture=value >= _DARKEST_PICTURES)
        self.lengths = np.array(lengths)
        return total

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


def _opened(where: str, source: Any, env_spaces: Any, reading: Reading) -> Any:
    """A `Log`, `Episodes` or a Minari dataset."""
    if isinstance(source, Episodes) and is_table(source.episodes):
        seen = source.observation_space
        seen = without(seen, [x for x in reading.ignore_keys if x in part_names(seen)])
        source, env_spaces = source.episodes, (seen, source.action_space)
    if is_table(source):
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else where
        with blamed_on(name):
            return Log(Table(source, reading.csv), reading.columns, env_spaces, reading.ignore_keys)
    if reading.columns:
        raise InputError(f"data.columns is for a table or for arrays, and {where} is neither")
    if isinstance(source, list | tuple):
        if env_spaces is None:
            raise InputError(f"Without an env, give {where} as lit_rl.Episodes, with spaces")
        return Episodes(source, *env_spaces)
    source = _minari_dataset(where, source) if isinstance(source, str) else source
    if not isinstance(source, Episodes) and not hasattr(source, "iterate_episodes"):
        raise InputError(f"{where} must be a file, a Minari id, a table or a list of episodes")
    return source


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
    if isinstance(source, os.PathLike):
        return os.fspath(source)
    return source if source is None or isinstance(source, str) else _FROM_PYTHON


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
