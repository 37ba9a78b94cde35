"""Preprocessing and checks of `fit`'s arguments, outside the parser."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from lit_rl.experiments.cli.class_keys import ClassKeys
from lit_rl.experiments.cli.dict_keys import DictKeys, nested
from lit_rl.experiments.cli.keys import as_meant
from lit_rl.policy.run_folder import Run
from lit_rl.utils.config_files import as_yaml, find_config, read_config
from lit_rl.utils.errors import InputError


def normalized(
    arguments: Sequence[str], classes: ClassKeys, dicts: DictKeys
) -> tuple[list[str], dict[Path, dict[str, Any]]]:
    """Inline each config as YAML and write counts as integers. Also return the configs."""
    pairs: list[list[str]] = []
    for argument in arguments:
        if pairs and len(pairs[-1]) == 1 and not argument.startswith("--"):
            pairs[-1].append(argument)
        else:
            pairs.append(argument.split("=", 1))
    configs = {}
    for pair in pairs:
        if len(pair) == 2 and pair[0] in ("--config", "-c"):
            path = find_config(pair[1])
            configs[path] = as_meant("", read_config(path))
            classes.take_from(configs[path])
            pair[:] = "--config", as_yaml(dicts.complete(configs[path]))
        elif len(pair) == 2 and (rest := classes.take_flag(*pair)) is not None:
            pair[:] = ("--config", as_yaml(dicts.complete(as_meant("", rest)))) if rest else ()
        elif len(pair) == 2 and (entry := dicts.as_config(*pair)) is not None:
            pair[:] = "--config", as_yaml(as_meant("", dicts.complete(entry)))
        elif pair[1:] == ["null"] and pair[0].startswith("--model."):
            # Inside a nested model group, the parser would turn null into the string "None".
            keys = pair[0].replace("model.init_args.", "model.").split(".")[1:]
            config = nested(["model", "init_args", *keys], None)
            pair[:] = "--config", as_yaml(as_meant("", config))
        elif len(pair) == 2:
            pair[1] = str(as_meant(pair[0].lstrip("-"), pair[1]))
    return ["=".join(pair) for pair in pairs if pair], configs


def first_algorithm(arguments: Sequence[str], configs: list[Mapping[str, Any]]) -> str:
    """The algorithm to take defaults from. Another's groups of settings would clash with it."""
    sections = [config.get("model") for config in configs]
    named = [x.get("class_path") if isinstance(x, Mapping) else x for x in sections]
    named += _values_of(arguments, "--model", "--model.class_path")
    paths = [name for name in named if isinstance(name, str) and re.fullmatch(r"[\w.]+", name)]
    return paths[0] if paths else "lit_rl.PPO"


def _values_of(arguments: Sequence[str], *flags: str) -> list[str]:
    words = [word for argument in arguments for word in argument.split("=", 1)]
    return [value for flag, value in pairwise(words) if flag in flags]


def refuse_stale_run_dir(
    configs: list[Path], run_dir: Any, arguments: Sequence[str], overrides: Mapping[str, Any]
) -> None:
    """The config in a copied or moved run folder still names the original."""
    if not run_dir or "run_dir" in overrides or any(x.startswith("--run_dir") for x in arguments):
        return
    for config in configs:
        run = Run(config.resolve().parent)
        in_a_run = config.name == run.config_file.name and run.last_checkpoint.exists()
        if in_a_run and run.dir != Path(run_dir).resolve():
            raise InputError(
                f"{config} lies in {run.dir}, but names {run_dir}. Choose with run_dir."
            )
