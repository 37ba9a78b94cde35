"""The course of a search, and each key's effect, as SVG."""

from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any

from lit_rl.experiments.groups import text
from lit_rl.experiments.plots import as_svg, new_axes, style

Trial = Mapping[str, Any]


def history(study: Mapping[str, Any]) -> str:
    axes = new_axes((11.2, 3.2))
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
    axes, scale = new_axes((3.7, 2.4)), study["scales"][key]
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
