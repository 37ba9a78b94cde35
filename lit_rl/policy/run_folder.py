"""The layout of a run folder."""

import itertools
import math
import os
import platform
import time
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from lit_rl.policy.metrics_file import read_metrics
from lit_rl.utils.config_files import as_yaml
from lit_rl.utils.errors import InputError
from lit_rl.utils.extras import import_extra
from lit_rl.utils.files import write_atomically

_PACKAGES = (
    "lit-rl torch lightning torchrl tensordict gymnasium mujoco ale-py torch-geometric numpy"
)


@dataclass(frozen=True)
class Run:
    """A run folder, live or finished. It can be used wherever a path is expected."""

    dir: Path

    def __post_init__(self) -> None:
        object.__setattr__(self, "dir", Path(self.dir))

    def __fspath__(self) -> str:
        return str(self.dir)

    @property
    def config_file(self) -> Path:
        return self.dir / "config.yaml"

    @property
    def metrics_file(self) -> Path:
        return self.dir / "metrics.csv"

    @property
    def last_checkpoint(self) -> Path:
        return self.dir / "checkpoints" / "last.ckpt"

    @property
    def best_checkpoint(self) -> Path:
        return self.dir / "checkpoints" / "best.ckpt"

    @property
    def lightning_checkpoints(self) -> Path:
        """The folder for a ModelCheckpoint that has no `dirpath`."""
        return self.dir / "checkpoints" / "lightning"

    def numbered_checkpoint(self, env_steps: int) -> Path:
        return self.dir / "checkpoints" / f"step-{env_steps:010}.ckpt"

    def replay_folder(self, rank: int) -> Path:
        return self.dir / "replay" / f"rank-{rank}"

    def config(self) -> dict[str, Any]:
        if not self.config_file.is_file():
            raise InputError(f"There is no run at {self.dir}")
        return yaml.safe_load(self.config_file.read_bytes())

    def metrics(self) -> list[dict[str, float]]:
        """The rows of `metrics.csv` so far, without their empty cells."""
        return self._table()[1]

    def dataframe(self) -> Any:
        """The same rows as a pandas DataFrame, with NaN in the empty cells."""
        columns, rows = self._table()
        return import_extra("pandas", "report").DataFrame(rows, columns=columns, dtype=float)

    def _table(self) -> tuple[list[str], list[dict[str, float]]]:
        if not self.dir.is_dir():
            raise InputError(f"There is no run at {self.dir}")
        return read_metrics(self.metrics_file)


def planned_steps(config: dict[str, Any]) -> float:
    """The env steps that a config leaves for training. Only `minutes` may end it sooner."""
    return (config["total_steps"] or math.inf) - config.get("probe_steps", 0)


def new_run(name: str) -> Run:
    """Create `runs/<name>-<time>`, numbered if another job took that name in the same second."""
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        folder = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}").absolute()
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise InputError(f"Can't create {folder}: {error.strerror}. Give a run_dir.") from None
        break
    return Run(folder)


def record_setup(run: Run, config: dict[str, Any], superseded_at: int | None) -> None:
    """Write the resolved config and the package versions, and keep a config that they supersede."""
    earlier = run.dir / f"config-until-{superseded_at}.yaml"
    if superseded_at is not None and run.config_file.exists() and not earlier.exists():
        write_atomically(earlier, run.config_file.read_bytes())
    write_atomically(run.config_file, as_yaml(config).encode())
    write_atomically(run.dir / "versions.txt", _versions().encode())


@cache
def _versions() -> str:
    lines = [f"# Python {platform.python_version()} on {platform.platform()}"]
    for package in _PACKAGES.split():
        try:
            lines.append(f"{package}=={metadata.version(package)}")
        except metadata.PackageNotFoundError:
            lines.append(f"# {package} is not installed")
    return "\n".join([*lines, ""])


def find_checkpoint(run_or_checkpoint: str | os.PathLike[str]) -> Path:
    """The file itself, or a run folder's best checkpoint, or its last while there is no best."""
    if not isinstance(run_or_checkpoint, str | os.PathLike):
        kind = type(run_or_checkpoint).__name__
        raise InputError(f"Give a run's folder or a checkpoint's path, not a {kind}")
    path = Path(run_or_checkpoint).expanduser()
    if not path.exists():
        raise InputError(f"There is no run or checkpoint at {path}")
    if path.suffix in (".yaml", ".csv", ".onnx", ".html") and path.is_file():
        raise InputError(f"{path} is not a checkpoint. Give a run's folder.")
    if not path.is_dir():
        return path
    for candidate in (Run(path).best_checkpoint, Run(path).last_checkpoint):
        if candidate.exists():
            return candidate
    nearby = (
        x for place in ("..", "*", "*/*") for x in path.glob(f"{place}/checkpoints/last.ckpt")
    )
    hint = next((f" Did you mean {os.path.normpath(x.parents[1])}?" for x in nearby), "")
    raise InputError(f"{path} is not a run folder: it has no checkpoints/last.ckpt.{hint}")
