"""The program of a `Worker`, which serves `tune` and checks the settings of a sweep."""

import gc
import json
import os
import sys
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from lit_rl.cli.fit import build, fit
from lit_rl.cli.keys import ALGORITHMS
from lit_rl.config_files import as_yaml
from lit_rl.errors import InputError, RunError
from lit_rl.process_state import EnvGlobals, standard_defaults
from lit_rl.runs.files import write_atomically
from lit_rl.session.refusals import check_source

_spaces_by_data: dict[str, Any] = {}


def describe(arguments: Sequence[str]) -> dict[str, Any]:
    """The whole config, and what a default search needs to know. Bad settings are refused."""
    trainer, model, data = build(arguments, {})
    with EnvGlobals():
        check_source(model, data)
        model.is_offline = data.is_offline
        if (key := repr(data.settings())) not in _spaces_by_data and data.is_offline:
            dataset = data.open_dataset()
            _spaces_by_data[key] = dataset.observation_space, dataset.action_space
        elif key not in _spaces_by_data:
            with closing(data.backend.open(data.recipe, 1, 1)) as envs:
                _spaces_by_data[key] = envs.observation_space, envs.action_space
            if data.eval_env_kwargs or data.agents.eval_against:
                data.backend.open(data.eval_recipe, 1, 1).close()
        data.check_suits(_spaces_by_data[key][0])
        with standard_defaults():
            policy = model.build_policy(*_spaces_by_data[key])
    return {
        "config": trainer.config_for(model, data),
        "algorithm": next((x.__name__ for x in ALGORITHMS if isinstance(model, x)), None),
        "is_off_policy": model.reuses_data,
        "has_box_actions": any(x.actions.continuous for x in policy.learners),
        "unused_keys": [f"model.{key}" for key in model.unused_keys()],
        "ranks": trainer.world_size,
    }


def check(groups: Iterable[Iterable[Sequence[str]]]) -> None:
    """Raise if all the command lines of any one group are invalid."""
    for alternatives in groups:
        errors = map(_refusal, alternatives)
        if (first := next(errors)) and all(errors):
            raise first


def check_configs(groups: Sequence[Sequence[str]]) -> None:
    """The same, for the texts of config files."""
    with tempfile.TemporaryDirectory() as folder:

        def as_arguments(text: str) -> list[str]:
            (path := Path(folder, "config.yaml")).write_bytes(text.encode())
            return [f"--config={path}"]

        check(map(as_arguments, texts) for texts in groups)


def _refusal(arguments: Sequence[str]) -> InputError | None:
    try:
        describe(arguments)
    except InputError as error:
        return error
    except Exception:  # the run itself will report it, with its traceback
        return None
    return None


def train(arguments: Sequence[str]) -> None:
    sys.argv[1:] = ["fit", *arguments]  # Lightning starts further ranks with these
    fit(arguments)


def worker(arguments: Sequence[str]) -> None:
    """Take tasks from stdin, and write each reply to the file that the argument names."""
    (reply_file,) = map(Path, arguments)
    functions = describe, check, check_configs, train
    tasks: dict[str, Any] = {x.__name__: x for x in functions}
    requests = os.fdopen(os.dup(0))
    _replace_stream(0, os.devnull, os.O_RDONLY)  # an env must not read our requests
    for request in map(json.loads, requests):
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            _replace_stream(stream.fileno(), request["log"], os.O_WRONLY | os.O_APPEND)
        try:
            reply = {"status": 0, "result": tasks[request["task"]](request["argument"])}
        except (InputError, RunError) as error:
            print(f"error: {error}", file=sys.stderr)
            reply = {"status": 2 if isinstance(error, InputError) else 1, "error": str(error)}
        except SystemExit as stop:
            if stop.code != 143:
                raise
            reply = {"status": 143, "error": "A signal stopped it."}
        sys.stdout.flush()
        write_atomically(reply_file, as_yaml(reply).encode())
        gc.collect()


def _replace_stream(descriptor: int, path: str, flags: int) -> None:
    os.dup2(opened := os.open(path, flags), descriptor)
    os.close(opened)
