"""The `lit-rl` command. It loads torch only once a command needs it, so that help is quick."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from lit_rl.experiments.cli import commands
from lit_rl.utils.errors import InputError, RunError
from lit_rl.utils.garbage_collection import paused_gc
from lit_rl.utils.notices import launch_rank
from lit_rl.utils.processes.launcher import end_with_launcher

_CONFIG_HELP = "a YAML file, or a shipped one's name"
_RUN_HELP = "a checkpoint, or a run folder for its best one"
_VARY_HELP = "let the settings change the task on which runs are scored"
_FIT_HELP = """\
common keys (each is also a key of the config file):
  --total_steps N        budget in env steps, summed over ranks
  --seed_everything N    the one seed
  --run_dir DIR          default: a new runs/<config>-<time>; a run in DIR is resumed
  --init_from RUN        start a new run from these weights
  --eval_every N         evaluation cadence in env steps; 0 turns it off
  --eval_episodes N      episodes in each evaluation
  --data.env ID          a Gymnasium id, or module:Id
  --data.num_envs N      copies of the env on each rank
  --data.env_kwargs.KEY VALUE
  --model.lr X           also gamma, hidden_sizes, rollout_steps, minibatch_size, epochs;
                         for DQN, SAC and TD7: buffer_size, batch_size, learning_starts
  --trainer.devices N    also accelerator, num_nodes, strategy, precision, logger, callbacks

