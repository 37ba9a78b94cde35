"""The lines with which a finished run ends: its score, its trend, and what to do next."""

import math
import shlex
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from lit_rl.policy.run_folder import Run
from lit_rl.trainer.callbacks.base import EPISODES, Row, RunCallback
from lit_rl.trainer.callbacks.counters import Counters
from lit_rl.utils.constraint_columns import describe, latest_costs, limits_of
from lit_rl.utils.intervals import half_interval
from lit_rl.utils.notices import log, short_number

_NOTABLE_GAIN = 0.03  # of all that the run has gained


class Summary(RunCallback):
    def __init__(self, place: Any, evaluation: Any, checkpoints: Any) -> None:
        self._place, self._evaluation, self._checkpoints = place, evaluation, checkpoints

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if not (self.clock.finished and self._place.run and trainer.is_global_zero):
            return
        run: Run = self._place.run
        rows, folder = run.metrics(), shlex.quote(str(run.dir))
        minutes = self.clock.seconds / 60
        lines = [f"Done: {self.clock.env_steps:,} steps in {minutes:.1f} minutes."]
        if self.clock.spent_budget and self.clock.starting_seconds > self.clock.seconds / 2:
            lines += ["Over half of the time went by before the first update. Raise minutes."]
        course = trend(rows, Counters.of(trainer).window, getattr(self._evaluation, "episodes", 0))
        limits = limits_of(self._place.config)
        kept = describe(latest_costs(rows, limits), limits)
        # Under a limit, a falling return may be progress, so the trend is left out.
        kept = kept and f"Costs in an episode, and their limits: {kept}."
        lines += filter(None, [self._score(rows), kept or course, self._best(run)])
        lines += [f"Next: lit-rl evaluate {folder}"] * trainer.datamodule.has_envs
        lines += [f"Next: lit-rl {name} {folder}" for name in ("report", "export")]
        log.info("\n  ".join(lines))

    def _score(self, rows: Sequence[Row]) -> str | None:
        scores = self._evaluation.scores if self._evaluation else []
        if not scores or scores[-1].env_steps != self.clock.env_steps:
            if rows and "eval_return_mean" in rows[-1]:  # from an earlier launch
                return f"Score: {short_number(rows[-1]['eval_return_mean'])}."
            known = [row["return_mean"] for row in rows if "return_mean" in row]
            return f"Return in training: {short_number(known[-1])}." if known else None
        returns = [episode.total_reward for episode in scores[-1].snapshot[EPISODES]]
        count = f"{len(returns)} episode{'s' * (len(returns) > 1)}"
        line = f"Score: {with_interval(returns)} over {count}."
        if random := [episode.total_reward for episode in self._evaluation.play_at_random()]:
            line += f" Random play: {with_interval(random)}."
        return line

    def _best(self, run: Run) -> str:
        saver = self._checkpoints
        if saver.best_model_score is None:
            return f"Checkpoint: {run.last_checkpoint}"
        ends = {0: "the policy that the run began with", self.clock.env_steps: "the final policy"}
        when = ends.get(saver.best_steps, f"from {saver.best_steps:,} steps")
        score = f"{saver.monitor} {short_number(saver.best_model_score)}"
        return f"Best: {run.best_checkpoint}, {when}, with {score}."


def with_interval(returns: Sequence[float]) -> str:
    """The mean, and half of its 95% interval."""
    mean = short_number(float(np.mean(returns)))
    if len(returns) < 2:
        return mean
    return f"{mean} ± {short_number(half_interval(returns))} (95%)"


def trend(rows: Sequence[Row], window: int, eval_episodes: int) -> str:
    """Whether the score rose in the run's last part, by more than its noise.

    A training return is a mean over a `window` of episodes, so with few of them it lags far behind.
    Then the evaluations are compared.
    """
    trained = [row for row in rows if "return_mean" in row and "return_std" in row]
    spans = [trained[len(trained) * x // 5 : len(trained) * (x + 1) // 5] for x in (3, 4)]
    counts = [span[-1]["episodes"] - span[0]["episodes"] if span else 0 for span in spans]
    prefix, known, scored = "", trained, [row for row in rows if "eval_return_mean" in row]
    if len(scored) >= 3 and len({row["eval_return_mean"] for row in scored[-3:]}) == 1:
        return "The last three scores were the same, so it had stopped improving."
    if min(counts) < window:
        prefix, known = "eval_", scored
        if len(known) < 3 or eval_episodes < 2:
            return "There were too few episodes to tell whether it was still improving."
        spans, counts = [[known[len(known) * 3 // 4 - 1]], known[-1:]], [eval_episodes - 1] * 2
    before, now = (fmean(row[f"{prefix}return_mean"] for row in span) for span in spans)
    variances = (fmean(row[f"{prefix}return_std"] ** 2 for row in span) for span in spans)
    noise = math.sqrt(sum(x / count for x, count in zip(variances, counts, strict=True)))
    whole = max(before, now) - min(row[f"{prefix}return_mean"] for row in known)
    name = "score" if prefix else "training return"
    course = f"Near the end, the {name} went from {short_number(before)} to {short_number(now)}"
    if abs(now - before) <= max(2 * noise, _NOTABLE_GAIN * whole):
        return f"{course}, which is no clear gain. It may have stopped improving."
    if now < before:
        return f"{course}, so it was getting worse."
    return f"{course}, so it was still improving. A larger budget should score more."
