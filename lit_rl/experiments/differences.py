"""Paired differences between players who have met the same cases, and a verdict on each."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from lit_rl.envs.info import MAX_KEYS, last_values, sums
from lit_rl.policy.playing import Episode, summarize
from lit_rl.utils.errors import InputError, suggestion
from lit_rl.utils.intervals import half_interval
from lit_rl.utils.notices import short_number

_WORST_CASES = 3


def paired(own: np.ndarray, baseline: np.ndarray) -> dict[str, float | None]:
    """The mean difference and its 95% interval, over the cases in which both have a number."""
    differences = (own - baseline)[np.isfinite(own - baseline)]
    mean = float(differences.mean()) if len(differences) else None
    if mean is None or len(differences) < 2:
        return {"difference": mean, "low": None, "high": None}
    half = half_interval(differences)
    return {"difference": mean, "low": mean - half, "high": mean + half}


def results(
    played: Mapping[str, Sequence[Episode]], labels: Sequence[str], limits: Mapping[str, float]
) -> list[dict[str, Any]]:
    """A dict for each player, whose differences are against the first."""
    last, summed = (_tables(played, *x) for x in ((last_values, np.nan), (sums, 0.0)))
    for key in limits.keys() - summed.keys():
        raise InputError(f"There is a limit on {key}, but no info had it.{suggestion(key, summed)}")
    for name, key in product(played, limits):
        if any(key in x.non_finite for x in played[name]):
            raise InputError(
                f"info[{key!r}] was NaN or infinite for {name}, so its limit can't be judged"
            )
    returns = np.array([[x.total_reward for x in episodes] for episodes in played.values()])
    found: list[dict[str, Any]] = []
    for row, (name, episodes) in enumerate(played.items()):
        summary, gains = summarize(episodes), returns[row] - returns[0]
        worst = np.argsort(gains if row else returns[0], kind="stable")[:_WORST_CASES].tolist()
        result = {"player": name, "return_mean": summary["return_mean"]}
        result |= {"returns": summary["returns"], **paired(returns[row], returns[0])}
        for kind, tables in {"info_sum": summed, "info": last}.items():
            result[kind] = {
                key: {"mean": float(np.nanmean(x[row])), **paired(x[row], x[0])}
                for key, x in tables.items()
                if np.isfinite(x[row]).any()
            }
        result["limits"] = {key: _against_limit(summed[key][row], x) for key, x in limits.items()}
        result["worst"] = [
            {"episode": x, "scenario": labels[x], "return": returns[row, x].item()}
            | {"difference": gains[x].item()}
            for x in worst
        ]
        sentences = [_on_return(result, found[0]["player"], gains)] if row else []
        for key, x in result["limits"].items():
            is_given = any(key in sums(episode.info) for episode in episodes)
            sentences.append(
                _on_limit(name, key, x) if is_given else f"{name} never had {key} in its info."
            )
        found.append(result | {"verdict": " ".join(sentences)})
    return found


def _tables(played: Mapping[str, Sequence[Episode]], part: Any, missing: float) -> dict[str, Any]:
    """By key, [players, cases]."""
    numbers = [[part(x.info) for x in episodes] for episodes in played.values()]
    keys = list(dict.fromkeys(key for row in numbers for x in row for key in x))[:MAX_KEYS]
    return {key: np.array([[x.get(key, missing) for x in row] for row in numbers]) for key in keys}


def _against_limit(costs: np.ndarray, limit: float) -> dict[str, Any]:
    mean, low, high = paired(costs, np.zeros_like(costs)).values()
    found = {"limit": limit, "mean": mean, "low": low, "high": high}
    return found | {
        "kept": bool(costs.mean() <= limit),
        "episodes_over": int((costs > limit).sum()),
    }


def _on_return(result: Mapping[str, Any], baseline: str, gains: np.ndarray) -> str:
    name, low, high = result["player"], result["low"], result["high"]
    if not gains.any():
        return f"{name} has the same return as {baseline} in every case."
    if low is None:
        return f"One case can't show a difference between {name} and {baseline}."
    numbers = f"the difference is {short_number(result['difference'])} (95%: {interval(result)})"
    ahead = f"It is ahead in {(gains > 0).sum()} of {len(gains)} cases."
    if low <= 0 <= high:
        return f"{name} is not shown to differ from {baseline}: {numbers}. {ahead}"
    return f"{name} is {'better' if low > 0 else 'worse'} than {baseline}: {numbers}. {ahead}"


def _on_limit(name: str, key: str, found: Mapping[str, Any]) -> str:
    limit, low, high = found["limit"], found["low"], found["high"]
    is_clear = low is not None and not low <= limit < high
    verb = "keeps" if found["kept"] else "breaks"
    doubt = "" if is_clear else ", but within the noise"
    return (
        f"{name} {verb} the limit of {limit:g} on {key}{doubt}: its mean is "
        f"{short_number(found['mean'])} (95%: {interval(found)}), and {found['episodes_over']} "
        f"of its episodes went over."
    )


def interval(found: Mapping[str, Any]) -> str:
    if found["low"] is None:
        return "-"
    return f"{short_number(found['low'])} to {short_number(found['high'])}"


def as_rows(found: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """A table with a header: for each measure, each player's mean and difference."""
    measures = {"return": [{"mean": x["return_mean"], **x} for x in found]}
    for kind, name in {"info_sum": "summed", "info": "last"}.items():
        for key in dict.fromkeys(key for x in found for key in x[kind]):
            measures[f"{key}, {name}"] = [x[kind].get(key) for x in found]
    rows = [["Measure", "Player", "Mean", "Difference", "95% interval"]]
    for measure, values in measures.items():
        for row, (result, x) in enumerate(zip(found, values, strict=True)):
            cells = [measure * (row == 0), result["player"], short_number(x["mean"]) if x else "-"]
            is_paired = row and x and x["difference"] is not None
            rows.append(
                cells + ([short_number(x["difference"]), interval(x)] if is_paired else ["", ""])
            )
    return rows
