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
from typing import Any, NamedTuple
from urllib.parse import quote

import yaml

from lit_rl.experiments.groups import is_finished, is_study
from lit_rl.experiments.pool import (
    Command,
    Pool,
    Worker,
    as_flags,
    gpus_for_a_run,
    log_of,
    say,
    steps_so_far,
)
from lit_rl.experiments.scored_task import check_one_task, own_keys
from lit_rl.policy.run_folder import Run, planned_steps
from lit_rl.trainer.runs.lock import is_locked, lock_run
from lit_rl.utils.config_files import as_yaml, find_config, read_config
from lit_rl.utils.config_values import as_data
from lit_rl.utils.errors import InputError, RunError, check_range
from lit_rl.utils.files import write_atomically, writing
from lit_rl.utils.notices import log
from lit_rl.utils.processes.cores import own_cores
from lit_rl.utils.secrets import masked, without_secrets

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
    vary_task: bool = False,
) -> list[Run]:
    """Train every run that is not finished, and return them all. One that fails stops no other.

    Args:
        config: A YAML file, or a shipped config's name.
        run_dir: Holds a folder for each setting, with a run for each seed.
        seeds: Values of `seed_everything`.
        grid: The values to try for each key, such as `{"model.lr": [1e-3, 3e-4]}`.
        overrides: Keys that all the runs share, such as `{"total_steps": 50_000}`.
        jobs: Runs at a time; by default one for each core.
        vary_task: Let the grid change the task on which runs are scored.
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
    contents, snapshot, keys_file = read_config(path), root.dir / "sweep.yaml", root.dir / ".keys"
    # Unless the user has taken a key back, what they leave open stays as the sweep began with it.
    former = set(keys_file.read_text().splitlines() if keys_file.is_file() else [])
    own = own_keys(config, overrides)
    goes_on = former <= own and not any(key.endswith("+") for key in (*own, *grid))
    if goes_on and f"config {config}" in own and snapshot.is_file():
        contents, present = read_config(snapshot), contents
        if contents != present:
            log.info(f"The sweep goes on with {snapshot}. To change to today's, give {path}.")
    _try_each_value(contents, settings, overrides, root, vary_task)
    public = as_yaml(without_secrets(contents))
    shared = {} if contents.get("threads") else {"threads": max(1, own_cores() // at_once)}
    begun = {name: _begun(root, name) for name in map(_folder_name, settings)}
    chosen = {}
    if contents.get("model") == "auto":  # once, or seeds that go by the clock would differ
        for setting in settings:
            name, keys = _folder_name(setting), {**shared, **overrides, **setting}
            if not (goes_on and begun[name]):
                chosen[name] = _chosen_by_auto([contents, *as_flags(keys | {"run_dir": None})])
    planned = []
    for seed, setting in itertools.product(seeds, settings):  # seed by seed, for early comparisons
        run = Run(root.dir / (name := _folder_name(setting)) / f"seed-{seed}")
        keys = {**shared, **overrides, **setting, "seed_everything": seed, "run_dir": run.dir}
        earlier = run.config_file if run.config_file.is_file() else begun[name]
        configs = [read_config(earlier), contents] if goes_on and earlier else [contents]
        if not run.config_file.is_file():
            configs = [*chosen.get(name, []), *configs]
        shown = {key: _masked(key, x) for key, x in keys.items() if key != "threads"}
        request, gpus = public + "\n".join(as_flags(shown)), gpus_for_a_run(contents, keys)
        planned.append(_Planned(run, [*configs, *as_flags(keys)], request.encode(), gpus))
    lock = lock_run(root)
    try:
        write_atomically(snapshot, public.encode())
        write_atomically(keys_file, "\n".join(sorted(former | own)).encode())
        log.info(f"{len(planned)} runs, {at_once} at a time, with their logs under {root.dir}")
        (pool := _Sweep(planned, at_once)).run()
    finally:
        lock.release()
    if failures := pool.failures:
        is_input = len(failures) == len(planned) and all(x == 2 for x, _ in failures)
        message = f"{len(failures)} of {len(planned)} runs failed. The first: {failures[0][1]}"
        raise (InputError if is_input else RunError)(message)
    return [job.run for job in planned]


class _Planned(NamedTuple):
    run: Run
    command: Command
    request: bytes  # tells a changed command from the same one, and has no secrets
    gpus: int

    @property
    def name(self) -> str:
        return f"{self.run.dir.parent.name}/{self.run.dir.name}"

    @property
    def receipt(self) -> Path:
        """Holds the request of a finished run, since starting `fit` to find out takes seconds."""
        return self.run.dir / ".done"

    def is_done(self) -> bool:
        return self.receipt.is_file() and self.receipt.read_bytes() == self.request

    def is_scored(self) -> bool:
        """A budget in minutes may have cut the last evaluation short."""
        config = self.run.config()
        is_due = config.get("minutes") and config["eval_every"] and config["data"]["env"]
        return not is_due or "eval_return_mean" in self.run.metrics()[-1]

    def total_steps(self) -> float:
        with suppress(ValueError, OSError, LookupError):  # it has no config yet
            return planned_steps(self.run.config())
        return math.inf


class _Sweep(Pool[_Planned]):
    """Each run has a new process, in which a logger such as W&B's starts afresh."""

    seconds_to_close = 24 * 3600  # a logger may still have much to upload

    def __init__(self, planned: list[_Planned], at_once: int) -> None:
        super().__init__(at_once)
        self._total, self._waiting = len(planned), [job for job in planned if not job.is_done()]
        self.failures: list[tuple[int, str]] = []  # exit statuses and messages

    def is_finished(self) -> bool:
        return not self._waiting

    def start_on(self, worker: Worker) -> _Planned | None:
        # A run of a sweep that was killed may still be saving.
        if job := next((x for x in self._waiting if not is_locked(x.run)), None):
            self._waiting.remove(job)
            with writing(job.receipt):
                job.receipt.unlink(missing_ok=True)
            self.give_gpus(worker, job.gpus)
            worker.submit("train", job.command, log_of(job.run))
        return job

    def poll(self, job: _Planned, worker: Worker) -> bool:
        if (reply := worker.reply()) is None:
            return False
        worker.close(self.seconds_to_close)
        if reply.status:
            say(message := f"{job.name} failed: {reply.error[:300]} (see {log_of(job.run)})")
            self.failures.append((reply.status, message))
        elif is_finished(job.run, steps_so_far(job.run), job.total_steps()) and job.is_scored():
            write_atomically(job.receipt, job.request)
            say(f"{job.name} is done.")
        else:  # by `max_time` or a callback
            say(f"{job.name} is paused. Run it again to go on.")
        return True

    def status(self) -> tuple[float, str]:
        shares = [min(1, steps_so_far(x.run) / x.total_steps()) for x in self.running.values()]
        ended = self._total - len(self._waiting) - len(shares)
        fields = [f"{ended} of {self._total} runs have ended", *(f"{x:.0%}" for x in shares)]
        if self._waiting and not shares and is_locked(self._waiting[0].run):
            fields.append(f"another job is using {self._waiting[0].name}")
        return (ended + sum(shares)) / self._total, " | ".join(fields)


