"""The record of a search, in Optuna's storage, which several workers may share."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import optuna
import yaml
from optuna.distributions import CategoricalDistribution, IntDistribution
from optuna.exceptions import StorageInternalError, UpdateFinishedTrialError
from optuna.storages.journal import JournalStorage
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.exc import SQLAlchemyError

from lit_rl.experiments.search.journal import Journal
from lit_rl.experiments.search.space import Space
from lit_rl.policy.migration import with_new_keys
from lit_rl.trainer.runs.changes import changed_settings
from lit_rl.utils.config_files import as_yaml
from lit_rl.utils.errors import InputError, first_line
from lit_rl.utils.secrets import masked
from lit_rl.utils.seeding import Stream, spawn_seed

JOURNAL, SUMMARY_LOCK = "study.log", ".summary.lock"
SECONDS_BETWEEN_HEARTBEATS = 30
_SECONDS_TILL_ABANDONED = 180
_STARTUP_TRIALS, _TRIALS_BEFORE_PRUNING = 10, 5
_TRIALS_FOR_IMPORTANCE = 10


class Outcome(NamedTuple):
    """The result of one run. `score` is None if it failed."""

    score: float | None
    failure: str = ""
    seconds: float = 0.0


@contextmanager
def quiet_optuna() -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)


class Study:
    """Trial 0 is the config itself. A failed trial has the worst value, so that TPE learns from it.

    Args:
        storage: A database's URL, or None for a file in the folder.
        direction: `maximize` or `minimize`.
    """

    def __init__(self, folder: Path, storage: str | None, space: Space, direction: Any) -> None:
        self.space, self.sign = space, 1 if direction == "maximize" else -1
        self._storage, self._name = _open_storage(folder, storage)
        self._study = optuna.create_study(
            storage=self._storage, study_name=self._name, direction=direction, load_if_exists=True
        )
        if (former := self._study.direction.name.lower()) != direction:
            raise InputError(
                f"{folder} holds a study with direction {former}. Give that, or a new run_dir."
            )

    def agree_on(self, setup: dict[str, Any], folder: Path) -> None:
        """Refuse a changed config, space or objective, since trials would not be comparable."""
        numbers = [int(x.stem) for x in folder.glob("trials/*.log") if x.stem.isdigit()]
        if max(numbers, default=-1) >= len(self.trials()):
            raise InputError(
                f"{folder} holds trials that this storage does not know. "
                "Give the storage that they were run with, or a new run_dir."
            )
        known = _setup_of(self._study) or setup
        changes = changed_settings(masked(known["config"]), masked(setup["config"]))
        for key in known["space"].keys() | setup["space"].keys():
            if (pair := (known["space"].get(key), setup["space"].get(key)))[0] != pair[1]:
                changes[f"the range of {key}"] = pair
        if known["objective"] != setup["objective"] and self.ranked():
            changes["objective"] = known["objective"], setup["objective"]
        for key, (old, new) in changes.items():
            raise InputError(
                f"{folder} holds a study with {key} {old}, which can't change to {new}. "
                "Give a new run_dir."
            )
        self._study.set_user_attr("setup", as_yaml(setup))

    def trials(self, *states: TrialState) -> list[FrozenTrial]:
        return self._study.get_trials(deepcopy=False, states=states or None)

    def ranked(self) -> list[FrozenTrial]:
        """The trials that have a final score, from the best. The earlier one wins a tie."""
        scored = [x for x in self.trials(TrialState.COMPLETE) if math.isfinite(x.values[0])]
        return sorted(scored, key=lambda trial: -self.sign * trial.values[0])

    def settings_of(self, number: int) -> dict[str, Any]:
        """Where the trial differs from the config."""
        return self.space.settings(self.trials()[number].params) if number else {}

    # Trials.

    def ask(self) -> int:
        return self._study.ask().number

    def choose(self, number: int, sampler: str, seed: int, start: Mapping[str, Any]) -> None:
        """Give the trial the parameters that it lacks. `start` has the config's own settings."""
        # Seed each trial separately, or a resume or a second worker would repeat earlier samples.
        seed = spawn_seed(seed, Stream.SEARCH, number) % 2**32
        chosen: Any = optuna.samplers.RandomSampler(seed)
        if sampler == "tpe":
            chosen = optuna.samplers.TPESampler(
                n_startup_trials=_STARTUP_TRIALS, multivariate=True, seed=seed
            )
        self._study.sampler = chosen
        if number == 0:
            own = self.space.parameters(start)
            for name in own.keys() - self.trials()[0].params.keys():
                kind, value = self.space.distributions[name], own[name]
                self._storage.set_trial_param(self._id(0), name, kind.to_internal_repr(value), kind)
            return
        trial = self._live(number)
        for name, kind in self.space.distributions.items():
            if isinstance(kind, CategoricalDistribution):
                trial.suggest_categorical(name, kind.choices)
            else:
                is_whole = isinstance(kind, IntDistribution)
                suggest: Any = trial.suggest_int if is_whole else trial.suggest_float
                suggest(name, **vars(kind))

    def should_prune(self, number: int, scores: Mapping[int, float], warm_up: int) -> bool:
        """Report the trial's scores by step, and compare it with the median of finished trials."""
        self._study.pruner = optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING, warm_up)
        with suppress(UpdateFinishedTrialError):
            trial, known = self._live(number), self.trials()[number].intermediate_values
            for step in sorted(scores.keys() - known.keys()):
                trial.report(scores[step], step)
            return number > 0 and trial.should_prune()
        return False

    def tell(self, number: int, outcome: Outcome, is_pruned: bool) -> None:
        value = -self.sign * math.inf if outcome.score is None else outcome.score
        with suppress(UpdateFinishedTrialError):  # another worker took it over and finished first
            self._live(number).set_user_attr("outcome", list(outcome))
            state = TrialState.PRUNED if is_pruned else TrialState.COMPLETE
            self._study.tell(number, None if is_pruned else value, state, skip_if_finished=True)

    def show_life(self, number: int) -> None:
        with suppress(UpdateFinishedTrialError):
            self._live(number).set_user_attr("heartbeat", time.time())

    def is_abandoned(self, trial: FrozenTrial) -> bool:
        assert trial.datetime_start is not None
        seen_at = trial.user_attrs.get("heartbeat", trial.datetime_start.timestamp())
        return time.time() - seen_at > _SECONDS_TILL_ABANDONED

    # What follows the search.

    def close_search(self, limits: list[Any]) -> None:
        self._study.set_user_attr("closed under", limits)

    def is_search_closed(self, limits: list[Any]) -> bool:
        """A search that was closed reopens if its limits change."""
        return self._study.user_attrs.get("closed under") == limits

    def record(self, number: int, seed: int, outcome: Outcome) -> None:
        self._study.set_user_attr(f"trial {number}, seed {seed}", list(outcome))

    def outcomes(self, number: int, seeds: list[int]) -> dict[int, Outcome]:
        """The outcomes of a trial's settings on those of `seeds` that have been run."""
        known = self._study.user_attrs
        keys = {seed: f"trial {number}, seed {seed}" for seed in seeds}
        return {seed: Outcome(*known[key]) for seed, key in keys.items() if key in known}

    def worst_score(self) -> float:
        known = self._study.user_attrs.items()
        outcomes = [Outcome(*x) for key, x in known if key.startswith("trial ")]
        outcomes += map(outcome_of, self.trials(TrialState.COMPLETE))
        scores = [outcome.score for outcome in outcomes if outcome.score is not None]
        return min(scores, key=lambda score: self.sign * score)

    def importance(self) -> dict[str, float]:
        """Each key's PED-ANOVA importance for reaching the best fifth of the trials."""
        ranked, names = self.ranked(), {x.name(key): key for key, x in self.space.ranges.items()}
        if len({trial.values[0] for trial in ranked}) < 2:
            return {}
        copy, worst = optuna.create_study(direction=self._study.direction), ranked[-1].values[0]
        scores = {trial.number: trial.values[0] for trial in ranked}
        for trial in self.trials(TrialState.COMPLETE, TrialState.PRUNED):
            if trial.params.keys() == names.keys():
                chosen: Any = {"params": trial.params, "distributions": trial.distributions}
                score = scores.get(trial.number, worst)
                copy.add_trial(optuna.trial.create_trial(**chosen, value=score))
        if len(copy.trials) < _TRIALS_FOR_IMPORTANCE:
            return {}
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.2)
        shares = optuna.importance.get_param_importances(copy, evaluator=evaluator)
        return {names[name]: float(share) for name, share in shares.items()}

    def _id(self, number: int) -> int:
        study_id = self._storage.get_study_id_from_name(self._name)
        return self._storage.get_trial_id_from_study_id_trial_number(study_id, number)

    def _live(self, number: int) -> optuna.Trial:
        return optuna.Trial(self._study, self._id(number))


