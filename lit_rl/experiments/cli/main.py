"""The `lit-rl` command. It loads torch only once a command needs it, so that help is quick."""

import argparse
import os
import sys
import time
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from lit_rl.experiments.cli import commands
from lit_rl.utils.errors import InputError, RunError
from lit_rl.utils.garbage_collection import paused_gc
from lit_rl.utils.notices import launch_rank
from lit_rl.utils.processes.launcher import end_with_launcher

_PLAYING = "--episodes --seed --max_steps --env --env_kwargs --env_attrs"
_COMMANDS = {
    "fit": ("train a policy", "--config"),
    "check": ("try a config's env, without training", "--config"),
    "evaluate": (
        "play episodes with a trained policy, or a function",
        f"player {_PLAYING} --scenarios --json --video --trace --against --frozen",
    ),
    "compare": (
        "set players against the first, on the same cases",
        f"players {_PLAYING} --scenarios --limits --json --output --trace",
    ),
    "export": (
        "write a policy as one ONNX, torch.export or C file",
        "run --output --float32 --group",
    ),
    "record": (
        "write played episodes as a Minari dataset",
        f"player --dataset {_PLAYING} --sample",
    ),
    "sweep": (
        "train several settings on several seeds",
        "--config --run_dir --seeds --grid --jobs --vary_task",
    ),
    "tune": (
        "search for better settings",
        "--config --run_dir --trials --minutes --space --objective --direction --sampler --prune "
        "--finalists --test_seeds --jobs --storage --vary_task",
    ),
    "report": (
        "compare runs in one HTML file",
        "runs --output --labels --baseline --figures --watch",
    ),
}
_TEXT: dict[str, Any] = {}
_COUNT, _MAPPING, _SWITCH = {"type": int}, {"type": commands.mapping}, {"action": "store_true"}
# A flag that is left out gets the default of the command's function.
_FLAGS: dict[str, tuple[dict[str, Any], str]] = {
    "run": (_TEXT, "a checkpoint, or a run folder for its best one"),
    "runs": ({"nargs": "+"}, "run folders, or folders that hold them"),
    "player": (_TEXT, "a run or checkpoint; or, with --env, module:function or random"),
    "players": ({"nargs": "+"}, "runs, checkpoints, module:function or random"),
    "--config": ({"action": "append"}, "a YAML file, or a shipped one's name; default: auto"),
    "--episodes": (_COUNT, "default: 20"),
    "--seed": (_COUNT, "chooses the episodes"),
    "--max_steps": (_COUNT, "cap on an episode; default: the run's, or at least 30,000"),
    "--env": (_TEXT, "replaces a run's recorded env"),
    "--env_kwargs": (_MAPPING, "such as '{width: 20}'"),
    "--env_attrs": (_MAPPING, "replace a curriculum's: '{wind: 2}', or '{}'"),
    "--scenarios": (_TEXT, "a YAML or JSON list of cases, to play once each"),
    "--limits": (_MAPPING, "on sums of info, such as '{cost: 25}'; default: the runs' own"),
    "compare --output": (_TEXT, "an .html file for the page"),
    "--trace": (_TEXT, "a .csv or .parquet file for every step"),
    "--json": (_SWITCH, "print the result as JSON"),
    "--video": (_TEXT, "an .mp4 or .gif file for the first episode"),
    "--against": (_TEXT, "with many agents: a run, random, or module:function"),
    "--frozen": (_MAPPING, "such as '{red: module:function}'"),
    "export --output": (_TEXT, ".onnx, .pt2 or .h; default: policy.onnx"),
    "--float32": (_SWITCH, "use no float64 in the file"),
    "--group": (_TEXT, "with many agents, whose policy to write"),
    "--dataset": ({"required": True}, "an id, such as robot/expert-v0"),
    "--sample": (_SWITCH, "a run explores as in training"),
    "sweep --run_dir": ({"required": True}, "a sweep in this folder is resumed"),
    "--seeds": ({"nargs": "+", "type": int}, "default: 1 2 3"),
    "--grid": (
        {"nargs": "+", "action": "append", "metavar": ("KEY", "VALUE")},
        "values to try, such as: --grid model.lr 1e-3 3e-4",
    ),
    "--jobs": (_COUNT, "runs at a time; default: one for each core"),
    "--vary_task": (_SWITCH, "let the settings change the task on which runs are scored"),
    "tune --run_dir": ({"required": True}, "gets best.yaml; a study in it is resumed, or joined"),
    "--trials": (_COUNT, "default: 50, or no limit with --minutes"),
    "--minutes": ({"type": float}, "the most time, the final test included"),
    "--space": (_TEXT, "a YAML file with a range for each key; default: one for the algorithm"),
    "--objective": (_TEXT, "a column of metrics.csv; default: the evaluation return"),
    "--direction": (_TEXT, "maximize or minimize; default: minimize for a loss or an error"),
    "--sampler": (_TEXT, "tpe or random; default: tpe"),
    "--prune": (_SWITCH, "stop trials that are behind the median"),
    "--finalists": (_COUNT, "best trials, which get more seeds; default: 3"),
    "--test_seeds": (_COUNT, "new seeds, to test the winner on; default: 5"),
    "--storage": (_TEXT, "a database's URL, for workers that share no folder"),
    "report --output": (_TEXT, "default: report.html"),
    "--labels": ({"nargs": "+"}, "a name for each folder"),
    "--baseline": ({"type": commands.baseline}, "a return to draw as a line, or '{rule: 12.5}'"),
    "--figures": (_TEXT, "a folder for each plot as PDF and SVG"),
    "--watch": (_SWITCH, "keep it up to date, until Ctrl-C"),
}
_FIT_HELP = """\
common keys (each is also a key of the config file):
  --env ID               a Gymnasium id, or module:Name; short for --data.env
  --minutes M            budget in wall time, from launch to the last evaluation
  --total_steps N        budget in env steps, summed over ranks
  --seed_everything N    the one seed
  --run_dir DIR          default: a new runs/<config>-<time>; a run in DIR is resumed
  --init_from RUN        start a new run from these weights
  --eval_every N         evaluation interval in env steps; 0 turns it off
  --eval_episodes N      episodes in each evaluation
  --data.num_envs N      copies of the env on each rank
  --data.env_kwargs.KEY VALUE
  --model.lr X           also gamma, hidden_sizes, rollout_steps, minibatch_size, epochs;
                         for DQN, SAC and TD7: buffer_size, batch_size, learning_starts
  --trainer.devices N    also accelerator, num_nodes, strategy, precision, logger, callbacks

`--print_config` shows every key with its value, and `--model.help lit_rl.PPO` explains the model's.
"""
_EPILOGS = {
    "fit": _FIT_HELP,
    "check": _FIT_HELP,
    "sweep": "Any other --key=value goes to every run, as it would to fit.",
    "tune": "Any other --key=value goes to every run, as it would to fit, and is not searched.",
}


