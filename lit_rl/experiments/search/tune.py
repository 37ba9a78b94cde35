"""`lit_rl.tune` and its arguments."""

import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from lit_rl.utils.config_values import whole
from lit_rl.utils.errors import InputError, check_choice, check_range
from lit_rl.utils.extras import require_extra

DEFAULT_TRIALS, MAX_TRIALS = 50, 10_000


def tune(
    config: str | os.PathLike[str] = "auto",
    run_dir: str | os.PathLike[str] | None = None,
    trials: int | None = None,
    minutes: float | None = None,
    space: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    objective: str | None = None,
    direction: Literal["maximize", "minimize"] | None = None,
    sampler: Literal["tpe", "random"] = "tpe",
    prune: bool = False,
    finalists: int = 3,
    test_seeds: int = 5,
    jobs: int | None = None,
    storage: str | None = None,
    vary_task: bool = False,
) -> dict[str, Any]:
    """Search for better settings, test the winner on new seeds, and write `run_dir/best.yaml`.

    Args:
        config: A YAML file, or a shipped config's name. It is trial 0.
        run_dir: Holds the study and its runs. A study in it is resumed, or joined.
        trials: The most trials in the study; by default 50, or no limit with `minutes`.
        minutes: The most time for this call, the final test included.
        space: A YAML file or a dict, with a range for each key to search.
        overrides: Keys that all the runs share, such as `{"data.env": "Swimmer-v5"}`.
        objective: The column whose last value is a run's score; by default the evaluation return.
        direction: Whether a high or a low score is better; by default low for a loss or an error.
        sampler: How the next settings are chosen.
        prune: Stop a trial that is behind the median after a third of its steps.
        finalists: This many of the best trials get further seeds, which decide the winner.
        test_seeds: The seeds on which the winner and the config are compared.
        jobs: Runs at a time; by default one for each core.
        storage: The URL of a database for Optuna, in which the study has the folder's name.
        vary_task: Let the space change the task on which trials are scored.

    Returns:
        What `study.json` holds, such as the `verdict` and the best `settings`.
    """
    started = time.monotonic()
    check_range("trials", trials, at_least=1, at_most=MAX_TRIALS)
    check_range("minutes", minutes, above=0)
    check_range("finalists", finalists, at_least=1, at_most=100)
    check_range("test_seeds", test_seeds, at_least=2, at_most=1000)
    check_range("jobs", jobs, at_least=1, at_most=1024)
    check_choice("direction", direction or "maximize", ("maximize", "minimize"))
    check_choice("sampler", sampler, ("tpe", "random"))
    if not isinstance(config, str | os.PathLike):
        raise InputError("tune takes a config's path or name. Give further keys in overrides.")
    if run_dir is None:
        raise InputError("tune needs a run_dir, for the study and its runs")
    with require_extra("tune"):  # not sooner, or `from lit_rl import *` would need Optuna
        import scipy  # noqa: F401  (used only at the end, but fail early if it is missing)

        from lit_rl.experiments.search.plan import Options
        from lit_rl.experiments.search.setup import search

    jobs, trials = whole(jobs) or 0, whole(trials) or (MAX_TRIALS if minutes else DEFAULT_TRIALS)
    options = Options(trials, minutes, jobs, sampler, prune, whole(finalists), whole(test_seeds))
    folder, keys = Path(run_dir).expanduser().absolute(), overrides or {}
    deadline = started + 60 * (minutes or math.inf)
    return search(
        config, keys, space, objective, direction, folder, storage, vary_task, options, deadline
    )
