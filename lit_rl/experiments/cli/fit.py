"""`fit` and `lit_rl.train`: a config, through Lightning's parser, to a finished run."""

import inspect
import os
import time
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import lightning
import torch
from jsonargparse import ArgumentError, Namespace, set_parsing_settings
from lightning.pytorch.cli import LightningArgumentParser

from lit_rl.algorithms.base import Algorithm
from lit_rl.data.datamodule import EnvDataModule
from lit_rl.experiments.auto.settings import auto_settings
from lit_rl.experiments.cli.arguments import AUTO, ENV_ARGUMENTS, Arguments, config_flag
from lit_rl.experiments.cli.parse_errors import explain
from lit_rl.experiments.keys import ALGORITHMS
from lit_rl.policy.run_folder import Run
from lit_rl.trainer.lightning_setup import SUPPORTED
from lit_rl.trainer.trainer import Trainer
from lit_rl.utils.config_files import with_settings
from lit_rl.utils.config_values import as_data, import_class
from lit_rl.utils.errors import InputError, check_range
from lit_rl.utils.random_state import callers_generators_kept
from lit_rl.utils.seeding import Stream, spawn_seed

_RUN_KEYS = list(inspect.signature(Trainer).parameters)[:-1]
_interrupted: dict[str, Any] = {}


@callers_generators_kept(torch.device("cpu"))
def train(config: str | os.PathLike[str] | None = None, **overrides: Any) -> Run:
    """Train as `fit --config` does, and return the run.

    Args:
        config: A YAML file, or a shipped config's name; by default `auto`.
        **overrides: Config keys, such as `env="CartPole-v1"`, `minutes=3` or `model={"lr": 1e-3}`.
    """
    launched_at = time.monotonic()
    if not isinstance(config, str | os.PathLike | None):
        raise InputError("train takes a config's path or name. Give further keys as arguments.")
    if not isinstance(overrides.get("model", {}), str | Mapping):
        raise InputError("model must be a dict of keys. For an object, use Trainer(...).fit.")
    # A notebook cell that is stopped and run again goes on, even without a `run_dir`.
    call = repr(as_data([os.path.abspath(config or ""), overrides]))
    arguments = [] if config is None else ["--config", os.fspath(config)]
    trainer, model, datamodule = build(arguments, overrides, _interrupted.pop(call, None))
    trainer.place.time.launched_at = launched_at
    try:
        return trainer.fit(model, datamodule)
    except KeyboardInterrupt:
        _interrupted[call] = trainer.place.folder
        raise


def fit(arguments: Sequence[str], launched_at: float | None = None) -> None:
    """`launched_at` is on `time.monotonic`, and is when a budget in minutes began."""
    launched_at = launched_at or time.monotonic()
    trainer, model, datamodule = build(arguments, {})
    trainer.place.time.launched_at = launched_at
    trainer.fit(model, datamodule)


def build(
    arguments: Sequence[str], overrides: Mapping[str, Any], folder: Any = None
) -> tuple[Trainer, Algorithm, EnvDataModule]:
    """`folder` is the run's, unless the arguments name one."""
    given = Arguments(arguments, overrides)
    if given.given.get("total_steps", 0) is None and given.given.get("minutes") is None:
        raise InputError("total_steps is empty. Give it a value, or give minutes.")
    if given.is_auto:
        trainer, _, data = _parsed(
            Arguments(arguments, overrides, without_model=True), overrides, "lit_rl.PPO"
        )
        trainer.place.folder = trainer.place.folder or folder
        named = _class_of(given.algorithms[-1]) if given.algorithms else None
        chosen = auto_settings(trainer, data, given.given, named)
        if named is not None:
            chosen["model.class_path"] = given.algorithms[-1]
        given = Arguments(arguments, overrides, with_settings({}, chosen))
    # Defaults come from the first algorithm, since another's groups of settings would clash.
    trainer, model, data = _parsed(given, overrides, [*given.algorithms, "lit_rl.PPO"][0])
    trainer.place.folder = trainer.place.folder or folder
    return trainer, model, data


def _class_of(name: str) -> type[Algorithm]:
    ours = {x.__name__: x for x in ALGORITHMS}
    return import_class(name, Algorithm) if "." in name else ours.get(name, Algorithm)


