"""Checking all that a search was given, before its first trial, and starting it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from lit_rl.experiments.groups import BEST, SUMMARY
from lit_rl.experiments.pool import Worker, as_flags
from lit_rl.experiments.scored_task import check_one_task, own_keys
from lit_rl.experiments.search.attempt import is_disk_fault
from lit_rl.experiments.search.plan import Options, Plan
from lit_rl.experiments.search.search import Search
from lit_rl.experiments.search.space import Space, default_space, parse_space, read_space
from lit_rl.experiments.search.study import SUMMARY_LOCK, Study, quiet_optuna, stored_setup
from lit_rl.policy.metrics_file import best_mode
from lit_rl.policy.run_folder import Run
from lit_rl.trainer.runs.changes import changed_settings, flat_settings
from lit_rl.utils.config_files import find_config, flag_key, read_config, with_settings
from lit_rl.utils.config_values import within
from lit_rl.utils.errors import InputError, RunError, blamed_on
from lit_rl.utils.files import writing
from lit_rl.utils.notices import log
from lit_rl.utils.processes.cores import own_cores
from lit_rl.utils.secrets import masked


@quiet_optuna()
def search(
    name: str | os.PathLike[str],
    overrides: Mapping[str, Any],
    ranges: str | os.PathLike[str] | Mapping[str, Any] | None,
    objective: str | None,
    direction: str | None,
    folder: Path,
    storage: str | None,
    vary_task: bool,
    options: Options,
    deadline: float,
) -> dict[str, Any]:
    _check_folder(folder)
    given = None if ranges is None else read_space(ranges)
    if given is not None:  # refuse a malformed space without waiting for the worker's imports
        parse_space(given, dict.fromkeys(given, 0.0))
    contents = read_config(find_config(os.fspath(name)))
    own = own_keys(name, overrides) | ({"space"} if given else set())
    with _using(folder):
        known = stored_setup(folder, storage)
    # Use a separate worker, because some simulators can't be opened twice in a process.
    with closing(Worker()) as checker:
        command = [contents, *as_flags(overrides), "--run_dir=null"]
        resolved = checker.call("resolve", command)
        if resolved["ranks"] > 1 and resolved["config"]["trainer"]["devices"] == "auto":
            resolved = checker.call("resolve", [*command, "--trainer.devices=1"])  # a GPU a trial
        entries = _entries_to_search(given, resolved, overrides)
        # Unless the user has taken a key back, what they leave open stays as the study began.
        if known and set(known.get("keys", [])) <= own:
            resolved["config"] = _as_begun(known["config"], resolved["config"], own)
            entries = known["space"] if given is None else entries
        start = flat_settings(config := resolved["config"], whole=())
        objective = _checked_objective(objective, start, options.prune)
        space = parse_space(entries, start)
        extremes = _try_extremes(checker, with_settings(config, resolved["secrets"]), space)
    if not vary_task:
        check_one_task([config, *extremes], objective.startswith("eval_"))
    setup = {"config": config, "space": entries, "objective": objective, "keys": sorted(own)}
    mode = best_mode(objective, start["best_mode"] if objective == start["best_monitor"] else None)
    with _using(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / SUMMARY_LOCK):
            study = Study(folder, storage, space, direction or f"{mode}imize")
            study.agree_on(setup, folder)
    jobs = options.jobs or max(1, own_cores() // resolved["ranks"])
    plan = Plan(study, folder, options._replace(jobs=jobs), start)
    log.info(f"Searching {', '.join(entries)}, {jobs} at a time, with logs under {folder}")
    with writing(folder):
        return Search(plan, resolved, objective, deadline).result()


def _as_begun(begun: dict[str, Any], config: dict[str, Any], own: set[str]) -> dict[str, Any]:
    """The config, with the study's own values where a release has changed a default since."""
    changes = changed_settings(begun, config)
    kept = {
        key: old
        for key, (old, _) in changes.items()
        if not any(within(key, x) or within(x, key) for x in own) and masked(old) == old
    }
    if not kept or "model.class_path" in changes:
        return config
    log.info(f"The study goes on with its own {', '.join(kept)}.")
    return with_settings(config, kept)


def _check_folder(folder: Path) -> None:
    if Run(folder).last_checkpoint.exists() or (folder / "sweep.yaml").exists():
        raise InputError(f"{folder} holds a run or a sweep. Give the study a folder of its own.")
    if (folder / BEST).exists() and not (folder / SUMMARY).exists():
        raise InputError(f"{folder} holds a {BEST} that would be overwritten. Give a new run_dir.")


def _entries_to_search(
    given: dict[str, Any] | None, resolved: Mapping[str, Any], overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Keys that the user has overridden are dropped from the default space."""
    fixed = list(map(flag_key, flat_settings(overrides, whole=())))
    if "run_dir" in fixed:
        raise InputError("tune sets each run's run_dir itself. Use the study's own run_dir.")
    entries = default_space(resolved) if given is None else given
    free = {key: entry for key, entry in entries.items() if not within(key, *fixed)}
    if given is not None and (both := given.keys() - free.keys()):
        raise InputError(f"{min(both)} is both in the space and fixed")
    if not free:
        raise InputError("Every key of the default space is fixed. Give a space.")
    return free


def _checked_objective(objective: str | None, start: Mapping[str, Any], prune: bool) -> str:
    if start["total_steps"] is None:
        raise InputError("Trials need a budget in steps. Give total_steps.")
    every = start["eval_every"] if start["data.env"] else 0
    if objective is None and start["data.dataset"] and not every:
        # The returns in training are the dataset's, whatever has been learnt.
        objective = start["best_monitor"] or ("held_out_loss" if start["data.held_out"] else None)
        if objective is None:
            raise InputError("Nothing scores these runs. Evaluate on a data.env, or set held_out.")
    objective = objective or ("eval_return_mean" if every else "return_mean")
    has_max_time = any(x for key, x in start.items() if within(key, "trainer.max_time"))
    if objective.startswith("eval_") and has_max_time:
        raise InputError("trainer.max_time would stop trials before their score. Use minutes.")
    if objective.startswith("eval_") and not every:
        raise InputError(f"The objective is {objective}, but eval_every is 0, or there is no env")
    if objective.startswith("eval_") and prune and every >= start["total_steps"]:
        raise InputError("Pruning needs scores along the way. Set eval_every below total_steps.")
    return objective


def _try_extremes(checker: Worker, config: Mapping[str, Any], space: Space) -> list[Any]:
    """Return a config for each end and choice. One may be valid only with other keys changed."""
    extremes = {key: x.extremes() for key, x in space.ranges.items()}
    others = [{}, *({key: values[end] for key, values in extremes.items()} for end in (0, -1))]
    groups = [
        [[with_settings(config, rest | {key: value})] for rest in others]
        for key, values in extremes.items()
        for value in values
    ]
    with blamed_on("In the space"):
        return checker.call("check", groups)


@contextmanager
def _using(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = RunError if is_disk_fault(str(error)) else InputError
        raise kind(f"Can't use {folder} as run_dir: {error.strerror}") from None