def _chosen_by_auto(command: Command) -> list[dict[str, Any]]:
    """The whole config, or none if the command is at fault. Its runs will then say why."""
    with closing(Worker()) as worker, suppress(InputError, RunError):
        return [worker.call("resolve", command)["config"]]
    return []


def _begun(root: Run, name: str) -> Path | None:
    """The config of a run of this setting, if one has begun."""
    return min((root.dir / name).glob("seed-*/config.yaml"), default=None)


def _try_each_value(
    contents: dict[str, Any],
    settings: Sequence[Mapping[str, Any]],
    overrides: Mapping[str, Any],
    root: Run,
    vary_task: bool,
) -> None:
    """Refuse a key or value that fails in every combination tried. One failure is not enough."""
    groups, proven = defaultdict(list), set()
    for setting in settings:
        for flag in as_flags(setting) or [""]:
            groups[flag].append([contents, *as_flags({**overrides, **setting, "run_dir": None})])
            if _begun(root, _folder_name(setting)):
                proven.add(flag)
    if proven >= groups.keys():
        return
    samples = [group[:: math.ceil(len(group) / _SETTINGS_TRIED)] for group in groups.values()]
    # If the check itself dies, the runs will say why.
    with closing(Worker()) as worker, suppress(RunError):
        by_env = defaultdict(list)  # a report never compares envs
        for config in worker.call("check", samples):
            by_env[config["data"]["env"]].append(config)
        for configs in by_env.values():
            if len(configs) > 1 and len(settings) > 1 and not vary_task:
                check_one_task(configs, all(x["eval_every"] for x in configs))


def _masked(key: str, value: Any) -> Any:
    """As `masked`, also for a flag's text that stands for a list or a dict."""
    data = as_data(value)
    if isinstance(data, str) and data.startswith(("{", "[")):
        with suppress(yaml.YAMLError):
            data = yaml.safe_load(data)
    public = masked(data, key.rpartition(".")[2])
    return value if public == data else public


def _check(seeds: Sequence[int], grid: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
    for key, instead in (("seed_everything", "seeds"), ("run_dir", "the sweep's own run_dir")):
        if key in grid or key in overrides:
            raise InputError(f"A sweep sets each run's {key} itself. Use {instead}.")
    for key, values in {"seeds": seeds, **grid}.items():
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise InputError(f"{key} needs a list of values, not {values!r}")
        texts = [as_flags({key: x})[0].partition("=")[2].casefold() for x in values]
        if len(set(texts)) < len(texts):
            raise InputError(f"{key} has a value twice: {mode(texts)}")
        if key.replace("init_args.", "") in [x.replace("init_args.", "") for x in overrides]:
            raise InputError(f"{key} is both in the grid and fixed")
    if (count := len(seeds) * math.prod(map(len, grid.values()))) > MAX_RUNS:
        raise InputError(f"The sweep has {count:,} runs, and the limit is {MAX_RUNS:,}")


def _folder_name(setting: Mapping[str, Any]) -> str:
    """The name depends only on the setting, so that an extended grid reuses existing runs."""
    whole, name = (
        quote(",".join(flag[2:] for flag in as_flags(dict(sorted(x.items())))), safe="=,[]")
        for x in (setting, {key: _masked(key, x) for key, x in setting.items()})
    )
    if len(name) > _LONGEST_NAME or name != whole:
        name = f"{name[:_LONGEST_NAME]}-{hashlib.sha256(whole.encode()).hexdigest()[:10]}"
    return name or "default"
