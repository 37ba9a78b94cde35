"""Finding runs and studies, and grouping the runs that differ only in their seed."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from lit_rl.envs.spaces.description import rebuild_space
from lit_rl.experiments.scored_task import differing, level_columns, scored_task
from lit_rl.experiments.statistics import ENOUGH_SEEDS, bootstrap_interval, interquartile_mean
from lit_rl.policy.migration import with_new_keys
from lit_rl.policy.run_folder import Run, planned_steps
from lit_rl.trainer.runs.changes import flat_settings
from lit_rl.trainer.runs.health import Finding, broken_limits, findings, success_column
from lit_rl.utils.config_values import within
from lit_rl.utils.constraint_columns import limits_of
from lit_rl.utils.errors import InputError, first_line
from lit_rl.utils.extras import import_extra
from lit_rl.utils.notices import log
from lit_rl.utils.secrets import masked
from lit_rl.utils.totals import by_key

SUMMARY, BEST, TEST_RUNS = "study.json", "best.yaml", "test"  # in a study's folder
_DEEPEST = 4  # folders below the one given
# These do not change what a run learns.
_IGNORED = (
    "seed_everything", "run_dir", "threads", "eval_every", "eval_process", "checkpoint_every",
    "checkpoint_seconds", "keep_every", "trainer.logger", "trainer.enable_progress_bar",
    "trainer.max_time", "best_monitor", "best_mode",
)  # fmt: skip


class NoRunYet(InputError):
    """No run was found, though one may be about to start."""


class Member(NamedTuple):
    """A run as it was when it was read."""

    run: Run
    seed: int
    total_steps: float
    evaluated: bool
    frame: Any  # its DataFrame of metrics
    config: dict[str, Any]

    @property
    def steps(self) -> int:
        return int(self.frame["env_steps"].iloc[-1]) if len(self.frame) else 0

    @property
    def is_finished(self) -> bool:
        """A run whose last evaluation failed has no final score yet."""
        scores = self.frame.get("eval_return_mean")
        is_scored = not self.evaluated or (scores is not None and scores.notna().iloc[-1])
        return is_scored and is_finished(self.run, self.steps, self.total_steps)

    def findings(self) -> list[Finding]:
        found = findings(flat_settings(self.config), self.frame.to_dict("records"))
        if (limits := limits_of(self.config)) and self.is_finished:
            found += broken_limits(limits, self.run.metrics())
        return found

    def success(self) -> float:
        """The latest share of successful episodes, in evaluation if that gives one."""
        column = success_column(self.frame, "eval_") or success_column(self.frame)
        return self.latest(column) if column else math.nan

    def levels(self) -> dict[str, float]:
        columns = [x for x in level_columns(self.config, self.evaluated) if x in self.frame]
        return {column: self.latest(column) for column in columns}

    def latest(self, column: str) -> float:
        known = self.frame[column].dropna() if column in self.frame else []
        return float(known.iloc[-1]) if len(known) else math.nan  # type: ignore[union-attr]


@dataclass
class Group:
    settings: dict[str, Any]
    members: list[Member]
    name: str = ""
    task: str = ""  # its env, with what sets it apart from other tasks on that env
    measure: str = "return_mean"  # the column whose last value is a run's score

    def summary(self) -> dict[str, Any]:
        by_seed = defaultdict(list)  # a repeat of a seed is no further evidence
        for member in self.members:
            if math.isfinite(score := member.latest(self.measure)):
                by_seed[member.seed].append(score)
        scores = [sum(repeats) / len(repeats) for repeats in by_seed.values()]
        low, high = bootstrap_interval(scores)
        successes = [x for member in self.members if math.isfinite(x := member.success())]
        return {
            "env": self.task,
            "setting": self.name,
            "measure": self.measure,
            "seeds": len(scores),
            "unfinished": sum(not member.is_finished for member in self.members),
            "iqm": float(interquartile_mean(scores)) if scores else math.nan,
            "low": low,
            "high": high,
            "enough_seeds": len(scores) >= ENOUGH_SEEDS,
            "success": sum(successes) / len(successes) if successes else math.nan,
        }


def groups_by_env(
    places: Sequence[str | os.PathLike[str]], labels: Sequence[str] | None = None
) -> dict[str, list[Group]]:
    """Scores on different tasks don't compare, so each task has its own list."""
    import_extra("pandas", "report")  # or each run would seem unreadable
    groups: dict[str, Group] = {}
    faults = []
    labelled = zip(places, labels or (), strict=False)
    label_of = {run.dir: str(label) for place, label in labelled for run in find([place])[0]}
    for run in find(places)[0]:
        try:
            config = masked(with_new_keys(run.config()))
            has_env = config["data"]["env"] is not None and not config["data"].get("recorded")
            evaluated = config.get("eval_every", 0) > 0 and has_env
            frame = run.dataframe().dropna(axis="columns", how="all")
            seed, steps = config["seed_everything"], planned_steps(config)
            member = Member(run, seed, steps, evaluated, frame, config)
            settings = _settings(run, config) | member.levels()
        except (OSError, ValueError, LookupError, TypeError, yaml.YAMLError) as error:
            faults.append(first_line(error))
            log.warning(f"Leaving out {run.dir}, which can't be read: {faults[-1]}")
            continue
        key = repr(sorted((name, text(x)) for name, x in settings.items() if x is not None))
        label = label_of.get(run.dir, "")
        groups.setdefault(key + label, Group(settings, [], label)).members.append(member)
    if faults and not groups:
        raise InputError(f"None of the runs can be read: {faults[0]}")
    by_env = defaultdict(list)
    for group in groups.values():
        by_env[group.settings["data.env"]].append(group)
    by_task = defaultdict(list)
    for env, on_env in by_env.items():
        evaluated = all(member.evaluated for group in on_env for member in group.members)
        firsts = [group.members[0] for group in on_env]
        tasks = [scored_task(x.config, evaluated) | x.levels() for x in firsts]
        keys = differing(tasks)
        for group, task in zip(on_env, tasks, strict=True):
            group.measure = "eval_return_mean" if evaluated else "return_mean"
            group.task = ", ".join([env, *(f"{key}={text(task.get(key))}" for key in keys)])
            by_task[group.task].append(group)
    for rivals in by_task.values():
        for label, alike in by_key({x.name: x} for x in rivals).items():
            if not label or len(alike) > 1:
                _label(alike)
                for group in alike if label else ():
                    group.name = f"{label}: {group.name}"
    return dict(by_task)


