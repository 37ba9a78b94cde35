"""Train the examples in the guides as they are written, and check what a user would do next."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import onnxruntime
import torch
from lightning import Callback

import lit_rl
from lit_rl.utils.processes.launcher import child_environment

DOCS = Path(__file__).parents[1] / "docs"
EXAMPLES = ("residual_ppo", "residual_sac", "td3")
_ACT = (
    "import json, sys, lit_rl; policy = lit_rl.load(sys.argv[1]); "
    "print(json.dumps([policy.act(x).tolist() for x in json.load(sys.stdin)]))"
)


def write_examples(folder: Path) -> None:
    """Save each block of code that opens with its file's name."""
    for page in DOCS.glob("*.md"):
        for code, name in re.findall(r"```\w+\n(# (\w+\.\w+)\n.+?)```", page.read_text(), re.S):
            (folder / name).write_text(code)


def largest_gaps(run: lit_rl.Run) -> tuple[float, float]:
    """How far the actions in a new process, and those of the ONNX file, are from those here."""
    space = gym.make("Pendulum-v1").observation_space
    space.seed(0)
    observations = np.stack([space.sample() for _ in range(50)])
    policy = lit_rl.load(run)
    actions = np.stack([policy.act(observation) for observation in observations])
    printed = subprocess.check_output(
        [sys.executable, "-c", _ACT, str(run.dir)],
        input=json.dumps(observations.tolist()).encode(),
        env=child_environment(),
    )
    session = onnxruntime.InferenceSession(lit_rl.export(run, run.dir.with_suffix(".onnx")))
    (exported,) = session.run(None, {"observation": observations})
    return abs(json.loads(printed) - actions).max(), abs(exported - actions).max()


class _StopHalfWay(Callback):
    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        trainer.should_stop = module.env_steps >= trainer.total_steps // 2


def resumes_exactly(unbroken: lit_rl.Run) -> bool:
    """Whether the same run, stopped half-way and started again, ends with the same weights."""
    config, folder = unbroken.config_file, f"{unbroken.dir}-resumed"
    lit_rl.train(config, run_dir=folder, trainer={"callbacks": [_StopHalfWay()]})
    resumed = lit_rl.train(config, run_dir=folder)
    ours, theirs = (lit_rl.load(x.last_checkpoint).parameters() for x in (resumed, unbroken))
    return all(map(torch.equal, ours, theirs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", nargs="+", choices=EXAMPLES, default=EXAMPLES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    options = parser.parse_args()
    print("| Example | Seed | Return | Exact resume | Gap, new process | Gap, ONNX |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_examples(Path(folder))
        sys.path.append(folder)
        for name in options.examples:
            for seed in options.seeds:
                keys = {"seed_everything": seed, "threads": 1}
                run = lit_rl.train(f"{name}.yaml", run_dir=f"{name}-{seed}", **keys)
                score = lit_rl.evaluate(run.last_checkpoint, episodes=100)["return_mean"]
                is_first = seed == options.seeds[0]
                exact = resumes_exactly(run) if is_first else "not run"
                gaps = " | ".join(f"{gap:.1g}" for gap in largest_gaps(run))
                print(f"| {name} | {seed} | {score:.0f} | {exact} | {gaps} |", flush=True)


if __name__ == "__main__":
    main()
