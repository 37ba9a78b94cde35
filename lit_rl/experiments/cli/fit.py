"""`fit` and `lit_rl.train`: a config, through LightningCLI, to a finished run."""

import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any, cast

import lightning
import torch
from jsonargparse import ArgumentError, set_parsing_settings
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lit_rl.algorithms.base import Algorithm
from lit_rl.data.datamodule import EnvDataModule
from lit_rl.data.datasets.episodes import name_of_source
from lit_rl.envs.arguments import restored
from lit_rl.experiments.cli.arguments import first_algorithm, normalized, refuse_stale_run_dir
from lit_rl.experiments.cli.class_keys import ClassKeys
from lit_rl.experiments.cli.dict_keys import ENV_ARGUMENTS, DictKeys
from lit_rl.experiments.cli.keys import ALGORITHMS, as_meant
from lit_rl.experiments.cli.parse_errors import explain
from lit_rl.policy.run_folder import Run
from lit_rl.trainer.lightning_setup import SUPPORTED
from lit_rl.trainer.trainer import Trainer
from lit_rl.utils.config_values import as_data, import_class, is_data
from lit_rl.utils.errors import InputError, check_range
from lit_rl.utils.random_state import callers_generators_kept
from lit_rl.utils.seeding import Stream, spawn_seed

_RUN_KEYS = list(inspect.signature(Trainer).parameters)[:-1]
_interrupted: dict[str, Any] = {}

_DATASETS = ("dataset", "demonstrations")


@callers_generators_kept(torch.device("cpu"))
def train(config: str | os.PathLike[str], **overrides: Any) -> Run:
    """Train as `fit --config` does, and return the run.

    Args:
        config: A YAML file, or a shipped config's name.
        **overrides: Config keys, such as `total_steps=50_000` or `model={"lr": 1e-3}`.
    """
    if not isinstance(config, str | os.PathLike):
        raise InputError("train takes a config's path or name. Give further keys as arguments.")
    if not isinstance(overrides.get("model", {}), str | Mapping):
        raise InputError("model must be a dict of keys. For an object, use Trainer(...).fit.")
    # A notebook cell that is stopped and run again goes on, even without a `run_dir`.
    call = repr(as_data([os.path.abspath(config), overrides]))
    trainer, model, datamodule = build(["--config", os.fspath(config)], overrides)
    trainer.place.folder = trainer.place.folder or _interrupted.pop(call, None)
    try:
        return trainer.fit(model, datamodule)
    except KeyboardInterrupt:
        _interrupted[call] = trainer.place.folder
        raise


def fit(arguments: Sequence[str]) -> None:
    trainer, model, datamodule = build(arguments, {})
    trainer.fit(model, datamodule)


def build(
    arguments: Sequence[str], overrides: Mapping[str, Any]
) -> tuple[Trainer, Algorithm, EnvDataModule]:
    arguments, contents = normalized(arguments, classes := ClassKeys(), dicts := DictKeys())
    overrides, objects = _without_env_objects(dicts.complete(overrides))
    configs, overrides = list(contents), as_meant("", overrides)
    classes.take_from(cast(dict, overrides))
    algorithm = first_algorithm(arguments, [*contents.values(), overrides])
    # The parser does not validate a default class.
    ours = {x.__name__: x for x in ALGORITHMS}
    kind = (
        import_class(algorithm, Algorithm) if "." in algorithm else ours.get(algorithm, Algorithm)
    )
    # Wrappers and encoders are class_path entries too, but we instantiate them ourselves.
    set_parsing_settings(instantiate_subclass_spec_in_any=False)
    try:
        cli = _FitCLI([*classes.as_arguments(), *arguments], overrides, algorithm)
    except ArgumentError as error:
        raise InputError(explain(error, kind.reuses_data)) from None
    trainer: Any = cli.trainer
    refuse_stale_run_dir(configs, trainer.place.folder, arguments, overrides)
    trainer.place.name = configs[0].stem if configs else "run"
    # The parser reads text as YAML once more, and would make a number of the ticker "0700".
    kwargs, eval_kwargs = (restored(dicts.value(key), key, "") for key in ENV_ARGUMENTS)
    cli.datamodule.recipe = cli.datamodule.recipe.overlaid(kwargs)
    cli.datamodule.eval_env_kwargs |= eval_kwargs
    for key in _DATASETS:
        if objects[key] is not None:
            setattr(cli.datamodule, key, objects[key])
    trainer.parsed = cli.parsed_sections()
    return trainer, cli.model, cli.datamodule