def main(argv: Sequence[str] | None = None) -> None:
    end_with_launcher()
    sys.path.append(os.getcwd())  # for the user's own envs, wrappers and classes
    try:
        _run(list(sys.argv[1:] if argv is None else argv))
    except (InputError, RunError) as error:
        where = f" on rank {launch_rank()}" if launch_rank() else ""
        print(f"error{where}: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)


def _run(argv: list[str]) -> None:
    if argv[:1] in (["fit"], ["check"]) and argv[1:] and not {"-h", "--help"} & set(argv):
        launched_at = time.monotonic()
        with paused_gc(freeze=True):
            module = import_module(f"lit_rl.experiments.cli.{argv[0]}")
        module.fit(argv[1:], launched_at) if argv[0] == "fit" else module.check(argv[1:])
        return
    options, others = _parser().parse_known_args(argv)
    name = vars(options).pop("command")
    if name in ("fit", "check"):
        raise InputError(f"Give an env or a config, as in: {name} --env CartPole-v1")
    if name in ("sweep", "tune"):
        options.others = others
    elif others:
        raise InputError(f"{name} does not take {others[0]}. See {name} --help.")
    getattr(commands, name)(**vars(options))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Reinforcement learning on Gymnasium envs.")
    choices = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (purpose, flags) in _COMMANDS.items():
        command = choices.add_parser(
            name,
            help=purpose,
            epilog=_EPILOGS.get(name),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=name not in _EPILOGS,  # or a config key might be taken for a flag
        )
        for flag in flags.split():
            kind, explanation = _FLAGS.get(f"{name} {flag}") or _FLAGS[flag]
            command.add_argument(flag, help=explanation, **kind)
    return parser
