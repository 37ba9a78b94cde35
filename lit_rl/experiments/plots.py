"""A metric's curves over seeds, as SVG."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from lit_rl.experiments.groups import Group
from lit_rl.utils.extras import import_extra

_COLOURS = "#0072b2 #d55e00 #009e73 #cc79a7 #e69f00 #56b4e9 #7a5195 #555555".split()  # noqa: SIM905
_DASHES = ("solid", "dashed", "dotted", "dashdot")
_MOST_POINTS = 300
_AXES = {"env_steps": ("env steps", 1), "elapsed_s": ("minutes", 60)}


def style(index: int) -> tuple[str, str]:
    return _COLOURS[index % len(_COLOURS)], _DASHES[index // len(_COLOURS) % len(_DASHES)]


def curves_over_seeds(group: Group, metric: str, against: str) -> tuple[np.ndarray, np.ndarray]:
    """The x values, and each run's y values [runs, points], which are NaN outside its range."""
    frames = [x.frame for x in group.members if metric in x.frame]
    pairs = [frame[[against, metric]].to_numpy(float) for frame in frames]
    pairs = [kept for pair in pairs if len(kept := pair[np.isfinite(pair).all(1)])]
    places = np.unique(np.concatenate([pair[:, 0] for pair in pairs] or [[]]))
    if len(places) > _MOST_POINTS:
        places = places[np.linspace(0, len(places) - 1, _MOST_POINTS).astype(int)]
    return places, np.array(
        [np.interp(places, x, y, np.nan, np.nan) for x, y in map(np.transpose, pairs)]
    )


def plot(groups: Sequence[Group], metric: str, against: str, size: tuple[float, float]) -> str:
    """Each group's mean, in a band from its lowest run to its highest."""
    axes, (label, unit) = new_axes(size), _AXES[against]
    for index, group in enumerate(groups):
        places, values = curves_over_seeds(group, metric, against)
        if len(places):
            colour, dashes = style(index)
            band = np.nanmin(values, 0), np.nanmax(values, 0)
            axes.fill_between(places / unit, *band, color=colour, alpha=0.15, linewidth=0)
            marker = "." if len(places) < 30 else ""
            axes.plot(places / unit, np.nanmean(values, 0), color=colour, ls=dashes, marker=marker)
    if against == "env_steps":
        ticker = import_extra("matplotlib.ticker", "report")
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    axes.set_xlabel(label)
    return as_svg(axes)


def new_axes(size: tuple[float, float]) -> Any:
    figure = import_extra("matplotlib.figure", "report").Figure(figsize=size)
    figure.subplots_adjust(0.65 / size[0], 0.5 / size[1], 1 - 0.2 / size[0], 1 - 0.2 / size[1])
    axes = figure.subplots()
    axes.ticklabel_format(axis="y", scilimits=(-2, 5))  # longer labels would not fit
    axes.locator_params(nbins=5)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def as_svg(axes: Any) -> str:
    picture, metadata = io.StringIO(), dict.fromkeys(["Creator", "Date", "Format", "Type"])
    with import_extra("matplotlib", "report").rc_context({"svg.fonttype": "none"}):
        axes.figure.savefig(picture, format="svg", metadata=metadata)
    return picture.getvalue()[picture.getvalue().index("<svg") :]
