"""The pictures of a report and of a comparison."""

import io
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from lit_rl.experiments.groups import Group, text
from lit_rl.utils.extras import import_extra
from lit_rl.utils.files import replacing

_COLOURS = "#0072b2 #d55e00 #009e73 #cc79a7 #e69f00 #56b4e9 #7a5195 #555555".split()  # noqa: SIM905
_DASHES = ("solid", "dashed", "dotted", "dashdot")
_MOST_POINTS = 300
_AXES = {"env_steps": ("env steps", 1), "elapsed_s": ("minutes", 60)}

Trial = Mapping[str, Any]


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


def plot(
    groups: Sequence[Group],
    metric: str,
    against: str,
    size: tuple[float, float],
    levels: Mapping[str, float],
) -> Any:
    """Each group's mean, in a band from its lowest run to its highest, and the named levels."""
    axes, (label, unit) = _new_axes(size), _AXES[against]
    for index, group in enumerate(groups):
        places, values = curves_over_seeds(group, metric, against)
        if len(places):
            colour, dashes = style(index)
            band = np.nanmin(values, 0), np.nanmax(values, 0)
            axes.fill_between(places / unit, *band, color=colour, alpha=0.15, linewidth=0)
            marker = "." if len(places) < 30 else ""
            looks = {"color": colour, "ls": dashes, "marker": marker, "label": group.name}
            axes.plot(places / unit, np.nanmean(values, 0), **looks)
    for name, level in levels.items():
        axes.axhline(level, color="black", lw=1, ls="dashed")
        place = {"transform": axes.get_yaxis_transform(), "ha": "right", "va": "bottom"}
        axes.text(0.99, level, name, parse_math=False, **place)
    if against == "env_steps":
        ticker = import_extra("matplotlib.ticker", "report")
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    axes.set_xlabel(label)
    return axes


def save_for_a_paper(axes: Any, title: str, groups: Sequence[Group], stem: Path) -> None:
    """As PDF and SVG, with the label and the legend that a page has in its own text."""
    axes.set_ylabel(title, parse_math=False)
    names = {group.name for group in groups}
    lines = [line for line in axes.lines if line.get_label() in names]
    legend = axes.legend(lines, [x.get_label() for x in lines], frameon=False, fontsize="small")
    for entry in legend.get_texts():
        entry.set_parse_math(False)
    # Journals refuse the default kind of font.
    with import_extra("matplotlib", "report").rc_context({"pdf.fonttype": 42}):
        for kind in ("pdf", "svg"):
            with replacing(stem.with_name(f"{stem.name}.{kind}")) as file:
                axes.figure.savefig(file, format=kind, bbox_inches="tight")


def differences(returns: np.ndarray) -> Any:
    """From returns [players, cases]: each player's less the first's, from its worst case on."""
    axes = _new_axes((11.2, 2.6))
    axes.axhline(0, color=style(0)[0], lw=1)
    for index, own in enumerate(returns[1:], 1):
        gains = np.sort(own - returns[0])
        gains = gains[np.linspace(0, len(gains) - 1, min(len(gains), _MOST_POINTS)).astype(int)]
        axes.plot(np.linspace(1, len(own), len(gains)), gains, "o", ms=4, color=style(index)[0])
    axes.locator_params(axis="x", integer=True)
    axes.set_xlabel("cases, from each player's worst to its best")
    return axes


def course(columns: Sequence[Any]) -> Any:
    """One number in each step of an episode, for each player that has it."""
    axes = _new_axes((5.6, 2.0))
    for index, values in enumerate(columns):
        if values is not None:
            colour, dashes = style(index)
            axes.plot(values.astype(float), color=colour, ls=dashes, lw=1, drawstyle="steps-post")
    axes.set_xlabel("step")
    return axes


def history(study: Mapping[str, Any]) -> str:
    axes = _new_axes((11.2, 3.2))
    _scatter(axes, study, lambda trial: trial["number"])
    complete = [trial for trial in study["trials"] if trial["state"] == "complete"]
    better = max if study["direction"] == "maximize" else min
    best = list(accumulate((trial["score"] for trial in complete), better))
    axes.step([trial["number"] for trial in complete], best, where="post", color="#555555")
    axes.set_xlabel("trial")
    axes.locator_params(axis="x", integer=True)
    return as_svg(axes)


def effect(study: Mapping[str, Any], key: str) -> str:
    """Each trial's score against its value of the key."""
    axes, scale = _new_axes((3.7, 2.4)), study["scales"][key]
    values = [trial["settings"].get(key) for trial in study["trials"]]
    labels = sorted({text(value) for value in values}, key=lambda label: (len(label), label))

    def place(trial: Trial) -> float | None:
        value = trial["settings"].get(key)
        if scale == "choices":
            return labels.index(text(value))
        if not isinstance(value, int | float):
            return None
        value = 1 - value if scale == "complement" else value
        return value if scale == "linear" or value > 0 else None

    _scatter(axes, study, place)
    if scale == "choices":
        axes.set_xticks(range(len(labels)), [label[:16] for label in labels], parse_math=False)
        axes.set_xlim(-0.5, len(labels) - 0.5)
    elif scale != "linear" and axes.dataLim.x1 > 0:
        _use_log_scale(axes, is_complement=scale == "complement")
    return as_svg(axes)


def _use_log_scale(axes: Any, is_complement: bool) -> None:
    axes.set_xscale("log")
    axes.figure.subplots_adjust(right=0.9)  # these labels are long
    low, high = axes.get_xlim()
    axes.xaxis.get_major_locator().set_params(subs=(1, 2, 5) if high < 30 * low else (1,))
    axes.xaxis.set_major_formatter(lambda x, _: f"{1 - x if is_complement else x:.10g}")
    axes.xaxis.set_minor_formatter(lambda *_: "")
    if is_complement:
        axes.invert_xaxis()


def _scatter(axes: Any, study: Mapping[str, Any], place: Callable[[Trial], float | None]) -> None:
    """Failed trials are drawn at the worst score."""
    trials = [x for x in study["trials"] if x["state"] != "running" and place(x) is not None]
    worse = min if study["direction"] == "maximize" else max
    worst = worse((x["score"] for x in trials if x["score"] is not None), default=0)

    def draw(chosen: list[Trial], **looks: Any) -> None:
        scores = [worst if x["score"] is None else x["score"] for x in chosen]
        axes.plot(list(map(place, chosen)), scores, ls="", **looks)

    blue, red = style(0)[0], style(1)[0]
    draw([x for x in trials if x["state"] == "complete"], marker="o", ms=4, color=blue, alpha=0.7)
    draw([x for x in trials if x["state"] == "pruned"], marker="o", ms=4, color=blue, mfc="none")
    draw([x for x in trials if x["score"] is None], marker="x", color=red)
    draw([x for x in trials if x["number"] == 0], marker="s", ms=9, color="black", mfc="none")
    draw([x for x in trials if x["number"] == study["best"]], marker="*", ms=12, color=red)


def _new_axes(size: tuple[float, float]) -> Any:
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
