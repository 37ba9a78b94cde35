"""A student on the randomised hopper's sensors, beside its teacher and other ways to get one.

Each of those has the student's network and its wall time. Finished runs in the folder are reused.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import lit_rl

ENV = "lit_rl.tasks:SensorHopper-v0"
PLAYERS = ("student", "clone", "direct", "improved", "joints")


class Trials:
    """Each public method gives a finished run."""

    def __init__(self, folder: Path, seed: int) -> None:
        self.folder, self.seed = folder, seed

    def teacher(self) -> lit_rl.Run:
        return self._train("teacher", "ppo_mujoco", data={"ignore_keys": ["imu", "joints"]})

    def student(self) -> lit_rl.Run:
        return self._train("student", "distill_default", model={"teacher": self.teacher().dir})

    def joints(self) -> lit_rl.Run:
        """A student without the torso's pitch."""
        keys = {"model": {"teacher": self.teacher().dir}, "data": {"ignore_keys": ["imu"]}}
        return self._train("joints", "distill_default", **keys)

    def improved(self) -> lit_rl.Run:
        keys = {"init_from": self.student().dir, "model": {"lr": 1e-4}}
        return self._train("improved", "auto", total_steps=750_000, **keys)

    def clone(self) -> lit_rl.Run:
        teacher, dataset = lit_rl.load(self.teacher()), f"hopper-{self.seed}-v0"
        if not (self.folder / dataset).exists():
            lit_rl.record(lambda x: teacher.act(x), dataset, 100, self.seed, env=ENV)
        return self._train("clone", "bc_default", data={"dataset": dataset}, **self._as_student())

    def direct(self) -> lit_rl.Run:
        """PPO on the student's view, with a critic that reads the state too."""
        return self._train("direct", "ppo_mujoco", **self._as_student())

    def _as_student(self) -> dict[str, Any]:
        model = (student := self.student()).config()["model"]["init_args"]
        network = {x: model["network"][x] for x in ("activation", "memory", "sequence_length")}
        network["critic_only"] = ["state"]
        model = {"hidden_sizes": model["hidden_sizes"], "network": network}
        return {"model": model, "minutes": minutes_of(student), "total_steps": None}

    def _train(self, name: str, config: str, data: Any = None, **keys: Any) -> lit_rl.Run:
        keys |= {"seed_everything": self.seed, "eval_every": 0, "threads": 1}
        folder = self.folder / f"{name}-{self.seed}"
        return lit_rl.train(config, data={"env": ENV, **(data or {})}, run_dir=folder, **keys)


def minutes_of(run: lit_rl.Run) -> float:
    return run.metrics()[-1]["elapsed_s"] / 60


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--players", nargs="*", choices=PLAYERS, default=PLAYERS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[11, 12, 13])
    parser.add_argument("--folder", type=Path, default=Path("runs/distillation"))
    options = parser.parse_args()
    os.environ["MINARI_DATASETS_PATH"] = str(options.folder)
    for seed in options.seeds:
        for name in ("teacher", *options.players):
            run = getattr(Trials(options.folder, seed), name)()
            score = lit_rl.evaluate(run.last_checkpoint, 100)
            error, steps = score["return_std"] / 10, run.metrics()[-1]["env_steps"]
            print(
                f"| {seed} | {name} | {score['return_mean']:,.0f} ± {error:.0f} | {steps:,.0f} | "
                f"{minutes_of(run):.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
