"""Train the shipped configs for many agents, and print their scores beside simple players'.

Finished runs in the folder are reused.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import lit_rl
from benchmarks.processes import FIT, finish, start
from lit_rl.utils.processes.cores import own_cores

_TALKING = ["--data.env=mpe2:mpe/simple_speaker_listener-v4", "--total_steps=400000"]
CASES = {
    "spread": ["--config=ppo_multi_agent"],
    "spread-central": ["--config=ppo_multi_agent", "--data.agents.critic=state"],
    "talking": ["--config=ppo_multi_agent", *_TALKING],
    "talking-central": ["--config=ppo_multi_agent", *_TALKING, "--data.agents.critic=observations"],
    "no-message": ["--config=ppo_multi_agent", *_TALKING, "--data.agents.frozen.speaker=random"],
    "connect-four": ["--config=ppo_connect_four"],
}
_DIRECTIONS = (0, 1), (1, 0), (1, 1), (1, -1)


def win_or_block(observation: dict[str, np.ndarray], rng: np.random.Generator) -> int:
    """Connect four: takes a win, or else blocks a loss, or else plays at random."""
    board, legal = observation["observation"], np.flatnonzero(observation["action_mask"]).tolist()
    for player in (0, 1):
        for column in legal:
            row = np.flatnonzero(~board[:, column].any(1))[-1]
            if any(_line(board[..., player], row, column, *x) >= 4 for x in _DIRECTIONS):
                return int(column)
    return int(rng.choice(legal))


def _line(pieces: np.ndarray, row: int, column: int, down: int, right: int) -> int:
    """The length of the line that a piece here would make."""
    length = 1
    for sign in (1, -1):
        y, x = row + sign * down, column + sign * right
        while 0 <= y < pieces.shape[0] and 0 <= x < pieces.shape[1] and pieces[y, x]:
            length, y, x = length + 1, y + sign * down, x + sign * right
    return length


def score(case: str, run: lit_rl.Run) -> str:
    if case != "connect-four":
        result = lit_rl.evaluate(run.last_checkpoint, 500)
        return f"{result['return_mean']:.2f} ± {result['return_std'] / 500**0.5:.2f}"
    rivals: dict[str, Any] = {"random": "random", "the script": win_or_block}
    results = {k: lit_rl.evaluate(run.last_checkpoint, 1000, against=x) for k, x in rivals.items()}
    return ", ".join(f"{x['info']['win']:.1%} against {name}" for name, x in results.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--folder", type=Path, default=Path("runs/agents"))
    parser.add_argument("--jobs", type=int, default=own_cores(), help="runs at a time")
    options = parser.parse_args()

    def train(case: str, seed: int) -> lit_rl.Run:
        folder = options.folder.absolute() / f"{case}-{seed}"
        keys = [f"--seed_everything={seed}", "--threads=1", "--run_dir=run"]
        finish(start([*FIT, *CASES[case], *keys], folder), folder)
        return lit_rl.Run(folder / "run")

    print("| Case | Seed | Score | Training return | Minutes |\n|---|---|---|---|---|")
    with ThreadPoolExecutor(options.jobs) as pool:
        jobs = {
            (x, seed): pool.submit(train, x, seed) for x in options.cases for seed in options.seeds
        }
        for (case, seed), job in jobs.items():
            row = (run := job.result()).metrics()[-1]
            rest = f"{row['return_mean']:.3g} | {row['elapsed_s'] / 60:.1f}"
            print(f"| {case} | {seed} | {score(case, run)} | {rest} |", flush=True)


if __name__ == "__main__":
    main()
