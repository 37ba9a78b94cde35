"""Runs compared in one HTML file, which holds no script and needs no network."""

import math
import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any

from lit_rl.envs.info import is_info_column
from lit_rl.experiments.groups import (
    SUMMARY,
    Group,
    Member,
    NoRunYet,
    differing_keys,
    find,
    groups_by_env,
    read_summary,
)
from lit_rl.experiments.pages import write_html
from lit_rl.experiments.plots import as_svg, effect, history, plot, save_for_a_paper, style
from lit_rl.experiments.statistics import ENOUGH_SEEDS
from lit_rl.utils.constraint_columns import limits_of
from lit_rl.utils.errors import InputError
from lit_rl.utils.extras import import_extra
from lit_rl.utils.files import output_path
from lit_rl.utils.notices import log
from lit_rl.utils.processes.signals import StopSignals

Place = str | os.PathLike[str]
Levels = Mapping[str, float]  # horizontal lines, by name

_RETURNS = {"return_mean": "Training return", "eval_return_mean": "Evaluation return"}
_AGAINST = ("env_steps", "elapsed_s")
_SECONDS_BETWEEN_LOOKS = 3


def report(
    runs: Place | Iterable[Place],
    output: Place | None = None,
    *,
    labels: Sequence[str] | None = None,
    baseline: float | Mapping[str, float] | None = None,
    figures: Place | None = None,
    watch: bool = False,
) -> Any:
    """Compare runs, live or finished, and return a DataFrame with a row for each setting.

    Args:
        runs: Run folders, or folders that hold them, such as a sweep's or a study's.
        output: An `.html` file to write the curves and statistics to.
        labels: A name for each of `runs`, in place of the settings that tell them apart.
        baseline: A return to draw as a line, or several by name.
        figures: A folder to write each plot to, as PDF and SVG.
        watch: Keep the HTML file up to date, until Ctrl-C.
    """
    path = None if output is None else output_path(output, ".html")
    places = [runs] if isinstance(runs, str | os.PathLike) else list(runs)
    labels = [labels] if isinstance(labels, str) else labels
    if labels is not None and len(labels) != len(places):
        raise InputError(f"Give one label for each of the {len(places)} folders, not {len(labels)}")
    named = baseline if isinstance(baseline, Mapping | None) else {"baseline": baseline}
    baselines = {str(name): x for name, x in (named or {}).items()}
    if not all(isinstance(x, Real) and math.isfinite(x) for x in baselines.values()):
        raise InputError("baseline must be a return, or returns by name, such as '{rule: 12.5}'")
    if watch:
        if path is None:
            raise InputError("watch needs an output file to keep up to date")
        with suppress(KeyboardInterrupt), StopSignals():  # in a shell's background job too
            _keep_up_to_date(places, labels, baselines, path)
    by_env = groups_by_env(places, labels)
    if path is not None:
        _write_page(path, by_env, find(places)[1], baselines, is_live=False)
    if figures is not None:
        _write_figures(Path(figures).expanduser(), by_env, baselines)
    rows = [group.summary() for groups in by_env.values() for group in groups]
    return import_extra("pandas", "report").DataFrame(rows)


def _keep_up_to_date(
    places: list[Place], labels: Sequence[str] | None, baselines: Levels, path: Path
) -> None:
    log.info(f"Keeping {path} up to date. Open it in a browser, and stop this with Ctrl-C.")
    drawn: Any = None
    while True:
        started = time.monotonic()
        try:
            runs, studies = find(places)
        except NoRunYet as error:
            if drawn != str(error):
                log.info(f"{error} yet.")
            drawn = str(error)
        else:
            files = [run.metrics_file for run in runs] + [x / SUMMARY for x in studies]
            changed_at = {file: file.stat().st_mtime_ns for file in files if file.exists()}
            if changed_at != drawn:
                drawn = changed_at
                _write_page(path, groups_by_env(places, labels), studies, baselines, is_live=True)
        # Sleep four times as long as drawing took, to leave the CPU to the runs.
        time.sleep(max(_SECONDS_BETWEEN_LOOKS, 4 * (time.monotonic() - started)))


