"""A comparison as one HTML file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lit_rl.experiments.differences import as_rows
from lit_rl.experiments.pages import write_html
from lit_rl.experiments.plots import as_svg, course, differences, style
from lit_rl.policy.traces import Tracer

_MOST_COURSES, _MOST_FEATURES = 24, 12


def write_page(
    path: Path,
    env: str,
    found: Sequence[Mapping[str, Any]],
    labels: Sequence[str],
    tracers: Sequence[Tracer],
) -> None:
    returns = np.array([x["returns"] for x in found])
    # The worst case is where a reader most needs to see why.
    shown = found[-1]["worst"][0]["episode"]
    frames = [tracer.frames[shown] for tracer in tracers]
    frames = [x.assign(**{"return so far": x["reward"].cumsum()}) for x in frames]
    ranked = {x.player: list(x.importance().items())[:_MOST_FEATURES] for x in tracers}
    columns = dict.fromkeys(name for frame in frames for name in frame)
    first = [name for features in ranked.values() for name, _ in features]
    others = [x for x in columns if not x.startswith(("observation", "terminated", "truncated"))]
    observed = [x for x in (*first, *columns) if x in columns and x.startswith("observation")]
    names = [*others[:_MOST_COURSES], *list(dict.fromkeys(observed))[:_MOST_FEATURES]]
    write_html(
        path,
        "compare.html",
        env=env,
        cases=len(labels),
        players=[(x, style(index)) for index, x in enumerate(found)],
        rows=as_rows(found),
        differences=as_svg(differences(returns)),
        scenario=labels[shown],
        courses=[(name, as_svg(course([x.get(name) for x in frames]))) for name in names],
        importance={player: features for player, features in ranked.items() if features},
    )
