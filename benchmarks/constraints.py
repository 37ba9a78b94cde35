"""Scores with and without a limit on a cost. Finished runs in the folder are reused."""

import argparse
from pathlib import Path
from typing import NamedTuple

import lit_rl


class Case(NamedTuple):
    config: str
    env: str
    wrapper: str
    steps: int
    limit: float


CASES = {
    "cheetah": Case("ppo_mujoco", "HalfCheetah-v5", "benchmarks.costs.SpeedLimit", 1_000_000, 25),
    "pendulum": Case("sac_default", "Pendulum-v1", "benchmarks.costs.TorqueCost", 30_000, 45),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[11, 12, 13])
    parser.add_argument("--folder", type=Path, default=Path("runs/constraints"))
    options = parser.parse_args()
    for name in options.cases:
        case = CASES[name]
        for seed, limits in ((x, y) for x in options.seeds for y in ({"cost": case.limit}, {})):
            run = lit_rl.train(
                case.config,
                data={"env": case.env, "wrappers": [case.wrapper]},
                model={"constraints": limits},
                trainer={"enable_progress_bar": False},
                total_steps=case.steps,
                seed_everything=seed,
                run_dir=options.folder / f"{name}-{seed}-{'limited' if limits else 'free'}",
                eval_every=0,
                threads=1,
            )
            score = lit_rl.evaluate(run.last_checkpoint, 50, wrappers=[case.wrapper])
            print(
                f"| {name} | {seed} | {limits.get('cost', 'none')} | {score['return_mean']:,.0f} "
                f"| {score['info_sum']['cost']:.1f} | {run.metrics()[-1]['info_sum/cost']:.1f} |"
            )


if __name__ == "__main__":
    main()
