"""Runs compared in one HTML file, which holds no script and needs no network."""

import math
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2

from lit_rl.experiments.groups import (
    SUMMARY,
    Group,
    Member,
    NoRunYet,
    differing_keys,
    find,
    groups_by_env,
    read_summary,
    text,
)
from lit_rl.experiments.plots import effect, history, plot, style
from lit_rl.experiments.statistics import ENOUGH_SEEDS
from lit_rl.utils.errors import InputError
from lit_rl.utils.extras import import_extra
from lit_rl.utils.files import output_path, write_atomically
from lit_rl.utils.notices import log, short_number
from lit_rl.utils.processes.signals import StopSignals

Place = str | os.PathLike[str]

_RETURNS = {"return_mean": "Training return", "eval_return_mean": "Evaluation return"}
_DIAGNOSTICS = (
    "length_mean", "sps", "lr", "grad_norm", "loss", "policy_loss", "value_loss", "entropy",
    "approx_kl", "clip_fraction", "explained_variance", "q_mean", "td_error", "epsilon",
    "temperature", "action_std", "action_saturation", "observations_clipped",
)  # fmt: skip
_MOST_INFO_PLOTS = 12
_SECONDS_BETWEEN_LOOKS = 3


def report(
    runs: Place | Iterable[Place], output: Place | None = None, *, watch: bool = False
) -> Any:
    """Compare runs, live or finished, and return a DataFrame with a row for each setting.

    Args:
        runs: Run folders, or folders that hold them, such as a sweep's or a study's.
        output: An `.html` file to write the curves and statistics to.
        watch: Keep that file up to date, until Ctrl-C.
    """
    path = None if output is None else output_path(output, ".html")
    places = [runs] if isinstance(runs, str | os.PathLike) else list(runs)
    if watch:
        if path is None:
            raise InputError("watch needs an output file to keep up to date")
        with suppress(KeyboardInterrupt), StopSignals():  # in a shell's background job too
            _keep_up_to_date(places, path)
    by_env = groups_by_env(places)
    if path is not None:
        _write_page(path, by_env, find(places)[1], is_live=False)
    rows = [group.summary() for groups in by_env.values() for group in groups]
    return import_extra("pandas", "report").DataFrame(rows)


def _keep_up_to_date(places: list[Place], path: Path) -> None:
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
                _write_page(path, groups_by_env(places), studies, is_live=True)
        # Sleep four times as long as drawing took, to leave the CPU to the runs.
        time.sleep(max(_SECONDS_BETWEEN_LOOKS, 4 * (time.monotonic() - started)))


def _write_page(
    path: Path, by_env: dict[str, list[Group]], studies: list[Path], is_live: bool
) -> None:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
    )
    templates.filters |= {"number": short_number, "text": text, "percent": _percent}
    members = [x for groups in by_env.values() for group in groups for x in group.members]
    page = templates.get_template("report.html").render(
        faults=_faults(members),
        studies=map(_study, studies),
        sections=[_section(env, groups) for env, groups in by_env.items()],
        enough=ENOUGH_SEEDS,
        is_live=is_live,
    )
    write_atomically(path, page.encode(errors="replace"))


def _percent(share: float) -> str:
    return "-" if math.isnan(share) else f"{share:.0%}"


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


def _section(env: str, groups: list[Group]) -> dict[str, Any]:
    columns = {name for group in groups for member in group.members for name in member.frame}
    info = sorted(name for name in columns if name.startswith("info/"))[:_MOST_INFO_PLOTS]
    root = Path(os.path.commonpath([x.run.dir.parent for group in groups for x in group.members]))
    return {
        "env": env,
        "root": root,
        "measure": _RETURNS[groups[0].measure].lower(),
        "groups": [(group, group.summary(), style(i)) for i, group in enumerate(groups)],
        "has_success": any(math.isfinite(x.success()) for group in groups for x in group.members),
        "differing": differing_keys(groups),
        "returns": [
            (title, plot(groups, metric, against, (5.6, 3.2)))
            for metric, title in _RETURNS.items()
            if metric in columns
            for against in ("env_steps", "elapsed_s")
        ],
        "diagnostics": [
            (metric, plot(groups, metric, "env_steps", (3.7, 2.4)))
            for metric in (*info, *_DIAGNOSTICS)
            if metric in columns
        ],
    }
