"""Runs compared in one HTML file, which holds no script and needs no network."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2

from lit_rl.experiments.groups import Group, differing_keys, groups_by_env, text
from lit_rl.experiments.plots import plot, style
from lit_rl.experiments.statistics import ENOUGH_SEEDS
from lit_rl.extras import import_extra
from lit_rl.notices import short_number
from lit_rl.runs.files import output_path, write_atomically

Place = str | os.PathLike[str]

_RETURNS = {"return_mean": "Training return", "eval_return_mean": "Evaluation return"}
_DIAGNOSTICS = (
    "length_mean", "sps", "lr", "grad_norm", "loss", "policy_loss", "value_loss", "entropy",
    "approx_kl", "clip_fraction", "explained_variance", "q_mean", "td_error", "epsilon",
    "temperature",
)  # fmt: skip
_MOST_INFO_PLOTS = 12


def report(runs: Place | Iterable[Place], output: Place | None = None) -> Any:
    """Compare runs, live or finished, and return a DataFrame with a row for each setting.

    Args:
        runs: Run folders, or folders that hold them, such as a sweep's.
        output: An `.html` file to write the curves and statistics to.
    """
    path = None if output is None else output_path(output, ".html")
    by_env = groups_by_env([runs] if isinstance(runs, str | os.PathLike) else runs)
    if path is not None:
        write_atomically(path, _page(by_env).encode(errors="replace"))
    rows = [group.summary() for groups in by_env.values() for group in groups]
    return import_extra("pandas", "report").DataFrame(rows)


def _page(by_env: dict[str, list[Group]]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
    )
    templates.filters |= {"number": short_number, "text": text}
    sections = [_section(env, groups) for env, groups in by_env.items()]
    return templates.get_template("report.html").render(sections=sections, enough=ENOUGH_SEEDS)


def _section(env: str, groups: list[Group]) -> dict[str, Any]:
    columns = {name for group in groups for member in group.members for name in member.frame}
    info = sorted(name for name in columns if name.startswith("info/"))[:_MOST_INFO_PLOTS]
    root = Path(os.path.commonpath([x.run.dir.parent for group in groups for x in group.members]))
    return {
        "env": env,
        "root": root,
        "measure": _RETURNS[groups[0].measure].lower(),
        "groups": [(group, group.summary(), style(i)) for i, group in enumerate(groups)],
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
