"""Every step of some episodes, as a table."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lit_rl.envs.batch import EnvBatch
from lit_rl.envs.info import KnownKeys
from lit_rl.envs.spaces.actions import ActionCodec
from lit_rl.envs.spaces.agents import Agents
from lit_rl.envs.spaces.nesting import name_of
from lit_rl.envs.spaces.observations import MEMORY, ObservationCodec
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.envs.step import Step
from lit_rl.policy.explaining import MOST_FEATURES, element_names, importance, values
from lit_rl.policy.policy import Policy
from lit_rl.policy.run_folder import Run
from lit_rl.utils.errors import InputError
from lit_rl.utils.extras import import_extra, require_extra
from lit_rl.utils.files import output_path, replacing

_SAMPLED_STEPS = 512


class Tracer:
    """Notes the steps of one player. `frames` has a DataFrame for each episode, by its number."""

    def __init__(self, player: str) -> None:
        self.player, self._pandas = player, import_extra("pandas", "report")
        self.frames: dict[int, Any] = {}
        self._rows: dict[int, list[dict[str, Any]]] = defaultdict(list)
        self._sample: list[Arrays] = []  # whole observations, each as likely to be here
        self._seen, self._rng, self._keys = 0, np.random.default_rng(0), KnownKeys([])

    def connect(self, envs: EnvBatch, player: Any, has_critic: bool) -> None:
        if isinstance(envs.observation_space, Agents):
            raise InputError("A trace is for an env with one agent")
        self._actions = ActionCodec(envs.action_space)
        leaves = ObservationCodec(envs.observation_space, self._actions).leaves
        self._leaves = [x for x in leaves if not x.present and math.prod(x.shape) <= MOST_FEATURES]
        self._names = [name for x in self._leaves for name in element_names(x.key, x.shape)]
        for path, part in self._actions.parts.items():
            self._names += element_names(name_of(("action", *path)), part.space.shape)
        self._policy = player if isinstance(player, Policy) else None
        self._has_critic = has_critic

    def note(
        self, episodes: Mapping[int, int], seen: Arrays, state: Any, action: np.ndarray, step: Step
    ) -> None:
        """`episodes` has the number of each episode in progress, by the index of its env."""
        if (policy := self._policy) and policy.memory_width:
            start = np.zeros((len(action), policy.memory_width), np.float32)
            seen = seen | {MEMORY: start if state is None else state}
        value = values(policy, seen, action) if policy and self._has_critic else None
        parts = [
            seen[x.key] if x.choices is None else seen[x.key] + x.space.start for x in self._leaves
        ]
        parts += [
            x.decode(action[:, self._actions.columns[x]]) for x in self._actions.parts.values()
        ]
        for env, number in episodes.items():
            row = dict(zip(self._names, (x for y in parts for x in y[env].flat), strict=True))
            row |= {} if value is None else {"value": value[env]}
            end = step.ends.get(env)
            row["reward"] = step.rewards[env]
            row |= {
                "terminated": bool(end and end.terminated),
                "truncated": bool(end and end.truncated),
            }
            numbers = self._keys.admitted(step.info[env] if step.info else {})
            self._rows[number].append(
                row | {f"info/{key}": x for key, x in numbers.items() if x < math.inf}
            )
            if policy and policy.observations.fixed_size:
                self._keep_by_chance({key: x[env].copy() for key, x in seen.items()})

    def end(self, number: int) -> None:
        self.frames[number] = self._pandas.DataFrame(self._rows.pop(number))

    def importance(self) -> dict[str, float]:
        """Empty for a player that is no policy, or that reads sets or graphs."""
        return importance(self._policy, self._sample) if self._policy and self._sample else {}

    def _keep_by_chance(self, observation: Arrays) -> None:
        self._seen += 1
        if len(self._sample) < _SAMPLED_STEPS:
            self._sample.append(observation)
        elif (place := self._rng.integers(self._seen)) < _SAMPLED_STEPS:
            self._sample[place] = observation


def trace_path(path: str | os.PathLike[str] | None) -> Path | None:
    """Refuse a file that can't be written, before any episode is played."""
    if path is None:
        return None
    found = output_path(path, ".csv", ".parquet")
    if found.suffix.lower() == ".parquet":
        import_extra("pyarrow", "datasets")
    if found.resolve() == Run(found.parent).metrics_file.resolve():
        raise InputError(f"{found.name} is the name of a run's metrics. Give the trace another.")
    if found.exists() and _columns_of(found)[:2] != ["player", "episode"]:
        raise InputError(f"{path} exists, and is not a trace. Give another name.")
    return found


def _columns_of(path: Path) -> list[str]:
    try:
        if path.suffix.lower() == ".parquet":
            return import_extra("pyarrow.parquet", "datasets").read_schema(path).names
        return list(import_extra("pandas", "report").read_csv(path, nrows=0))
    except (OSError, ValueError):
        return []


def write_traces(path: Path, tracers: Sequence[Tracer], labels: Sequence[str]) -> None:
    pandas, is_csv = import_extra("pandas", "report"), path.suffix.lower() == ".csv"

    def text(name: str) -> str:
        """A spreadsheet would run a cell that begins like a formula."""
        return re.sub(r"^(?=\s*[=+\-@])", "'", name) if is_csv else name

    frames = {
        (text(tracer.player), number, text(labels[number])): frame
        for tracer in tracers
        for number, frame in sorted(tracer.frames.items())
    }
    table = pandas.concat(frames, names=["player", "episode", "scenario", "step"]).reset_index()
    with replacing(path) as file, require_extra("datasets"):
        table.to_csv(file, index=False) if is_csv else table.to_parquet(file, index=False)
