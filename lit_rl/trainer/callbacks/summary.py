"""The lines with which a finished run ends: its score, its trend, and what to do next."""

import math
import shlex
from collections.abc import Sequence
from typing import Any

import numpy as np

from lit_rl.policy.run_folder import Run
from lit_rl.trainer.callbacks.base import EPISODES, Row, RunCallback
from lit_rl.trainer.callbacks.best import standard_error
from lit_rl.utils.notices import log, short_number

# Student's t at 97.5%, by the degrees of freedom. SciPy is only an extra.
_T = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 7: 2.36, 9: 2.26, 14: 2.14, 29: 2.05, 200: 1.97}
_FEWEST_ROWS = 10
_NOTABLE_GAIN = 0.03  # of all that the run has gained


class Summary(RunCallback):
    def __init__(self, place: Any, evaluation: Any, checkpoints: Any) -> None:
        self._place, self._evaluation, self._checkpoints = place, evaluation, checkpoints

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if not (self.clock.finished and trainer.is_global_zero):
            return
        run: Run = self._place.run
        rows, folder = run.metrics(), shlex.quote(str(run.dir))
        minutes = self.clock.seconds / 60
        lines = [f"Done: {self.clock.env_steps:,} steps in {minutes:.1f} minutes."]
        lines += filter(None, [self._score(rows), trend(rows), self._best(run)])
        lines += [f"Next: lit-rl evaluate {folder}"] * trainer.datamodule.has_envs
        lines += [f"Next: lit-rl {name} {folder}" for name in ("report", "export")]
        log.info("\n  ".join(lines))

    def _score(self, rows: Sequence[Row]) -> str | None:
        scores = self._evaluation.scores if self._evaluation else []
        if not scores or scores[-1].env_steps != self.clock.env_steps:
            known = [row["return_mean"] for row in rows if "return_mean" in row]
            return f"Return in training: {short_number(known[-1])}." if known else None
        returns = [episode.total_reward for episode in scores[-1].snapshot[EPISODES]]
        line = f"Score: {with_interval(returns)} over {len(returns)} episodes."
        if random := [episode.total_reward for episode in self._evaluation.play_at_random()]:
            line += f" Random play: {with_interval(random)}."
        return line

    def _best(self, run: Run) -> str:
        saver = self._checkpoints
        if saver.best_model_score is None:
            return f"Checkpoint: {run.last_checkpoint}"
        is_last = saver.best_steps == self.clock.env_steps
        when = "the final policy" if is_last else f"from {saver.best_steps:,} steps"
        score = f"{saver.monitor} {short_number(saver.best_model_score)}"
        return f"Best: {run.best_checkpoint}, {when}, with {score}."


def with_interval(returns: Sequence[float]) -> str:
    """The mean, and half of its 95% interval."""
    mean = short_number(float(np.mean(returns)))
    if len(returns) < 2:
        return mean
    factor = np.interp(len(returns) - 1, list(_T), list(_T.values()))
    return f"{mean} ± {short_number(factor * standard_error(np.array(returns)))} (95%)"


def trend(rows: Sequence[Row]) -> str | None:
    """Compares the training episodes of the run's last fifth with those of the fifth before."""
    rows = [row for row in rows if "return_mean" in row and "return_std" in row]
    if len(rows) < _FEWEST_ROWS:
        return None
    before, latest = rows[len(rows) * 3 // 5 : len(rows) * 4 // 5], rows[len(rows) * 4 // 5 :]
    means, variance = [], 0.0
    for span in (before, latest):
        means.append(float(np.mean([row["return_mean"] for row in span])))
        episodes = max(1, span[-1]["episodes"] - span[0]["episodes"])
        variance += np.mean([row["return_std"] ** 2 for row in span]) / episodes
    gain, whole = means[1] - means[0], max(means) - min(row["return_mean"] for row in rows)
    course = f"The training return went from {' to '.join(map(short_number, means))} near the end"
    if abs(gain) <= max(2 * math.sqrt(variance), _NOTABLE_GAIN * whole):
        return f"{course}, which is no clear gain. It may have levelled off."
    if gain < 0:
        return f"{course}, so it was getting worse."
    return f"{course}, so it was still improving. A larger budget should score more."