def _without_env_objects(overrides: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Set aside episodes, and env arguments that are not data, which the parser would convert."""
    data = overrides.get("data")
    objects: dict[str, Any] = {}
    for key in ("env_kwargs", "eval_env_kwargs"):
        if isinstance(data, Mapping) and isinstance(given := data.get(key), Mapping):
            data = {**data, key: {name: x if is_data(x) else None for name, x in given.items()}}
    for key in _DATASETS:
        given = data.get(key) if isinstance(data, Mapping) else None
        objects[key] = None if isinstance(given, str) else given
        if objects[key] is not None:
            data = {**cast(Mapping, data), key: name_of_source(given)}
    return dict(overrides) | ({} if data is None else {"data": data}), objects


def _holds_objects(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return any(not isinstance(item, str | int | float | Mapping | None) for item in items)


class _FitCLI(LightningCLI):
    """Builds the trainer, the algorithm and the data module, and leaves running them to us."""

    def __init__(self, arguments: list[str], overrides: Mapping[str, Any], algorithm: str) -> None:
        self._arguments, self._overrides, self._algorithm = arguments, dict(overrides), algorithm
        # The parser would copy a callback or logger object, but the caller expects the original.
        trainer = overrides.get("trainer") or {}
        self._objects = {key: x for key, x in trainer.items() if _holds_objects(x)}
        for key, given in self._objects.items():
            if isinstance(given, list | tuple) and any(isinstance(x, Mapping) for x in given):
                raise InputError(f"trainer.{key} mixes objects with dicts. Give only one kind.")
        if self._objects:
            self._overrides["trainer"] = {
                k: x for k, x in trainer.items() if k not in self._objects
            }
        super().__init__(
            Algorithm,
            EnvDataModule,
            trainer_class=Trainer,
            subclass_mode_model=True,
            run=False,
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            parser_kwargs={"exit_on_error": False, "prog": "fit", "allow_abbrev": False},
        )

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """The trainer's own arguments are the config's top-level keys."""
        others = set(inspect.signature(lightning.Trainer).parameters)
        parser.add_class_arguments(Trainer, skip=others, instantiate=False)

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_subclass_arguments(Algorithm, "model", default={"class_path": self._algorithm})
        parser.add_class_arguments(EnvDataModule, "data")
        unused = set(inspect.signature(lightning.Trainer).parameters) - set(SUPPORTED)
        unused.add("precision")  # which may also be `auto`
        parser.add_class_arguments(lightning.Trainer, "trainer", skip=unused, instantiate=False)
        parser.add_argument("--trainer.precision", type=str | int | None, default=None)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(self._arguments, _skip_validation=bool(self._overrides))
        if self._overrides:
            self.config = parser.parse_object(self._overrides, self.config)

    def _set_seed(self) -> None:
        """Seed the layers that a subclass's constructor makes. Each rank is reseeded later."""
        check_range("seed_everything", self.config.seed_everything, at_least=0)
        torch.manual_seed(spawn_seed(self.config.seed_everything, Stream.WEIGHTS, 1))

    def instantiate_classes(self) -> None:
        try:
            super().instantiate_classes()
        except InputError:
            raise
        except (ValueError, ImportError) as error:  # such as a logger whose package is missing
            raise InputError(explain(error)) from None

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        run_settings = {key: self.config_init[key] for key in _RUN_KEYS}
        return Trainer(**run_settings, **vars(self.config_init.trainer) | self._objects)

    def parsed_sections(self) -> dict[str, Any]:
        """The parsed `model` and `trainer` sections, which keep class paths that objects lose."""
        model = self.config.model.as_dict()
        model["class_path"] = self.model.settings()["class_path"]
        return {"model": model, "trainer": self.config.trainer.as_dict() | self._objects}