def _write_page(
    path: Path,
    by_env: dict[str, list[Group]],
    studies: list[Path],
    baselines: Levels,
    is_live: bool,
) -> None:
    members = [x for groups in by_env.values() for group in groups for x in group.members]
    write_html(
        path,
        "report.html",
        faults=_faults(members),
        studies=map(_study, studies),
        sections=[_section(env, groups, baselines) for env, groups in by_env.items()],
        enough=ENOUGH_SEEDS,
        is_live=is_live,
    )


def _write_figures(folder: Path, by_env: dict[str, list[Group]], baselines: Levels) -> None:
    taken: set[str] = set()
    for number, groups in enumerate(by_env.values(), 1):
        for metric, against in _plotted(groups):
            values = {y for x in groups for run in x.members for y in run.frame.get(metric, ())}
            if len(values) < 2 and metric not in _RETURNS and not is_info_column(metric):
                continue  # such as `world_size`
            name = f"task-{number}-" * (len(by_env) > 1) + re.sub(r"[^\w-]", "-", metric)[:60]
            name += "-by-time" * (against == "elapsed_s")
            while name.lower() in taken:
                name += "_"
            taken.add(name.lower())
            stem = output_path(folder / f"{name}.pdf", ".pdf").with_suffix("")
            axes = plot(groups, metric, against, (4.5, 3), _levels(groups, metric, baselines))
            save_for_a_paper(axes, _RETURNS.get(metric, metric), groups, stem)


def _plotted(groups: list[Group]) -> list[tuple[str, str]]:
    """Every column, with what it is drawn against. The returns are drawn against the time too."""
    columns = dict.fromkeys(name for group in groups for x in group.members for name in x.frame)
    returns = [(x, against) for x in _RETURNS if x in columns for against in _AGAINST]
    return returns + [(x, "env_steps") for x in columns if x not in (*_RETURNS, *_AGAINST)]


def _levels(groups: list[Group], metric: str, baselines: Levels) -> Levels:
    if metric in _RETURNS:
        return baselines
    limits = [x for group in groups for x in limits_of(group.members[0].config).items()]
    return {
        f"limit {x:g}": x for key, x in limits if metric.removeprefix("eval_") == f"info_sum/{key}"
    }


def _faults(members: list[Member]) -> list[dict[str, Any]]:
    """For each health check that fired: its first finding, and all the runs that it fired on."""
    folders = [member.run.dir for member in members]
    root = os.path.commonpath([folder.parent for folder in folders]) if folders else ""
    faults: dict[str, dict[str, Any]] = {}
    for member in members:
        for finding in member.findings():
            fault = faults.setdefault(finding.check, {"finding": finding, "runs": []})
            fault["runs"].append(member.run.dir.relative_to(root))
    return list(faults.values())


def _study(folder: Path) -> dict[str, Any]:
    study = read_summary(folder)
    keys = sorted(study["scales"], key=lambda key: -study["importance"].get(key, 0))
    effects = [(key, effect(study, key)) for key in keys]
    return study | {"folder": folder.name, "history": history(study), "effects": effects}


def _section(env: str, groups: list[Group], baselines: Levels) -> dict[str, Any]:
    pictures: dict[str, list[tuple[str, str]]] = {"returns": [], "info": [], "diagnostics": []}
    for metric, against in _plotted(groups):
        kind = "info" if is_info_column(metric) else "diagnostics"
        kind, size = ("returns", (5.6, 3.2)) if metric in _RETURNS else (kind, (3.7, 2.4))
        axes = plot(groups, metric, against, size, _levels(groups, metric, baselines))
        pictures[kind].append((_RETURNS.get(metric, metric), as_svg(axes)))
    root = Path(os.path.commonpath([x.run.dir.parent for group in groups for x in group.members]))
    return pictures | {
        "env": env,
        "root": root,
        "measure": _RETURNS[groups[0].measure].lower(),
        "groups": [(group, group.summary(), style(i)) for i, group in enumerate(groups)],
        "has_success": any(math.isfinite(x.success()) for group in groups for x in group.members),
        "differing": differing_keys(groups),
    }