def _parsed(
    given: Arguments, overrides: Mapping[str, Any], algorithm: str
) -> tuple[Trainer, Algorithm, EnvDataModule]:
    unparsed = {key: x for key, x in given.last.items() if _bypasses_parser(key, x)}
    own = with_settings({"data": {}, "trainer": {}}, unparsed)
    kind = _class_of(algorithm)
    # Wrappers and encoders are class_path entries too, but we instantiate them ourselves.
    set_parsing_settings(instantiate_subclass_spec_in_any=False)
    # After an error, a parser would remember that it was asked to print.
    parser = (_parser.__wrapped__ if given.printing else _parser)(algorithm)
    try:
        if overrides:
            last = with_settings({}, {k: x for k, x in given.last.items() if k not in unparsed})
            config = parser.parse_args(given.flags, _skip_validation=True)
            config = parser.parse_object(last, config)
        else:  # --print_config shows only what is among the flags
            config = parser.parse_args([*given.flags, config_flag(given.last), *given.printing])
    except ArgumentError as error:
        raise InputError(explain(error, kind.is_off_policy)) from None
    trainer, model, datamodule = _instantiate(parser, config, own)
    if trainer.place.folder and not given.names_run_dir:
        _refuse_stale_run_dir(given.files, trainer.place.folder)
    trainer.place.name = given.files[0].stem if given.files else AUTO if given.is_auto else "run"
    # The parsed sections keep class paths, which objects lose.
    trainer.parsed = {
        "model": config.model.as_dict() | {"class_path": model.settings()["class_path"]},
        "trainer": config.trainer.as_dict() | own["trainer"],
    }
    return trainer, model, datamodule


@cache
def _parser(algorithm: str) -> LightningArgumentParser:
    parser = LightningArgumentParser(prog="fit", exit_on_error=False, allow_abbrev=False)
    parser.add_argument("-c", "--config", action="config")
    of_lightning = set(inspect.signature(lightning.Trainer).parameters)
    # As a PathLike, a name such as `a: b` would be read as YAML, and a list would become text.
    paths = {"run_dir": str, "init_from": str, "eval_scenarios": str | list[Any]}
    parser.add_class_arguments(Trainer, skip=of_lightning | set(paths), instantiate=False)
    for key, kind in paths.items():
        parser.add_argument(f"--{key}", type=kind | None, default=None)
    try:
        parser.add_subclass_arguments(Algorithm, "model", default={"class_path": algorithm})
    except ValueError:
        names = ", ".join(x.__name__ for x in ALGORITHMS)
        raise InputError(
            f"Unknown algorithm {algorithm}. Give one of {names}, or your own as module.Name."
        ) from None
    parser.add_class_arguments(EnvDataModule, "data", instantiate=False)
    unused = of_lightning - set(SUPPORTED) | {"precision"}  # which may also be `auto`
    parser.add_class_arguments(lightning.Trainer, "trainer", skip=unused, instantiate=False)
    parser.add_argument("--trainer.precision", type=str | int | None, default=None)
    return parser


def _bypasses_parser(key: str, value: Any) -> bool:
    """The parser would copy a callback or episodes, and make a number of the ticker "0700"."""
    if key.startswith("trainer."):
        items = value if isinstance(value, list | tuple) else [value]
        has_objects = any(not isinstance(x, str | int | float | Mapping | None) for x in items)
        if has_objects and any(isinstance(x, Mapping) for x in items):
            raise InputError(f"{key} mixes objects with dicts. Give only one kind.")
        return has_objects
    if key in ENV_ARGUMENTS:
        return isinstance(value, Mapping)
    return key in ("data.dataset", "data.demonstrations") and not isinstance(value, str)


def _instantiate(
    parser: LightningArgumentParser, config: Namespace, own: dict[str, Any]
) -> tuple[Trainer, Algorithm, EnvDataModule]:
    # Seed the layers that a subclass's constructor makes. Each rank is reseeded later.
    check_range("seed_everything", config.seed_everything, at_least=0)
    torch.manual_seed(spawn_seed(config.seed_everything, Stream.WEIGHTS, 1))
    try:
        made = parser.instantiate(config)
        datamodule = EnvDataModule(**vars(made.data) | own["data"])
        keys = {key: made[key] for key in _RUN_KEYS}
        return Trainer(**keys, **vars(made.trainer) | own["trainer"]), made.model, datamodule
    except InputError:
        raise
    except (ValueError, ImportError) as error:  # such as a logger whose package is missing
        raise InputError(explain(error)) from None


def _refuse_stale_run_dir(configs: list[Path], run_dir: Any) -> None:
    """The config in a copied or moved run folder still names the original."""
    for config in configs:
        run = Run(config.resolve().parent)
        in_a_run = config.name == run.config_file.name and run.last_checkpoint.exists()
        if in_a_run and run.dir != Path(run_dir).resolve():
            raise InputError(
                f"{config} lies in {run.dir}, but names {run_dir}. Choose with run_dir."
            )
