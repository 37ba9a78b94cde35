"""Train agents on a GPU, with a stop and a resume half way. Then score and export each policy."""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from lightning import Callback

import lit_rl
from benchmarks import batched_learning

_HOVER_PPO, _HOVER_SAC = (batched_learning.CASES[name] for name in ("hover-ppo", "hover-sac"))
_BREAKOUT = {"config": "dqn_minatar", "total_steps": 200_000, "model": {}}
_PENDULUM = {
    "config": "sac_mujoco",
    "total_steps": 8000,
    "data": {"env": "Pendulum-v1"},
    "model": {"learning_starts": 1000},
}
CASES: dict[str, tuple[dict[str, Any], Any, str]] = {
    "hover-ppo-eager": (_HOVER_PPO, False, "32-true"),
    "hover-ppo-compiled": (_HOVER_PPO, True, "32-true"),
    "hover-ppo-graphs": (_HOVER_PPO, "cuda_graphs", "32-true"),
    "hover-ppo-graphs-bf16": (_HOVER_PPO, "cuda_graphs", "bf16-mixed"),
    "hover-ppo-graphs-fp16": (_HOVER_PPO, "cuda_graphs", "16-mixed"),
    "hover-sac-graphs": (_HOVER_SAC, "cuda_graphs", "32-true"),
    "pendulum-sac": (_PENDULUM, "auto", "32-true"),
    "breakout-dqn": (_BREAKOUT, "auto", "32-true"),
    "breakout-dqn-graphs": (_BREAKOUT, "cuda_graphs", "32-true"),
}


class StopHalfWay(Callback):
    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        trainer.should_stop = 2 * pl_module.env_steps >= trainer.total_steps


def export_error(run: lit_rl.Run) -> float:
    """The largest difference between the actions of the policy and of its ONNX file."""
    policy = lit_rl.load(run)
    session = onnxruntime.InferenceSession(lit_rl.export(run.dir, run.dir / "policy.onnx"))
    (name,), errors = (x.name for x in session.get_inputs()), []
    for _ in range(100):
        seen = policy.observation_space.sample()
        part = seen["policy"] if isinstance(seen, dict) else seen
        errors.append(np.abs(session.run(None, {name: part[None]})[0][0] - policy.act(seen)).max())
    return float(max(errors))


def learn(name: str, seed: int, device: str) -> str:
    case, mode, precision = CASES[name]
    trainer = {"accelerator": device, "precision": precision, "enable_progress_bar": False}
    with tempfile.TemporaryDirectory() as folder:
        keys: dict[str, Any] = case | {"seed_everything": seed, "eval_every": 0, "threads": 1}
        keys |= {"model": case["model"] | {"compile": mode}, "run_dir": Path(folder, "run")}
        lit_rl.train(**keys, trainer=trainer | {"callbacks": [StopHalfWay()]})
        run = lit_rl.train(**keys, trainer=trainer)
        rows = [row for row in run.metrics() if "return_mean" in row]
        score = lit_rl.evaluate(run.last_checkpoint, 256)["return_mean"]
        cells = f"{rows[-1]['env_steps']:,.0f} | {rows[0]['return_mean']:.1f} | {score:.1f}"
        return f"| {name} | {seed} | {cells} | {export_error(run):.0e} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    options = parser.parse_args()
    print(torch.cuda.get_device_name() if options.device == "cuda" else "The CPU")
    print("\n| Case | Seed | Steps | First training return | Score | Export's error |")
    print("|---|---|---|---|---|---|")
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        jobs = [(name, seed) for name in options.cases for seed in options.seeds]
        runs = [pool.submit(learn, *job, options.device) for job in jobs]
        for job, run in zip(jobs, runs, strict=True):
            error = run.exception()
            print(f"{job} failed: {error!r}" if error else run.result(), flush=True)
    for run in runs:
        run.result()


if __name__ == "__main__":
    main()
