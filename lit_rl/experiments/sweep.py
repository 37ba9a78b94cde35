"""Training each combination of settings on each seed."""

import hashlib
import itertools
import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from lit_rl.config_files import as_yaml, find_config, read_config
from lit_rl.config_values import as_data, path_of, whole
from lit_rl.errors import InputError, RunError, check_range
from lit_rl.experiments.jobs import Job, run_all
from lit_rl.notices import log
from lit_rl.processes.cores import own_cores
from lit_rl.runs.files import write_atomically
from lit_rl.runs.folder import Run
from lit_rl.runs.lock import lock_run

MAX_RUNS = 10_000
_LONGEST_NAME = 100


def sweep(
    config: str | os.PathLike[str],
    run_dir: str | os.PathLike[str],
    seeds: Sequence[int] = (1, 2, 3),
    grid: Mapping[str, Sequence[Any]] | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    jobs: int | None = None,
) -> list[Run]:
    """Train every run that is not finished, and return them all. One that fails stops no other.

    Args:
        config: A YAML file, or a shipped config's name.
        run_dir: Holds a folder for each setting, with a run for each seed.
        seeds: Values of `seed_everything`.
        grid: The values to try for each key, such as `{"model.lr": [1e-3, 3e-4]}`.
        overrides: Keys that all the runs share, such as `{"total_steps": 50_000}`.
        jobs: Runs at a time; by default one for each core.
    """
    grid, overrides, path = grid or {}, overrides or {}, find_config(os.fspath(config))
    _check(seeds, grid, overrides)
    check_range("jobs", jobs, at_least=1, at_most=1024)
    root = Run(Path(run_dir).expanduser().absolute())
    if root.last_checkpoint.exists():
        raise InputError(f"{run_dir} holds a single run. Give the sweep a folder of its own.")
    settings = [dict(zip(grid, x, strict=True)) for x in itertools.product(*grid.values())]
    at_once = min(jobs or own_cores(), len(settings) * len(seeds))
    contents, snapshot = read_config(path), root.dir / "sweep.yaml"
    shared = {} if contents.get("threads") else {"threads": max(1, own_cores() // at_once)}
    planned = []
    for seed, setting in itertools.product(seeds, settings):  # so that early results compare
        run = Run(root.dir / _folder_name(setting) / f"seed-{seed}")
        keys = {**shared, **overrides, **setting, "seed_everything": seed, "run_dir": run.dir}
        flags = [f"--{key}={_text(value)}" for key, value in keys.items()]
        planned.append(Job(run, snapshot, flags, _gpus_for_a_run(contents, keys)))
    lock = lock_run(root)
    try:
        # The user may edit their file while the sweep goes on.
        write_atomically(snapshot, as_yaml(contents).encode())
        log.info(f"{len(planned)} runs, {at_once} at a time, with their logs under {root.dir}")
        run_all(planned, at_once)
    finally:
        lock.release()
    if failed := [job for job in planned if job.status]:
        kind = InputError if all(job.status == 2 for job in planned) else RunError
        raise kind(f"{len(failed)} of {len(planned)} runs failed. The first: {failed[0].outcome()}")
    return [job.run for job in planned]


def _gpus_for_a_run(config: Mapping[str, Any], keys: Mapping[str, Any]) -> int:
    """0 for a run on the CPU, or one that names its GPUs itself."""
    given = (config.get("trainer") or {}) | {k.removeprefix("trainer."): x for k, x in keys.items()}
    devices = whole(given.get("devices", "auto"))
    if given.get("accelerator") == "cpu":
        return 0
    return 1 if devices == "auto" else max(devices, 0) if isinstance(devices, int) else 0


def _check(seeds: Sequence[int], grid: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
    for key, instead in (("seed_everything", "seeds"), ("run_dir", "the sweep's own run_dir")):
        if key in grid or key in overrides:
            raise InputError(f"A sweep sets each run's {key} itself. Use {instead}.")
    for key, values in {"seeds": seeds, **grid}.items():
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise InputError(f"{key} needs a list of values, not {values!r}")
        if len({_text(value).casefold() for value in values}) < len(values):
            raise InputError(f"{key} has a value twice")
        if key.replace("init_args.", "") in [name.replace("init_args.", "") for name in overrides]:
            raise InputError(f"{key} is both in the grid and fixed")
    if (count := len(seeds) * math.prod(map(len, grid.values()))) > MAX_RUNS:
        raise InputError(f"The sweep has {count:,} runs, and the limit is {MAX_RUNS:,}")


def _text(value: Any) -> str:
    data = as_data(value)
    if data == f"<{path_of(value)}>" and not isinstance(value, type):
        raise InputError(
            f"A sweep's runs are commands, so they take no {path_of(value)}. Give a path."
        )
    data = whole(data) if isinstance(data, float) else data  # 1e5 and 100000 are one setting
    return data if isinstance(data, str) else json.dumps(data, separators=(",", ":"))


def _folder_name(setting: Mapping[str, Any]) -> str:
    """Follows from the setting alone, so that a larger grid finds the runs that it shares."""
    name = quote(",".join(f"{key}={_text(setting[key])}" for key in sorted(setting)), safe="=,[]")
    if len(name) > _LONGEST_NAME:
        name = f"{name[:_LONGEST_NAME]}-{hashlib.sha256(name.encode()).hexdigest()[:10]}"
    return name or "default"
