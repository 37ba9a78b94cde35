"""The `lit-rl` command. It loads torch only once a command needs it, so that help is quick."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module
from typing import Any

import yaml

from lit_rl.errors import InputError, RunError
from lit_rl.launcher import end_with_launcher, launch_rank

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
                         for DQN: buffer_size, batch_size, learning_starts, epsilon_end
  --trainer.devices N    also accelerator, num_nodes, strategy, precision, logger, callbacks

`--print_config` shows every key with its value, and `--model.help lit_rl.PPO` explains the model's.
"""


def main(argv: Sequence[str] | None = None) -> None:
    argv = list(sys.argv[1:] if argv is None else argv)
    end_with_launcher()
    sys.path.append(os.getcwd())  # for the user's own envs, wrappers and classes
    try:
        if argv[:1] in (["fit"], ["check"]) and argv[1:] and not {"-h", "--help"} & set(argv):
            getattr(import_module(f"lit_rl.cli.{argv[0]}"), argv[0])(argv[1:])
        else:
            _evaluate(_parser().parse_args(argv))
    except (InputError, RunError) as error:
        where = f" on rank {launch_rank()}" if launch_rank() else ""
        print(f"error{where}: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Reinforcement learning on Gymnasium envs.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, purpose in (
        ("fit", "train a policy"),
        ("check", "try a config's env, without training"),
    ):
        command = commands.add_parser(
            name,
            help=purpose,
            usage="%(prog)s --config FILE [--key=value ...]",
            epilog=_FIT_HELP,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.add_argument("--config", required=True, help="a YAML file, or a shipped one's name")
    evaluate = commands.add_parser("evaluate", help="play episodes with a trained policy")
    evaluate.add_argument("run", help="a checkpoint, or a run folder for its best one")
    evaluate.add_argument("--episodes", type=int, default=20, help="default: %(default)s")
    evaluate.add_argument("--seed", type=int, default=0, help="chooses the episodes")
    evaluate.add_argument("--max_steps", type=int, help="cap on an episode; default: the run's")
    evaluate.add_argument("--env", help="replaces the recorded env")
    evaluate.add_argument("--env_kwargs", type=_mapping, help="such as '{width: 20}'")
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def _mapping(text: str) -> dict[str, Any]:
    try:
        return dict(yaml.safe_load(text).items())
    except (yaml.YAMLError, AttributeError):
        raise argparse.ArgumentTypeError("give keys and values, such as '{width: 20}'") from None


def _evaluate(options: argparse.Namespace) -> None:
    with redirect_stdout(sys.stderr):  # an env that prints must not spoil the JSON
        from lit_rl.policy.evaluation import evaluate

        result = evaluate(
            options.run,
            options.episodes,
            options.seed,
            env=options.env,
            env_kwargs=options.env_kwargs,
            max_steps=options.max_steps,
        )
    if options.json:
        print(json.dumps(result))
        return
    returns, lengths = result["returns"], result["lengths"]
    print(
        f"Return over {len(returns)} episodes: {result['return_mean']:,.2f} "
        f"± {result['return_std']:,.2f} (from {min(returns):,.2f} to {max(returns):,.2f})\n"
        f"Mean length: {sum(lengths) / len(lengths):,.1f}"
    )
    for key, mean in result["info"].items():
        print(f"Mean final {key}: {mean:.4g}")
