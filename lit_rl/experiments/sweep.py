"""Training each combination of settings on each seed."""

import hashlib
import itertools
import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from statistics import mode
from typing import Any
from urllib.parse import quote

from lit_rl.config_files import as_yaml, find_config, read_config
from lit_rl.errors import InputError, RunError, check_range
from lit_rl.experiments.jobs import Job, as_flags, flag_value, gpus_for_a_run, run_all
from lit_rl.experiments.studies import is_study
from lit_rl.experiments.worker import Worker
from lit_rl.notices import log
from lit_rl.processes.cores import own_cores
from lit_rl.runs.files import write_atomically
from lit_rl.runs.folder import Run
from lit_rl.runs.lock import lock_run

Flags = list[str]

MAX_RUNS = 10_000
_LONGEST_NAME = 100
_SETTINGS_TRIED = 8  # before a value counts as bad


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
    if root.last_checkpoint.exists() or is_study(root.dir):
        raise InputError(
            f"{run_dir} holds a single run or a study. Give the sweep a folder of its own."
        )
    settings = [dict(zip(grid, x, strict=True)) for x in itertools.product(*grid.values())]
    at_once = min(jobs or own_cores(), len(settings) * len(seeds))
    commands = _commands_by_value(settings, overrides)
    started = [x for x in settings if any((root.dir / _folder_name(x)).glob("seed-*/config.yaml"))]
    proven = {flag for setting in started for flag in as_flags(setting) or [""]}
    # If the check itself dies, the runs will say why.
    with closing(Worker()) as worker, suppress(RunError):
        _try_each_value(worker, path, [x for flag, x in commands.items() if flag not in proven])
    contents, snapshot = read_config(path), root.dir / "sweep.yaml"
    shared = {} if contents.get("threads") else {"threads": max(1, own_cores() // at_once)}
    planned = []
    for seed, setting in itertools.product(seeds, settings):  # seed by seed, for early comparisons
        run = Run(root.dir / _folder_name(setting) / f"seed-{seed}")
        keys = {**shared, **overrides, **setting, "seed_everything": seed, "run_dir": run.dir}
        planned.append(Job(run, snapshot, as_flags(keys), gpus_for_a_run(contents, keys)))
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


def _commands_by_value(
    settings: Sequence[Mapping[str, Any]], overrides: Mapping[str, Any]
) -> dict[str, list[Flags]]:
    """For each value in the grid, as a flag, the arguments of every setting that has it."""
    commands = defaultdict(list)
    for setting in settings:
        command = as_flags({**overrides, **setting, "run_dir": None})
        for flag in as_flags(setting) or [""]:
            commands[flag].append(command)
    return commands


def _try_each_value(worker: Worker, config: Path, groups: Sequence[list[Flags]]) -> None:
    """Refuse a key or value that fails in every combination tried. One failure is not enough."""
    samples = [group[:: math.ceil(len(group) / _SETTINGS_TRIED)] for group in groups]
    if samples:
        worker.call("check", [[[f"--config={config}", *x] for x in group] for group in samples])


def _check(seeds: Sequence[int], grid: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
    for key, instead in (("seed_everything", "seeds"), ("run_dir", "the sweep's own run_dir")):
        if key in grid or key in overrides:
            raise InputError(f"A sweep sets each run's {key} itself. Use {instead}.")
    for key, values in {"seeds": seeds, **grid}.items():
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise InputError(f"{key} needs a list of values, not {values!r}")
        texts = [flag_value(value).casefold() for value in values]
        if len(set(texts)) < len(texts):
            raise InputError(f"{key} has a value twice: {mode(texts)}")
        if key.replace("init_args.", "") in [name.replace("init_args.", "") for name in overrides]:
            raise InputError(f"{key} is both in the grid and fixed")
    if (count := len(seeds) * math.prod(map(len, grid.values()))) > MAX_RUNS:
        raise InputError(f"The sweep has {count:,} runs, and the limit is {MAX_RUNS:,}")


def _folder_name(setting: Mapping[str, Any]) -> str:
    """The name depends only on the setting, so that an extended grid reuses existing runs."""
    name = quote(
        ",".join(f"{key}={flag_value(setting[key])}" for key in sorted(setting)), safe="=,[]"
    )
    if len(name) > _LONGEST_NAME:
        name = f"{name[:_LONGEST_NAME]}-{hashlib.sha256(name.encode()).hexdigest()[:10]}"
    return name or "default"