def differing_keys(groups: list[Group]) -> list[str]:
    keys = dict.fromkeys(key for group in groups for key in group.settings)
    return differing({key: text(group.settings.get(key)) for key in keys} for group in groups)


def text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _settings(run: Run, config: dict[str, Any]) -> dict[str, Any]:
    """The settings to group runs by. Changes made on a resume count as settings too."""
    settings = flat_settings(config, whole=())
    settings = {key: x for key, x in settings.items() if not within(key, *_IGNORED)}
    for path in sorted(run.dir.glob("config-until-*.yaml")):
        old = flat_settings(masked(with_new_keys(yaml.safe_load(path.read_bytes()))), whole=())
        changed = [x for x in settings if within(x, "model", "data") and old.get(x) != settings[x]]
        if changed:
            until = path.stem.removeprefix("config-").replace("-", " step ")
            settings[until] = ", ".join(f"{key}={text(old.get(key))}" for key in changed)
    settings["data.env"] = str(settings["data.env"])
    if settings["data.env"].startswith("<") and run.last_checkpoint.exists():
        # Functions of one name, such as lambdas, may make different envs.
        description = _last_checkpoint(run)["policy"]["description"]
        for name in ("observation_space", "action_space"):
            settings["data.env"] += f", {rebuild_space(description[name])!s:.60}"
    return settings


def _last_checkpoint(run: Run) -> dict[str, Any]:
    from lit_rl.policy.checkpoint import read_checkpoint  # most reports need no torch

    return read_checkpoint(run.last_checkpoint)


def _label(rivals: list[Group]) -> None:
    keys = differing_keys(rivals)
    for number, group in enumerate(rivals, 1):
        if 0 < len(keys) <= 3:
            group.name = ", ".join(f"{key}={text(group.settings.get(key))}" for key in keys)
        else:
            folder = Path(os.path.commonpath([member.run.dir for member in group.members]))
            algorithm = str(group.settings.get("model.class_path", "")).rpartition(".")[2]
            group.name = f"{number}: {algorithm} in {folder.name}" if keys else folder.name


def find(places: Iterable[str | os.PathLike[str]]) -> tuple[list[Run], list[Path]]:
    """The runs and studies in these folders. Of a study's runs, only the final test's count."""
    found: list[Run | Path] = []
    for place in places:
        if not (inside := list(_found_in(Path(place).expanduser(), _DEEPEST))):
            raise NoRunYet(f"There is no run in {os.fspath(place)}")
        found += inside
    found = list(dict.fromkeys(found))
    return [x for x in found if isinstance(x, Run)], [x for x in found if isinstance(x, Path)]


def _found_in(folder: Path, depth: int) -> Iterator[Run | Path]:
    run = Run(folder.resolve())
    if is_study(folder):
        yield run.dir
        yield from _found_in(folder / TEST_RUNS, 2)
        return
    if run.config_file.is_file() and (run.metrics_file.exists() or run.last_checkpoint.exists()):
        yield run
    if depth:
        for child in sorted(folder.glob("[!.]*/")):
            yield from _found_in(child, depth - 1)


def is_study(folder: Path) -> bool:
    return (folder / SUMMARY).is_file() and (folder / BEST).is_file()


def read_summary(folder: Path) -> dict[str, Any]:
    try:
        return json.loads((folder / SUMMARY).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(
            f"Can't read {folder / SUMMARY}: {first_line(error)}. Run tune again to rewrite it."
        ) from None


def is_finished(run: Run, steps: float, total_steps: float) -> bool:
    """Whether a run with these steps has spent its budget, or EarlyStopping has ended it."""
    with suppress(InputError, KeyError):
        if steps >= total_steps:
            return True
        training = _last_checkpoint(run)["training"]
        return bool(training["stopped_early"] or training["clock"]["spent_budget"])
    return False
