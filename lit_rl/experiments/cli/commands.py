"""The commands that read runs, `sweep` and `tune`: each prints its function's result."""

import argparse
import json
import os
import shlex
import sys
from contextlib import nullcontext, redirect_stdout
from statistics import fmean
from typing import Any

import yaml

import lit_rl
from lit_rl.policy.headless import offscreen_drawing
from lit_rl.policy.run_folder import find_checkpoint
from lit_rl.utils.config_files import parse_yaml
from lit_rl.utils.errors import InputError


def evaluate(options: argparse.Namespace) -> None:
    names = ["episodes", "seed", "env", "env_kwargs", "env_attrs", "max_steps", "video"]
    names += ["against", "frozen"]
    drawing = offscreen_drawing() if options.video else nullcontext()  # before MuJoCo is imported
    with drawing, redirect_stdout(sys.stderr):  # an env that prints must not spoil the JSON
        result = lit_rl.evaluate(options.run, **{name: vars(options)[name] for name in names})
    if options.json:
        print(json.dumps(result))
        return
    returns, lengths = result["returns"], result["lengths"]
    plural = "s" * (len(returns) > 1)
    print(
        f"Return over {len(returns)} episode{plural}: {result['return_mean']:,.2f} "
        f"± {result['return_std']:,.2f} (from {min(returns):,.2f} to {max(returns):,.2f})\n"
        f"Mean length: {sum(lengths) / len(lengths):,.1f}"
    )
    for name, mean in result.get("groups", {}).items():
        print(f"Return of {name}: {mean:,.2f}")
    for key, mean in result["info"].items():
        print(f"Mean final {key}: {mean:.4g}")
    print(f"Checkpoint: {find_checkpoint(options.run)}")
    if options.video:
        print(f"Wrote {options.video}")


def export(options: argparse.Namespace) -> None:
    path = lit_rl.export(options.run, options.output, float32=options.float32, group=options.group)
    print(f"Wrote {path}")
    from lit_rl.policy.signature import signature

    for side, name, dtype, shape in signature(path):
        print(f"  {side:3} {name}: {dtype} [{', '.join(shape)}]")


def record(options: argparse.Namespace) -> None:
    names = ("dataset", "episodes", "seed", "env", "env_kwargs", "env_attrs", "max_steps", "sample")
    given = {name: vars(options)[name] for name in names if vars(options)[name] is not None}
    dataset = lit_rl.record(options.player, **given)
    mean = fmean(episode.rewards.sum() for episode in dataset)
    print(
        f"Wrote {dataset.total_episodes:,} episodes, of {dataset.total_steps:,} steps in all and "
        f"with a mean return of {mean:,.2f}, to {dataset.spec.data_path}"
    )


def sweep(options: argparse.Namespace) -> None:
    grid = {key: [_value(text) for text in texts] for key, *texts in options.grid}
    if len(options.config) > 1:
        raise InputError("A sweep takes one --config")
    if len(grid) < len(options.grid):
        raise InputError("--grid names a key twice")
    for key in grid:
        if "=" in key:
            raise InputError(
                f"--grid {key}: put spaces between them, as in --grid model.lr 1e-3 3e-4"
            )
    lit_rl.sweep(
        options.config[0],
        options.run_dir,
        options.seeds,
        grid,
        overrides=_overrides(options.others, "use --grid KEY A B"),
        jobs=options.jobs,
        vary_task=options.vary_task,
    )
    print(f"All runs have ended. Compare them with `lit-rl report {shlex.quote(options.run_dir)}`.")


def tune(options: argparse.Namespace) -> None:
    if len(options.config) > 1:
        raise InputError("tune takes one --config")
    own = {k: x for k, x in vars(options).items() if k not in ("command", "config", "others")}
    overrides = _overrides(options.others, "give --space a file")
    result = lit_rl.tune(options.config[0], **own, overrides=overrides)
    print(result["verdict"])
    for key, value in result["settings"].items():
        print(f"  {key}: {value}")
    folder, best = map(shlex.quote, (options.run_dir, os.path.join(options.run_dir, "best.yaml")))
    print(f"Train with `lit-rl fit --config {best}`. `lit-rl report {folder}` shows the search.")


def report(options: argparse.Namespace) -> None:
    table = lit_rl.report(options.runs, options.output, watch=options.watch)
    # Imported here to keep `--help` fast.
    from lit_rl.experiments.groups import find
    from lit_rl.experiments.studies import read_summary

    for study in map(read_summary, find(options.runs)[1]):
        print(f"Tuned for {study['objective']}. {study['verdict']}")
    if len(table):  # a study has no rows until its test begins
        hidden = ["enough_seeds"] + ["success"] * table["success"].isna().all().item()
        shown = table.drop(columns=hidden).rename(columns={"low": "95% from", "high": "to"})
        print(shown.to_string(index=False, na_rep="-", float_format="{:.4g}".format))
        if not table["enough_seeds"].all():
            print("There are too few seeds to conclude anything.")
    print(f"Wrote {options.output}")


def _overrides(others: list[str], for_several: str) -> dict[str, str]:
    overrides, words = {}, iter(others)
    for word in words:
        key, equals, value = word.partition("=")
        if not key.startswith("--"):
            raise InputError(f"{word} has no key. To try several values, {for_several}")
        overrides[key[2:]] = value if equals else next(words, "")
    return overrides


def mapping(text: str) -> dict[str, Any]:
    try:
        return dict(parse_yaml(text.encode()).items())
    except (yaml.YAMLError, AttributeError):
        raise argparse.ArgumentTypeError("give keys and values, such as '{width: 20}'") from None


def _value(text: str) -> Any:
    """Parse a grid value, so that `1e-3` here and 0.001 from Python name the same run folder."""
    try:
        value = parse_yaml(text.encode())
    except yaml.YAMLError:
        raise InputError(
            f"--grid: can't read {text}. Put spaces between values, and none inside: [32] [64,64]"
        ) from None
    return value if isinstance(value, int | float | list) else text
