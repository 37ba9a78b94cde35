"""PPO on Walker2d with and without its mirror symmetry. Finished runs in the folder are reused."""

import argparse
from pathlib import Path

import numpy as np

import lit_rl

_LEGS = [0, 1, 5, 6, 7, 2, 3, 4, 8, 9, 10, 14, 15, 16, 11, 12, 13]


def swap_legs(observation: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return observation[:, _LEGS], action[:, [3, 4, 5, 0, 1, 2]]


def lopsidedness(policy: lit_rl.Policy) -> float:
    """The mean gap between an action's mirror image and the action for the mirrored observation."""
    seen = policy.examples["observation"].numpy()
    mirrored, actions = swap_legs(seen, policy.act_batch(seen))
    return float(np.abs(policy.act_batch(mirrored) - actions).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[11, 12, 13])
    parser.add_argument("--folder", type=Path, default=Path("runs/symmetry"))
    options = parser.parse_args()
    for seed in options.seeds:
        for name, mirror in {"plain": None, "mirror": "benchmarks.symmetry:swap_legs"}.items():
            run = lit_rl.train(
                "ppo_mujoco",
                env="Walker2d-v5",
                model={"mirror": mirror},
                seed_everything=seed,
                run_dir=options.folder / f"{name}-{seed}",
                eval_every=0,
                threads=1,
            )
            score = lit_rl.evaluate(run.last_checkpoint)["return_mean"]
            gap, last = lopsidedness(lit_rl.load(run.last_checkpoint)), run.metrics()[-1]
            print(f"| {seed} | {name} | {score:,.0f} | {gap:.2f} | {last['elapsed_s'] / 60:.1f} |")


if __name__ == "__main__":
    main()
