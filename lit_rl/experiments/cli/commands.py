"""The commands that read runs, `sweep` and `tune`: each prints its function's result."""

import argparse
import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout
from json import dumps
from statistics import fmean
from typing import Any

import yaml

import lit_rl
from lit_rl.policy.headless import offscreen_drawing
from lit_rl.policy.run_folder import find_checkpoint
from lit_rl.utils.config_files import parse_yaml
from lit_rl.utils.errors import InputError
from lit_rl.utils.garbage_collection import paused_gc
from lit_rl.utils.notices import short_number


def evaluate(player: str, json: bool = False, video: str | None = None, **keys: Any) -> None:
    from lit_rl.envs.agent_settings import is_run  # not sooner, to keep `--help` fast

    drawing = offscreen_drawing() if video else nullcontext()  # before MuJoCo is imported
    with drawing, redirect_stdout(sys.stderr):  # an env that prints must not spoil the JSON
        result = _imported("evaluate")(player, video=video, **keys)
    if json:
        print(dumps(result))
        return
    returns, lengths = result["returns"], result["lengths"]
    plural = "s" * (len(returns) > 1)
    print(
        f"Return over {len(returns)} episode{plural}: {result['return_mean']:,.2f} "
        f"(standard deviation {result['return_std']:,.2f}, "
        f"from {min(returns):,.2f} to {max(returns):,.2f})\n"
        f"Mean length: {sum(lengths) / len(lengths):,.1f}"
    )
    for name, mean in result.get("groups", {}).items():
        print(f"Return of {name}: {mean:,.2f}")
    for key in result["info_sum"] | result["info"]:
        kinds = {"summed over an episode": result["info_sum"], "at its end": result["info"]}
        print(f"Mean {key}:", ", ".join(f"{x[key]:.4g} {y}" for y, x in kinds.items() if key in x))
    if is_run(player):
        print(f"Checkpoint: {find_checkpoint(player)}")
    for file in filter(None, (video, keys.get("trace"))):
        print(f"Wrote {file}")


def compare(players: list[str], json: bool = False, **keys: Any) -> None:
    with redirect_stdout(sys.stderr):
        found = _imported("compare")(players, **keys)
    if json:
        print(dumps(found))
        return
    from lit_rl.experiments.differences import as_rows

    rows = as_rows(found)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    print()
    for result in found[1:]:
        cases = (f"{x['scenario']} ({short_number(x['difference'])})" for x in result["worst"])
        print(f"Worst cases of {result['player']}, by difference: {'; '.join(cases)}")
    for verdict in filter(None, (x["verdict"] for x in found)):
        print(verdict)
    for file in filter(None, map(keys.get, ("output", "trace"))):
        print(f"Wrote {file}")


def export(run: str, **keys: Any) -> None:
    path = _imported("export")(run, **keys)
    print(f"Wrote {path}")
    from lit_rl.policy.exporting.signature import signature

    for side, name, dtype, shape in signature(path):
        print(f"  {side:3} {name}: {dtype} [{', '.join(shape)}]")


def record(player: str, **keys: Any) -> None:
    dataset = _imported("record")(player, **keys)
    mean = fmean(episode.rewards.sum() for episode in dataset)
    print(
        f"Wrote {dataset.total_episodes:,} episodes, of {dataset.total_steps:,} steps in all and "
        f"with a mean return of {mean:,.2f}, to {dataset.spec.data_path}"
    )


def sweep(
    others: list[str], config: Sequence[str] = (), grid: Sequence[Any] = (), **keys: Any
) -> None:
    values = {key: [_value(text) for text in texts] for key, *texts in grid}
    if len(values) < len(grid):
        raise InputError("--grid names a key twice")
    if key := next((x for x in values if "=" in x), None):
        raise InputError(f"--grid {key}: put spaces between them, as in --grid model.lr 1e-3 3e-4")
    overrides = _overrides(others, "use --grid KEY A B")
    _imported("sweep")(_only(config), grid=values, overrides=overrides, **keys)
    print(f"All runs have ended. Compare them with `lit-rl report {shlex.quote(keys['run_dir'])}`.")


def tune(run_dir: str, others: list[str], config: Sequence[str] = (), **keys: Any) -> None:
    overrides = _overrides(others, "give --space a file")
    result = lit_rl.tune(_only(config), run_dir, overrides=overrides, **keys)
    print(result["verdict"])
    for key, value in result["settings"].items():
        print(f"  {key}: {value}")
    folder, best = map(shlex.quote, (run_dir, os.path.join(run_dir, "best.yaml")))
    print(f"Train with `lit-rl fit --config {best}`. `lit-rl report {folder}` shows the search.")


def report(runs: list[str], output: str = "report.html", **keys: Any) -> None:
    table = _imported("report")(runs, output, **keys)
    from lit_rl.experiments.groups import find, read_summary  # not sooner, to keep `--help` fast

    for study in map(read_summary, find(runs)[1]):
        print(f"Tuned for {study['objective']}. {study['verdict']}")
    if len(table):  # a study has no rows until its test begins
        hidden = ["enough_seeds"] + ["success"] * table["success"].isna().all().item()
        shown = table.drop(columns=hidden).rename(columns={"low": "95% from", "high": "to"})
        print(shown.to_string(index=False, na_rep="-", float_format="{:.4g}".format))
        if not table["enough_seeds"].all():
            print("There are too few seeds to conclude anything.")
    for file in filter(None, (output, keys.get("figures"))):
        print(f"Wrote {file}")


def _imported(name: str) -> Any:
    """A public function. What its import makes is frozen, so that the exit need not scan it."""
    with paused_gc(freeze=True):
        return getattr(lit_rl, name)


def _only(configs: Sequence[str]) -> str:
    if len(configs) > 1:
        raise InputError("sweep and tune take one --config")
    return configs[0] if configs else "auto"


def _overrides(others: list[str], for_several: str) -> dict[str, str]:
    overrides, words = {}, iter(others)
    for word in words:
        key, equals, value = word.partition("=")
        if not key.startswith("--"):
            raise InputError(f"{word} has no key. To try several values, {for_several}")
        overrides["data.env" if key == "--env" else key[2:]] = value if equals else next(words, "")
    return overrides


def mapping(text: str) -> dict[str, Any]:
    try:
        return dict(parse_yaml(text.encode()).items())
    except (yaml.YAMLError, AttributeError):
        raise argparse.ArgumentTypeError("give keys and values, such as '{width: 20}'") from None


def baseline(text: str) -> Any:
    try:
        return parse_yaml(text.encode())
    except yaml.YAMLError:
        raise argparse.ArgumentTypeError("give a number, or '{rule: 12.5}'") from None


def _value(text: str) -> Any:
    """Parse a grid value, so that `1e-3` here and 0.001 from Python name the same run folder."""
    try:
        value = parse_yaml(text.encode())
    except yaml.YAMLError:
        raise InputError(
            f"--grid: can't read {text}. Put spaces between values, and none inside: [32] [64,64]"
        ) from None
    return value if isinstance(value, int | float | list) else text
