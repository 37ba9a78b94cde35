"""Writing a Minari dataset that is whole and readable at every moment.

Minari's own writer changes its files in place, so a stop or a full disk can ruin them. Here every
file is written once and then renamed. Each episode gets a file of its own, and Minari's main file
holds HDF5 links to those. At the end one ordinary main file replaces them all.
"""

import io
import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from filelock import FileLock, Timeout

from lit_rl.envs.arguments import recorded
from lit_rl.envs.spaces.nesting import children
from lit_rl.utils.errors import InputError, RunError
from lit_rl.utils.extras import import_extra
from lit_rl.utils.files import replacing, write_atomically, writing
from lit_rl.utils.processes.signals import Stopped, StopSignals

_MAIN, _METADATA = "main_data.hdf5", "metadata.json"
_EPISODES = "episodes"  # this folder exists until the dataset is finished
_REQUEST = f"{_EPISODES}/request.json"


class DatasetWriter:
    """Holds the dataset's lock until `close`. A finished dataset is refused."""

    def __init__(self, dataset: str) -> None:
        self._minari, self._h5py = (import_extra(x, "datasets") for x in ("minari", "h5py"))
        self._id, self._links = dataset, 0
        self._lengths: dict[int, int] = {}  # of the saved episodes, by their number
        self._count = self._steps = self._bytes = 0  # of the episodes that readers are shown
        self._check_id()
        try:
            self._folder = self._minari.storage.get_dataset_path(dataset).absolute()
            self._folder.parent.mkdir(parents=True, exist_ok=True)
            self._data, self._hidden = self._folder / "data", self._beside("partial")
            self._refuse_finished()
            self._lock = FileLock(self._beside("lock"))
            self._lock.acquire(timeout=0)
        except Timeout:
            raise InputError(f"Another process is recording {dataset}") from None
        except OSError as error:
            raise InputError(
                f"Can't write {error.filename}: {error.strerror}. "
                "Set MINARI_DATASETS_PATH to another folder for datasets."
            ) from None

    def __len__(self) -> int:
        return len(self._lengths)

    @property
    def is_finished(self) -> bool:
        return self._folder.exists() and not (self._data / _REQUEST).exists()

    def start(self, env: gym.Env, request: Mapping[str, Any], episodes: int) -> list[int]:
        """Return the numbers of the episodes to play. `request` must be as it was before a stop."""
        self._spaces = {"observations": env.observation_space, "actions": env.action_space}
        self._metadata, self._request = self._describe(env), json.dumps(request)
        self._refuse_finished()
        shutil.rmtree(self._hidden, ignore_errors=True)
        if self._folder.exists():
            self._refuse_another(request)
            for path in (self._data / _EPISODES).glob("[0-9]*.hdf5"):
                # A torn one is played again.
                with path.open("rb") as file, suppress(OSError), self._h5py.File(file) as one:
                    self._lengths[int(path.stem)] = int(one["episode"].attrs["total_steps"])
            self._publish()
        wanted = max(episodes, max(self._lengths, default=0) + 1)
        return [number for number in range(wanted) if number not in self._lengths]

    def add(self, number: int, seed: int, fields: Mapping[str, Any]) -> None:
        """Save an episode, given as a list for each field of Minari's `EpisodeData`."""
        with self._h5py.File(content := io.BytesIO(), "w") as file:
            episode = file.create_group("episode")
            episode.attrs.update(id=number, seed=seed, total_steps=len(fields["rewards"]))
            episode.create_group("infos").update(fields["infos"])
            episode.update({key: fields[key] for key in ("rewards", "terminations", "truncations")})
            for key, space in self._spaces.items():
                _store(episode, key, space, fields[key])
        if not self._folder.exists():
            self._create()
        write_atomically(self._data / _name(number), content.getvalue())
        self._lengths[number] = len(fields["rewards"])
        self._publish()

    def finish(self, signals: StopSignals) -> None:
        """Copy the episodes into the main file. A signal that `signals` has deferred ends this."""
        with (
            replacing(self._data / _MAIN) as partial,
            open(partial.name, "r+b") as file,  # given a path, HDF5 crashes on a full disk
            self._h5py.File(file, "w", track_order=True) as main,
        ):
            for number in range(self._count):
                if signals.received:
                    raise Stopped(signals.received)
                with self._h5py.File(io.BytesIO((self._data / _name(number)).read_bytes())) as one:
                    main.copy(one["episode"], f"episode_{number}")
        self._links, self._bytes = self._count, (self._data / _MAIN).stat().st_size
        self._write_metadata(self._data)
        with writing(self._hidden):
            (self._data / _EPISODES).rename(self._hidden)
        shutil.rmtree(self._hidden, ignore_errors=True)

    def close(self) -> None:
        try:
            if self._links > self._count:  # to append, Minari counts the links
                with suppress(RunError):
                    self._write_links(self._data, self._count)
        finally:
            self._lock.release()

    def _beside(self, suffix: str) -> Path:
        return self._folder.with_name(f".{self._folder.name}.{suffix}")

    def _check_id(self) -> None:
        try:
            self._minari.dataset.minari_dataset.parse_dataset_id(self._id)
        except (TypeError, ValueError):
            if len(str(self._id).rpartition("/")[0]) == 1:
                why = "Minari needs two or more characters before the slash"
            elif not str(self._id).rpartition("-v")[2].isdigit():
                why = "it must end in a version"
            else:
                why = "it may have only letters, digits, - and _ between its slashes"
            raise InputError(
                f"A dataset's id is like robot/expert-v0, and not {self._id}: {why}."
            ) from None

    def _refuse_finished(self) -> None:
        if self.is_finished:
            shutil.rmtree(self._hidden, ignore_errors=True)  # a kill may have left it
            raise InputError(
                f"The dataset {self._id} exists already, in {self._folder}. Choose another version."
            )

    def _refuse_another(self, request: Mapping[str, Any]) -> None:
        with suppress(json.JSONDecodeError):  # a torn file must not keep it from going on
            begun = json.loads((self._data / _REQUEST).read_bytes())
            if changed := [key for key in request if begun.get(key) != request[key]]:
                raise InputError(
                    f"The dataset {self._id} exists already, and was begun with another "
                    f"{changed[0]}. Run the same command to go on, or choose another version."
                )

    def _describe(self, env: gym.Env) -> dict[str, Any]:
        serialize = self._minari.serialization.serialize_space
        metadata = {
            "dataset_id": self._id,
            "minari_version": self._minari.__version__,
            "data_format": "hdf5",
            "jpeg_encoding": False,
            "observation_space": serialize(env.observation_space),
            "action_space": serialize(env.action_space),
        }
        with suppress(TypeError, ValueError):  # JSON can't hold some envs or their arguments
            if env.spec is not None:
                metadata["env_spec"] = json.dumps(recorded(json.loads(env.spec.to_json())))
        return metadata

    def _create(self) -> None:
        with writing(self._folder):
            for depth in range(self._id.count("/")):
                if not (file := self._folder.parents[depth] / "namespace_metadata.json").exists():
                    write_atomically(file, b"{}")
            (data := self._hidden / "data").joinpath(_EPISODES).mkdir(parents=True)
            write_atomically(data / _REQUEST, self._request.encode())
            self._write_links(data, 0)
            self._write_metadata(data)
            self._hidden.rename(self._folder)

    def _publish(self) -> None:
        """Show readers the episodes up to the first that is missing."""
        while self._count in self._lengths:
            self._steps += self._lengths[self._count]
            self._bytes += (self._data / _name(self._count)).stat().st_size
            self._count += 1
        if self._links < self._count:  # with links to spare, the time stays linear in the episodes
            self._write_links(self._data, 2 * self._count)
        self._write_metadata(self._data)

    def _write_links(self, data: Path, count: int) -> None:
        with self._h5py.File(content := io.BytesIO(), "w", track_order=True) as file:
            for number in range(count):
                file[f"episode_{number}"] = self._h5py.ExternalLink(_name(number), "episode")
        write_atomically(data / _MAIN, content.getvalue())
        self._links = count

    def _write_metadata(self, data: Path) -> None:
        totals = {"total_episodes": self._count, "total_steps": self._steps}
        metadata = self._metadata | totals | {"dataset_size": round(self._bytes / 1e6, 1)}
        write_atomically(data / _METADATA, json.dumps(metadata).encode())


def _name(number: int) -> str:
    return f"{_EPISODES}/{number}.hdf5"


def _store(parent: Any, name: str, space: Any, members: list[Any]) -> None:
    """Lay out members of a space as Minari does, with time as the first axis of each part."""
    if (parts := children(space)) is not None:
        group, is_tuple = parent.create_group(name), isinstance(space, gym.spaces.Tuple)
        for key, part in parts:
            _store(group, f"_index_{key}" if is_tuple else key, part, [x[key] for x in members])
    elif isinstance(space, gym.spaces.Text):
        parent[name] = members
    else:
        parent[name] = np.array(members, space.dtype).reshape(len(members), *space.shape)
