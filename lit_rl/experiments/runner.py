"""What a worker of `sweep` or `tune` holds. It checks or trains one config after another."""

import gc
import os
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from lit_rl.algorithms.refusals import check_source
from lit_rl.experiments.cli.fit import build, fit
from lit_rl.experiments.keys import ALGORITHMS
from lit_rl.experiments.pool import Command, Reply
from lit_rl.policy.compatibility import check_spaces
from lit_rl.utils.config_files import as_yaml
from lit_rl.utils.config_values import as_data
from lit_rl.utils.errors import InputError, RunError, first_line
from lit_rl.utils.process_state import EnvGlobals, standard_defaults
from lit_rl.utils.secrets import masked


class Runner:
    """`folder` is private, since the configs that are written there may hold secrets."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._spaces_by_data: dict[str, Any] = {}

    def describe(self) -> None:
        """Its owner needs to know nothing about it."""

    def close(self) -> None:
        """Nothing stays open between tasks."""

    def perform(self, task: str, argument: Any, log: Path) -> Reply:
        """Call one of the methods below, with all output going to the log."""
        with log.open("ab") as file:
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
                os.dup2(file.fileno(), stream.fileno())
        try:
            reply, last_words = Reply(0, result=getattr(self, task)(argument)), ""
        except (InputError, RunError) as error:
            reply = Reply(2 if isinstance(error, InputError) else 1, str(error))
            last_words = f"error: {error}\n"
        except (Exception, SystemExit) as error:
            reply = Reply(1, f"{type(error).__name__}: {first_line(error)}", has_died=True)
            last_words = traceback.format_exc()
            if isinstance(error, SystemExit) and error.code == 143:
                reply, last_words = Reply(143, "A signal stopped it."), ""
        with suppress(OSError):  # the log's disk may be full, which the reply must tell
            sys.stdout.flush()
            print(last_words, end="", file=sys.stderr, flush=True)
        gc.collect()
        return reply

    def train(self, command: Command) -> None:
        with self._as_arguments(command) as arguments:
            # Lightning starts further ranks as this module, with these arguments.
            sys.modules["__main__"].__spec__ = find_spec("lit_rl.__main__")
            sys.argv[1:] = ["fit", *arguments]
            fit(arguments)

    def resolve(self, command: Command) -> dict[str, Any]:
        """The whole config, and what a default search needs to know. Bad settings are refused."""
        with self._as_arguments(command) as arguments:
            trainer, model, data = build(arguments, {})
        with EnvGlobals():
            check_source(model, data)
            model.is_offline = data.is_offline
            if (key := repr(data.settings())) not in self._spaces_by_data:
                self._spaces_by_data[key] = _spaces(data)
            spaces, *evaluated = self._spaces_by_data[key]
            data.check_suits(spaces.observation_space)
            with standard_defaults():
                policy = model.build_policy(spaces.observation_space, spaces.action_space)
            for envs in evaluated:
                check_spaces(policy, envs)
        config = trainer.config_for(model, data)
        return {
            "config": config,
            "secrets": _secrets(config, trainer, data),
            "algorithm": next((x.__name__ for x in ALGORITHMS if isinstance(model, x)), None),
            "is_off_policy": model.is_off_policy,
            "has_box_actions": any(x.actions.continuous for x in policy.learners),
            "unused_keys": [f"model.{key}" for key in model.unused_keys()],
            "ranks": trainer.world_size,
        }

    def check(self, groups: Sequence[Sequence[Command]]) -> list[dict[str, Any]]:
        """Return each group's first valid config. Raise if a group has only invalid commands."""
        return [config for group in groups if (config := self._first_valid(group))]

    def _first_valid(self, commands: Sequence[Command]) -> dict[str, Any] | None:
        errors = []
        for command in commands:
            try:
                return self.resolve(command)["config"]
            except InputError as error:
                errors.append(error)
            except Exception:  # the run itself will report it, with its traceback
                with suppress(Exception), self._as_arguments(command) as arguments:
                    trainer, model, data = build(arguments, {})
                    return trainer.config_for(model, data)
                return None
        raise errors[0]

    @contextmanager
    def _as_arguments(self, command: Command) -> Iterator[list[str]]:
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            arguments = []
            for number, part in enumerate(command):
                if isinstance(part, dict):
                    Path(folder, f"{number}.yaml").write_bytes(as_yaml(part).encode())
                    part = f"--config={Path(folder, f'{number}.yaml')}"
                arguments.append(part)
            yield arguments


def _spaces(data: Any) -> list[Any]:
    """The spaces of training, and then those of evaluation if its envs are others."""

    def of(source: Any) -> Any:
        names = "observation_space", "action_space"
        return SimpleNamespace(**{name: getattr(source, name) for name in names})

    if data.is_offline:
        return [of(data.open_dataset())]
    found = []
    for recipe in (
        [data.recipe, data.eval_recipe] if data.evaluates_on_other_envs else [data.recipe]
    ):
        with closing(data.backend.open(recipe, 1, 1)) as envs:
            found.append(of(envs))
    return found


def _secrets(config: dict[str, Any], trainer: Any, data: Any) -> dict[str, Any]:
    """By dotted keys, the settings that the config has only without their secrets."""
    given = {"env_kwargs": data.recipe.kwargs, "eval_env_kwargs": data.eval_env_kwargs}
    given |= {"wrappers": data.recipe.wrappers, "eval_wrappers": data.eval_wrappers}
    found = {f"data.{key}": _revealed(config["data"][key], x) for key, x in given.items()}
    found |= {f"trainer.{key}": as_data(x) for key, x in trainer.parsed["trainer"].items()}
    return {key: x for key, x in found.items() if masked(x, key) != x}


def _revealed(recorded: Any, given: Any) -> Any:
    if isinstance(recorded, dict) and isinstance(given, dict) and recorded.keys() == given.keys():
        return {key: _revealed(x, given[key]) for key, x in recorded.items()}
    return recorded if masked(recorded) == recorded else as_data(given)
