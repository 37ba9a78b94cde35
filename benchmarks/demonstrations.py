"""Learn from demonstrations and from goals, and print each score beside what it must beat.

Finished runs and datasets in the folder are reused.
"""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import minari
import numpy as np

import lit_rl
from benchmarks.processes import FIT, finish, start

CHEETAH, CAR = "HalfCheetah-v5", "MountainCarContinuous-v0"
AS_MUJOCO = "--model.normalize.clip=5", "--model.normalize.min_std=0.1"


def pump(observation: np.ndarray) -> np.ndarray:
    """MountainCar: pushes the way that the car is moving."""
    return np.array([np.copysign(1, observation[1])], np.float32)


class Trials:
    """Each public method is a case, and yields the rows of its table."""

    def __init__(self, folder: Path, seed: int) -> None:
        self.folder, self.seed = folder, seed

    def cloning(self) -> Iterator[str]:
        teacher = self._train("teacher", "ppo_mujoco")
        yield _row(teacher)
        dataset = self._record(teacher.last_checkpoint, "expert", 50)
        clone = self._train("clone", "bc_default", dataset, f"--data.env={CHEETAH}", *AS_MUJOCO)
        yield _row(clone)
        flags = "--model.lr=1e-4", "--model.target_kl=0.02", "--eval_every=20000"
        tuned = self._train("fine-tuned", "ppo_mujoco", f"--init_from={clone.dir}", *flags)
        scores = [x["eval_return_mean"] for x in tuned.metrics() if "eval_return_mean" in x]
        yield _row(tuned, note=f"lowest of {len(scores)} evaluations {min(scores):,.0f}")

    def offline(self) -> Iterator[str]:
        half = self._train("half-trained", "ppo_mujoco", "--total_steps=150000")
        dataset = self._record(half.last_checkpoint, "noisy", 100, sample=True)
        episodes = minari.load_dataset(dataset.partition("=")[2])
        yield _row(half, note=f"its noisy data {fmean(x.rewards.sum() for x in episodes):,.0f}")
        yield _row(self._train("noisy-clone", "bc_default", dataset, f"--data.env={CHEETAH}"))
        yield _row(self._train("offline-td7", "td7_offline", dataset, f"--data.env={CHEETAH}"))

    def car(self) -> Iterator[str]:
        dataset = self._record(pump, "script", 10, env=CAR).replace("dataset", "demonstrations")
        flags = f"--data.env={CAR}", "--total_steps=20000", "--model.hidden_sizes=[64, 64]"
        yield _row(self._train("car", "sac_mujoco", dataset, *flags))
        yield _row(self._train("car-without", "sac_mujoco", *flags))

    def bits(self) -> Iterator[str]:
        return self._with_and_without_hindsight("bits", "dqn_goals")

    def maze(self) -> Iterator[str]:
        return self._with_and_without_hindsight("maze", "sac_goals")

    def _with_and_without_hindsight(self, name: str, config: str) -> Iterator[str]:
        yield _row(self._train(name, config), 200)
        yield _row(self._train(f"{name}-without", config, "--model.replay.hindsight=false"), 200)

    def _train(self, name: str, config: str, *flags: str) -> lit_rl.Run:
        folder = self.folder / f"{name}-{self.seed}"
        keys = f"--config={config}", f"--seed_everything={self.seed}", "--eval_every=0"
        finish(start([*FIT, *keys, *flags, "--threads=1", "--run_dir=run"], folder), folder)
        return lit_rl.Run(folder / "run")

    def _record(self, player: Any, name: str, episodes: int, **keywords: Any) -> str:
        """Returns the flag that learns from it."""
        dataset = f"{name}-{self.seed}-v0"
        if dataset not in minari.list_local_datasets():
            lit_rl.record(player, dataset, episodes, self.seed, **keywords)
        return f"--data.dataset={dataset}"


def _row(run: lit_rl.Run, episodes: int = 20, note: str = "") -> str:
    result = lit_rl.evaluate(run.last_checkpoint, episodes, wrappers=[])  # the env as it comes
    if "success" in result["info"]:
        note = f"solves {result['info']['success']:.1%}"
    minutes = run.metrics()[-1]["elapsed_s"] / 60
    return f"| {run.dir.parent.name} | {result['return_mean']:,.1f} | {note} | {minutes:.1f} |"


def main() -> None:
    cases = [name for name in vars(Trials) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    parser.add_argument("--folder", type=Path, default=Path("runs/demonstrations"))
    options = parser.parse_args()
    folder = options.folder.absolute()
    os.environ["MINARI_DATASETS_PATH"] = str(folder / "datasets")
    print("| Run and seed | Score | | Minutes |\n|---|---|---|---|")
    for case in options.cases:
        for seed in options.seeds:
            for row in getattr(Trials(folder, seed), case)():
                print(row, flush=True)


if __name__ == "__main__":
    main()