`--print_config` shows every key with its value, and `--model.help lit_rl.PPO` explains the model's.
"""


def main(argv: Sequence[str] | None = None) -> None:
    argv = list(sys.argv[1:] if argv is None else argv)
    end_with_launcher()
    sys.path.append(os.getcwd())  # for the user's own envs, wrappers and classes
    try:
        if argv[:1] in (["fit"], ["check"]) and argv[1:] and not {"-h", "--help"} & set(argv):
            _load_command(argv[0])(argv[1:])
        elif argv[:1] == ["_worker"]:  # started by `tune` and `sweep`
            _load_command("worker")(argv[1:])
        else:
            options, others = _parser().parse_known_args(argv)
            if options.command in (commands.sweep, commands.tune):
                options.others = others
            elif others:
                raise InputError(f"{argv[0]} does not take {others[0]}. See {argv[0]} --help.")
            options.command(options)
    except (InputError, RunError) as error:
        where = f" on rank {launch_rank()}" if launch_rank() else ""
        print(f"error{where}: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)


def _load_command(name: str) -> Callable[[Sequence[str]], None]:
    with paused_gc(freeze=True):
        return getattr(import_module(f"lit_rl.experiments.cli.{name}"), name)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Reinforcement learning on Gymnasium envs.")
    choices = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, purpose in (
        ("fit", "train a policy"),
        ("check", "try a config's env, without training"),
    ):
        command = choices.add_parser(
            name,
            help=purpose,
            usage="%(prog)s --config FILE [--key=value ...]",
            epilog=_FIT_HELP,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.add_argument("--config", required=True, help=_CONFIG_HELP)

    evaluate = choices.add_parser("evaluate", help="play episodes with a trained policy")
    evaluate.set_defaults(command=commands.evaluate)
    evaluate.add_argument("run", help=_RUN_HELP)
    evaluate.add_argument("--episodes", type=int, default=20, help="default: %(default)s")
    evaluate.add_argument("--seed", type=int, default=0, help="chooses the episodes")
    evaluate.add_argument("--max_steps", type=int, help="cap on an episode; default: the run's")
    evaluate.add_argument("--env", help="replaces the recorded env")
    evaluate.add_argument("--env_kwargs", type=commands.mapping, help="such as '{width: 20}'")
    evaluate.add_argument(
        "--env_attrs", type=commands.mapping, help="replace a curriculum's: '{wind: 2}', or '{}'"
    )
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")
    evaluate.add_argument("--video", help="an .mp4 or .gif file for the first episode")
    evaluate.add_argument("--against", help="with many agents: a run, random, or module:function")
    evaluate.add_argument(
        "--frozen", type=commands.mapping, help="such as '{red: module:function}'"
    )

    export = choices.add_parser("export", help="write a policy as one ONNX or torch.export file")
    export.set_defaults(command=commands.export)
    export.add_argument("run", help=_RUN_HELP)
    export.add_argument(
        "--output", default="policy.onnx", help=".onnx or .pt2; default: %(default)s"
    )
    export.add_argument("--float32", action="store_true", help="use no float64 in the file")
    export.add_argument("--group", help="with many agents, whose policy to write")

    record = choices.add_parser("record", help="write played episodes as a Minari dataset")
    record.set_defaults(command=commands.record)
    record.add_argument(
        "player", help="a run or checkpoint; or, with --env, module:function or random"
    )
    record.add_argument("--dataset", required=True, help="an id, such as robot/expert-v0")
    record.add_argument("--episodes", type=int, default=20, help="default: %(default)s")
    record.add_argument("--seed", type=int, default=0, help="chooses the episodes")
    record.add_argument("--max_steps", type=int, help="cap on an episode; default: 30,000 or more")
    record.add_argument("--env", help="for a run, replaces the recorded env")
    record.add_argument("--env_kwargs", type=commands.mapping, help="such as '{width: 20}'")
    record.add_argument("--env_attrs", type=commands.mapping, help="as for evaluate")
    record.add_argument("--sample", action="store_true", help="a run explores as in training")

    sweep = choices.add_parser(
        "sweep",
        help="train several settings on several seeds",
        epilog="Any other --key=value goes to every run, as it would to fit.",
        allow_abbrev=False,
    )
    sweep.set_defaults(command=commands.sweep)
    sweep.add_argument("--config", required=True, action="append", help=_CONFIG_HELP)
    sweep.add_argument("--run_dir", required=True, help="a sweep in this folder is resumed")
    sweep.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], help="default: 1 2 3")
    sweep.add_argument(
        "--grid",
        nargs="+",
        action="append",
        default=[],
        metavar=("KEY", "VALUE"),
        help="values to try, such as: --grid model.lr 1e-3 3e-4",
    )
    sweep.add_argument("--jobs", type=int, help="runs at a time; default: one for each core")
    sweep.add_argument("--vary_task", action="store_true", help=_VARY_HELP)

    _add_tune(choices)

    report = choices.add_parser("report", help="compare runs in one HTML file")
    report.set_defaults(command=commands.report)
    report.add_argument("runs", nargs="+", help="run folders, or folders that hold them")
    report.add_argument("--output", default="report.html", help="default: %(default)s")
    report.add_argument("--watch", action="store_true", help="keep it up to date, until Ctrl-C")
    return parser


def _add_tune(choices: Any) -> None:
    tune = choices.add_parser(
        "tune",
        help="search for better settings",
        epilog="Any other --key=value goes to every run, as it would to fit, and is not searched.",
        allow_abbrev=False,
    )
    tune.set_defaults(command=commands.tune)
    add, usual = tune.add_argument, "; default: %(default)s"
    add("--config", required=True, action="append", help=_CONFIG_HELP)
    add("--run_dir", required=True, help="gets best.yaml; a study in it is resumed, or joined")
    add("--trials", type=int, help="default: 50, or no limit with --minutes")
    add("--minutes", type=float, help="the most time, the final test included")
    add("--space", help="a YAML file with a range for each key; default: one for the algorithm")
    add("--objective", help="a column of metrics.csv; default: the evaluation return")
    add("--direction", help="maximize or minimize; default: minimize for a loss or an error")
    add("--sampler", default="tpe", help=f"tpe or random{usual}")
    add("--prune", action="store_true", help="stop trials that are behind the median")
    add("--finalists", type=int, default=3, help=f"best trials, which get more seeds{usual}")
    add("--test_seeds", type=int, default=5, help=f"new seeds, to test the winner on{usual}")
    add("--jobs", type=int, help="runs at a time; default: one for each core")
    add("--storage", help="a database's URL, for workers that share no folder")
    add("--vary_task", action="store_true", help=_VARY_HELP)
