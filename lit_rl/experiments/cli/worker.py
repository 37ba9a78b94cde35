"""The program of a `Worker`, which checks and trains for `tune` and `sweep`."""

import gc
import json
import os
import sys
import tempfile
import traceback
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from lit_rl.algorithms.refusals import check_source
from lit_rl.experiments.cli.fit import build, fit
from lit_rl.experiments.cli.keys import ALGORITHMS
from lit_rl.experiments.comparing import masked
from lit_rl.experiments.worker import Command
from lit_rl.policy.compatibility import check_spaces
from lit_rl.utils.config_files import as_yaml
from lit_rl.utils.config_values import as_data
from lit_rl.utils.errors import InputError, RunError, first_line
from lit_rl.utils.files import write_atomically
from lit_rl.utils.process_state import EnvGlobals, standard_defaults

_spaces_by_data: dict[str, Any] = {}


def describe(arguments: Sequence[str]) -> dict[str, Any]:
    """The whole config, and what a default search needs to know. Bad settings are refused."""
    trainer, model, data = build(arguments, {})
    with EnvGlobals():
        check_source(model, data)
        model.is_offline = data.is_offline
        if (key := repr(data.settings())) not in _spaces_by_data:
            _spaces_by_data[key] = _spaces(data)
        spaces, *evaluated = _spaces_by_data[key]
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
        "is_off_policy": model.reuses_data,
        "has_box_actions": any(x.actions.continuous for x in policy.learners),
        "unused_keys": [f"model.{key}" for key in model.unused_keys()],
        "ranks": trainer.world_size,
    }


def _spaces(data: Any) -> list[Any]:
    """The spaces of training, and then those of evaluation if its envs are others."""

    def of(source: Any) -> Any:
        names = "observation_space", "action_space"
        return SimpleNamespace(**{name: getattr(source, name) for name in names})

    if data.is_offline:
        return [of(data.open_dataset())]
    are_others = data.eval_env_kwargs or data.agents.eval_against or data.eval_wrappers is not None
    found = []
    for recipe in [data.recipe, data.eval_recipe] if are_others else [data.recipe]:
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


def check(groups: Iterable[Iterable[Sequence[str]]]) -> list[dict[str, Any]]:
    """Return each group's first valid config. Raise if all the commands of a group are invalid."""
    configs = []
    for alternatives in groups:
        errors = []
        for arguments in alternatives:
            try:
                configs.append(describe(arguments)["config"])
            except InputError as error:
                errors.append(error)
                continue
            except Exception:  # the run itself will report it, with its traceback
                with suppress(Exception):
                    trainer, model, data = build(arguments, {})
                    configs.append(trainer.config_for(model, data))
            break
        else:
            raise errors[0]
    return configs


def train(arguments: Sequence[str]) -> None:
    sys.argv[1:] = ["fit", *arguments]  # Lightning starts further ranks with these
    fit(arguments)


def _perform(task: str, argument: Any, place: Path) -> Any:
    """Configs lie in a private folder, which the parent removes if this process is killed."""
    with tempfile.TemporaryDirectory(dir=place) as folder:

        def as_arguments(command: Command) -> list[str]:
            paths = [Path(folder, f"{number}.yaml") for number in range(len(command["configs"]))]
            for path, text in zip(paths, command["configs"], strict=True):
                path.write_bytes(text.encode())
            return [*(f"--config={path}" for path in paths), *command["flags"]]

        if task == "check":
            return check(map(as_arguments, group) for group in argument)
        return (train if task == "train" else describe)(as_arguments(argument))


def worker(arguments: Sequence[str]) -> None:
    """Take tasks from stdin, and write each reply to the file that the argument names."""
    (reply_file,) = map(Path, arguments)
    requests = os.fdopen(os.dup(0))
    _replace_stream(0, os.devnull, os.O_RDONLY)  # an env must not read our requests
    for request in map(json.loads, requests):
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            _replace_stream(stream.fileno(), request["log"], os.O_WRONLY | os.O_APPEND)
        last_words = ""
        try:
            result = _perform(request["task"], request["argument"], reply_file.parent)
            reply = {"status": 0, "result": result}
        except (InputError, RunError) as error:
            last_words = f"error: {error}\n"
            reply = {"status": 2 if isinstance(error, InputError) else 1, "error": str(error)}
        except Exception as error:
            last_words, cause = traceback.format_exc(), type(error).__name__
            reply = {"status": 1, "error": f"{cause}: {first_line(error)}", "has_died": True}
        except SystemExit as stop:
            if stop.code != 143:
                raise
            reply = {"status": 143, "error": "A signal stopped it."}
        with suppress(OSError):  # the log's disk may be full, which the reply must tell
            sys.stdout.flush()
            print(last_words, end="", file=sys.stderr, flush=True)
        write_atomically(reply_file, as_yaml(reply).encode())
        gc.collect()


def _replace_stream(descriptor: int, path: str, flags: int) -> None:
    os.dup2(opened := os.open(path, flags), descriptor)
    os.close(opened)
