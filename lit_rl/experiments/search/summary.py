"""What a search has found so far, as plain data and in a sentence."""

import json
from statistics import fmean
from typing import Any

from filelock import FileLock
from optuna.trial import FrozenTrial, TrialState

from lit_rl.experiments.groups import BEST, SUMMARY
from lit_rl.experiments.search.plan import Plan
from lit_rl.experiments.search.study import SUMMARY_LOCK, outcome_of
from lit_rl.experiments.statistics import difference_interval
from lit_rl.utils.config_files import as_yaml, with_settings
from lit_rl.utils.files import write_atomically
from lit_rl.utils.notices import short_number


def publish(plan: Plan, objective: str, config: dict[str, Any]) -> dict[str, Any]:
    """Write the summary and the best config into the study's folder."""
    with FileLock(plan.folder / SUMMARY_LOCK):
        summary = summarize(plan, objective)
        write_atomically(plan.folder / SUMMARY, json.dumps(summary, indent=1).encode())
        changes = "".join(f"#   {key}: {x!r}\n" for key, x in summary["settings"].items())
        best = as_yaml(with_settings(config, summary["settings"]))
        write_atomically(plan.folder / BEST, f"# {summary['verdict']}\n{changes}{best}".encode())
    return summary


def summarize(plan: Plan, objective: str) -> dict[str, Any]:
    """`best` is the trial to use. It is the config's own, unless another did better in the test."""
    study, ranked = plan.study, plan.study.ranked()
    finalists, winner = plan.finalists() or [], plan.winner()
    test = _test(plan, winner) if winner is not None and plan.is_finished else None
    best = winner if winner is not None else ranked[0].number if ranked else 0
    if test and (test["start_failures"] - test["winner_failures"], test["gain"]) <= (0, 0):
        best = 0
    own = {key: plan.start.get(key) for key in study.space.ranges}
    return {
        "env": str(plan.start["data.env"]),
        "objective": objective,
        "direction": "maximize" if study.sign > 0 else "minimize",
        "scales": {key: x.scale for key, x in study.space.ranges.items()},
        "trials": [
            _trial(x, study.settings_of(x.number) if x.number else own) for x in study.trials()
        ],
        "importance": study.importance(),
        "finalists": [{"number": x, "scores": plan.finalist_scores(x)} for x in finalists],
        "test": test,
        "best": best,
        "settings": study.settings_of(best),
        "verdict": _verdict(test, best, bool(ranked)),
    }


def _trial(trial: FrozenTrial, settings: dict[str, Any]) -> dict[str, Any]:
    outcome, state = outcome_of(trial), trial.state.name.lower()
    if trial.state is TrialState.COMPLETE and outcome.score is None:
        state = "failed"
    return {"number": trial.number, "state": state, "settings": settings, **outcome._asdict()}


def _test(plan: Plan, winner: int) -> dict[str, Any]:
    """The gain is positive where the winner is better, in either direction."""
    seeds, sign = plan.test_seeds, plan.study.sign
    ours, theirs = plan.scores(winner, seeds), plan.scores(0, seeds)
    low, high = difference_interval([sign * x for x in ours], [sign * x for x in theirs])
    our_failures, their_failures = plan.failures(winner, seeds), plan.failures(0, seeds)
    return {
        "winner": winner,
        "seeds": seeds,
        "winner_scores": ours,
        "start_scores": theirs,
        "winner_failures": our_failures,
        "start_failures": their_failures,
        "gain": sign * (fmean(ours) - fmean(theirs)),
        "low": low,
        "high": high,
        "shows_gain": low > 0 and our_failures <= their_failures,
    }


def _verdict(test: dict[str, Any] | None, best: int, has_scores: bool) -> str:
    if not has_scores:
        return "No trial has a score yet. Give it more minutes, or the trials a lower total_steps."
    if test is None:
        return (
            f"Trial {best} is the best so far, but it has not been tested on new seeds, so its "
            "lead may be luck."
        )
    winner, seeds = test["winner"], f"{len(test['seeds'])} seeds that the search never saw"
    ours, theirs = (short_number(fmean(test[x])) for x in ("winner_scores", "start_scores"))
    gain, low, high = (short_number(test[x]) for x in ("gain", "low", "high"))
    failed = {"the starting config": test["start_failures"]}
    failed |= {f"trial {winner}": test["winner_failures"]} if winner else {}
    counts = [f"{count} of {name}" for name, count in failed.items() if count]
    note = f" Failed runs count as the worst score: {' and '.join(counts)}." if counts else ""
    if winner == 0:
        return (
            "No gain: no trial beat the starting config on the search's seeds. "
            f"It scores {theirs} on {seeds}.{note}"
        )
    figures = (
        f"on {seeds}, trial {winner} scores {ours} and the starting config {theirs}. "
        f"The gain is {gain}, with a 95% interval from {low} to {high}.{note}"
    )
    if test["shows_gain"]:
        return f"The search found better settings: {figures}"
    return f"No gain was shown: {figures}" + " The starting config is kept." * (best == 0)
