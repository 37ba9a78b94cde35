"""Reading from a row of metrics whether a run keeps the limits of `model.constraints`."""

from collections.abc import Mapping, Sequence
from typing import Any

from lit_rl.utils.notices import short_number


def limits_of(config: Mapping[str, Any]) -> dict[str, float]:
    """Of a run's whole config. A class of the user's may mean something else by that name."""
    limits = config["model"].get("init_args", {}).get("constraints")
    pairs = limits.items() if isinstance(limits, Mapping) else ()
    return {key: x for key, x in pairs if isinstance(x, int | float)}


def costs_in(
    row: Mapping[str, float], limits: Mapping[str, float], prefix: str
) -> dict[str, float]:
    """The mean episode sums that the row has, in evaluation (`eval_`) or in training."""
    return {key: row[x] for key in limits if (x := f"{prefix}info_sum/{key}") in row}


def latest_costs(
    rows: Sequence[Mapping[str, float]], limits: Mapping[str, float]
) -> dict[str, float]:
    """Those of the last evaluation or, if there was none, of training."""
    scored = [row for row in rows if "eval_return_mean" in row]
    return costs_in((scored or rows or [{}])[-1], limits, "eval_" * bool(scored))


def excess(costs: Mapping[str, float], limits: Mapping[str, float]) -> float:
    """How far the costs are over their limits, as shares of those; 0 if all are kept."""
    return sum(max(0, x - limits[key]) / (abs(limits[key]) or 1) for key, x in costs.items())


def describe(costs: Mapping[str, float], limits: Mapping[str, float]) -> str:
    return ", ".join(
        f"{key} {short_number(x)} {'>' if x > limits[key] else '<='} {limits[key]:g}"
        for key, x in costs.items()
    )
