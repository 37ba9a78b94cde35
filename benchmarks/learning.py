"""Train a shipped config on several envs and seeds; print the scores and draw the curves.

Further arguments go to `fit`. Finished runs in the folder are reused.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure

import lit_rl
from benchmarks.processes import FIT, finish, start
from lit_rl.envs.recipe import EnvRecipe
from lit_rl.policy.playing import MAX_EPISODE_STEPS
from lit_rl.utils.processes.cores import own_cores

MUJOCO = ["HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Ant-v5", "Humanoid-v5"]


def trivial_score(env_id: str, episodes: int) -> float:
    """The best of random legal play and constant actions: zero for a Box, each of a Discrete."""
    env = EnvRecipe(env_id).make()
    space = env.action_space
    space.seed(0)
    if isinstance(space, gym.spaces.Discrete):
        constants: list = [space.start + index for index in range(space.n)]
    else:
        constants = [np.zeros_like(space.sample())] * isinstance(space, gym.spaces.Box)

    def play(constant: object, seed: int) -> float:
        _, info = env.reset(seed=seed)
        total = 0.0
        for _ in range(MAX_EPISODE_STEPS):
            action = space.sample(info.get("action_mask")) if constant is None else constant
            _, reward, *ends, info = env.step(action)
            total += float(reward)
            if any(ends):
                break
        return total

    policies = [None, *constants]
    return max(fmean(play(policy, seed) for seed in range(episodes)) for policy in policies)


def draw(runs: dict[str, dict[int, lit_rl.Run]], path: Path) -> None:
    figure = Figure(figsize=(3.2 * len(runs), 2.8), layout="constrained")
    panels = figure.subplots(1, len(runs), squeeze=False)[0]
    for axes, (env, by_seed) in zip(panels, runs.items(), strict=True):
        for seed, run in by_seed.items():
            rows = [row for row in run.metrics() if "return_mean" in row]
            steps = [row["env_steps"] / 1e6 for row in rows]
            axes.plot(steps, [row["return_mean"] for row in rows], label=f"seed {seed}")
        axes.set(title=env, xlabel="million env steps")
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("training return")
    panels[0].legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--config", default="ppo_mujoco")
    parser.add_argument("--envs", nargs="+", default=MUJOCO)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3, 4, 5])
    parser.add_argument("--episodes", type=int, default=20, help="for each score")
    parser.add_argument("--folder", type=Path, default=Path("runs/learning"))
    parser.add_argument("--jobs", type=int, default=own_cores(), help="runs at a time")
    options, extra = parser.parse_known_args()
    root = options.folder.absolute()
    runs = {
        env: {
            seed: lit_rl.Run(root / f"{env.replace('/', '-')}-{seed}" / "run")
            for seed in options.seeds
        }
        for env in options.envs
    }

    def train(env: str, seed: int) -> None:
        folder = runs[env][seed].dir
        keys = {"data.env": env, "seed_everything": seed, "run_dir": folder, "threads": 1}
        arguments = [f"--{key}={value}" for key, value in keys.items()]
        command = [*FIT, f"--config={options.config}", *arguments, *extra]
        finish(start(command, folder.parent), folder.parent)

    with ThreadPoolExecutor(options.jobs) as pool:
        for job in [pool.submit(train, env, seed) for env in runs for seed in options.seeds]:
            job.result()
    print("| Env | Score | Each seed | Training return | Trivial policy | Minutes a run |")
    print("|---|---|---|---|---|---|")
    for env, by_seed in runs.items():
        checkpoints = [run.last_checkpoint for run in by_seed.values()]
        scores = [lit_rl.evaluate(path, options.episodes)["return_mean"] for path in checkpoints]
        last_rows = [run.metrics()[-1] for run in by_seed.values()]
        print(
            f"| {env} | {fmean(scores):,.5g} | {' / '.join(f'{x:,.5g}' for x in scores)} "
            f"| {fmean(row['return_mean'] for row in last_rows):,.5g} "
            f"| {trivial_score(env, options.episodes):,.4g} "
            f"| {fmean(row['elapsed_s'] for row in last_rows) / 60:.1f} |"
        )
    draw(runs, root / "curves.png")


if __name__ == "__main__":
    main()