def stored_setup(folder: Path, url: str | None) -> dict[str, Any] | None:
    """What `agree_on` last took, if the study has begun."""
    if not url and not (folder / JOURNAL).exists():
        return None
    storage, name = _open_storage(folder, url)
    with suppress(KeyError):
        return _setup_of(optuna.load_study(study_name=name, storage=storage))
    return None


def _setup_of(study: optuna.Study) -> dict[str, Any] | None:
    if "setup" not in study.user_attrs:
        return None
    setup = yaml.safe_load(study.user_attrs["setup"])
    return setup | {"config": with_new_keys(setup["config"])}


def _open_storage(folder: Path, url: str | None) -> tuple[Any, str]:
    """The storage, and the study's name in it."""
    if not url:
        return JournalStorage(Journal(folder / JOURNAL)), "tune"
    for _ in range(3):  # two workers may be making the tables at once
        try:
            return optuna.storages.get_storage(url), folder.name
        except (SQLAlchemyError, StorageInternalError, ImportError, RuntimeError) as error:
            cause = masked(first_line(error))
            time.sleep(0.5)
    raise InputError(f"Can't open the storage: {cause}")


def outcome_of(trial: FrozenTrial) -> Outcome:
    return Outcome(*trial.user_attrs.get("outcome", [None]))
