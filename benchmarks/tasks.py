"""Train the shipped tasks; print their scores beside simple players', and draw their pictures.

Finished runs in the folder are reused.
"""

import argparse
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

import lit_rl
from benchmarks import scripted
from benchmarks.learning import draw
from benchmarks.processes import FIT, finish, start
from lit_rl.envs.recipe import EnvRecipe
from lit_rl.policy.evaluation import recorded_recipe
from lit_rl.policy.playing import Episode, summarize
from lit_rl.processes.cores import own_cores
from lit_rl.seeding import Stream, spawn_seed
from lit_rl.tasks.leaf_hop import ACTIONS

Player = Callable[[Any, np.random.Generator], Any]


class Task(NamedTuple):
    config: str
    episodes: int
    players: list[Player]
    flags: tuple[str, ...] = ()


def _always(action: int) -> Player:
    def player(env: Any, rng: np.random.Generator) -> int:
        return action

    player.__name__ = f"always {ACTIONS[action]}"
    return player


_COVERERS = [scripted.cover_at_random, scripted.cover_by_safe_walk, scripted.cover_nearest_first]
_HOPPERS = [scripted.hop_at_random, *map(_always, range(len(ACTIONS))), scripted.hop_by_rule]
TASKS = {
    "coverworld": Task("ppo_coverworld", 200, list(_COVERERS)),
    "dou_dizhu": Task(
        "ppo_cards", 1000, [scripted.play_at_random, scripted.never_bid, scripted.shed_most_cards]
    ),
    "self_play": Task("ppo_cards", 1000, [], ("--trainer.callbacks=lit_rl.SelfPlay",)),
    "backgammon": Task(
        "ppo_backgammon", 1000, [scripted.play_at_random, scripted.leave_fewest_blots]
    ),
    "leafhop": Task("ppo_platformer", 100, _HOPPERS),
    "doorkey": Task("ppo_minigrid", 200, [scripted.act_at_random]),
}


def play(recipe: EnvRecipe, player: Player, episodes: int) -> dict[str, Any]:
    """On the seeds that `evaluate` plays."""
    env, rng, played = recipe.make().unwrapped, np.random.default_rng(0), []
    for episode in range(episodes):
        env.reset(seed=spawn_seed(0, Stream.SCORING, episode))
        rewards, ends = [], [False]
        while not any(ends):
            _, reward, *ends, info = env.step(player(env, rng))
            rewards.append(float(reward))
        played.append(Episode(sum(rewards), len(rewards), info))
    return summarize(played)


def against_script(recipe: EnvRecipe, run: lit_rl.Run, script: Player, games: int) -> Any:
    """The policy takes one seat of an OpenSpiel game, and the script all the others."""
    policy, rng = lit_rl.load(run.last_checkpoint), np.random.default_rng(0)

    def player(env: Any, _: np.random.Generator) -> Any:
        return policy.act(env.observe(env.seat))

    env: Any = recipe.make().unwrapped
    env.set_opponents([lambda _: script(env, rng)])
    return play(EnvRecipe(lambda: env), player, games)


def show(task: str, player: str, result: dict[str, Any]) -> None:
    info = result["info"] | {"above 0": fmean(x > 0 for x in result["returns"])}
    numbers = ", ".join(f"{key} {value:.3f}" for key, value in info.items())
    score = (
        f"{result['return_mean']:.3g} ± {result['return_std'] / len(result['returns']) ** 0.5:.2g}"
    )
    print(
        f"| {task} | {player} | {score} | {fmean(result['lengths']):.1f} | {numbers} |", flush=True
    )


def photograph(recipe: EnvRecipe, policy: lit_rl.Policy, steps: int, path: Path) -> None:
    env = recipe.overlaid({"render_mode": "rgb_array"}).make()
    observation, _ = env.reset(seed=1)
    for _ in range(steps):
        observation, _, *ends, _ = env.step(policy.act(observation))
        if any(ends):
            break
    Image.fromarray(np.asarray(env.render())).save(path)


def score(name: str, runs: dict[int, lit_rl.Run], folder: Path) -> None:
    episodes, data = TASKS[name].episodes, next(iter(runs.values())).config()["data"]
    recipe = recorded_recipe(data)
    for seed, run in runs.items():
        trained = partial(lit_rl.evaluate, run.last_checkpoint, episodes)
        last = run.metrics()[-1]
        show(
            name,
            f"seed {seed} ({last['elapsed_s'] / 60:.1f} min, train {last['return_mean']:.3g})",
            trained(),
        )
        if name == "coverworld":
            show(
                "coverworld, 20 x 20",
                f"seed {seed}",
                trained(env_kwargs={"width": 20, "height": 20}),
            )
        if name in ("dou_dizhu", "backgammon"):
            result = against_script(recipe, run, TASKS[name].players[-1], episodes)
            show(f"{name}, against the script", f"seed {seed}", result)
        rival = lit_rl.Run(folder / f"dou_dizhu-{seed}" / "run").last_checkpoint
        if name == "self_play" and rival.exists():
            for title, (one, others) in {
                "self-play against the plain policy": (run.last_checkpoint, rival),
                "the plain policy against self-play": (rival, run.last_checkpoint),
            }.items():
                opponents = {"opponents": [lit_rl.load(others).act]}
                show(title, f"seed {seed}", lit_rl.evaluate(one, episodes, env_kwargs=opponents))
    for player in TASKS[name].players:
        show(name, player.__name__, play(recipe, player, episodes))
        if name == "coverworld":
            large = recipe.overlaid({"width": 20, "height": 20})
            show("coverworld, 20 x 20", player.__name__, play(large, player, episodes))
    draw({name: runs}, folder / f"{name}_curve.png")
    photograph(
        recipe,
        lit_rl.load(run.last_checkpoint),
        150 if name == "leafhop" else 12,
        folder / f"{name}.png",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--folder", type=Path, default=Path("runs/tasks"))
    parser.add_argument("--jobs", type=int, default=own_cores(), help="runs at a time")
    options = parser.parse_args()
    root = options.folder.absolute()

    def train(name: str, seed: int) -> lit_rl.Run:
        folder = root / f"{name}-{seed}"
        keys = [f"--config={TASKS[name].config}", f"--seed_everything={seed}", "--threads=1"]
        finish(start([*FIT, *keys, *TASKS[name].flags, "--run_dir=run"], folder), folder)
        return lit_rl.Run(folder / "run")

    print("| Task | Player | Return ± standard error | Length | Means |\n|---|---|---|---|---|")
    with ThreadPoolExecutor(options.jobs) as pool:
        for name in options.tasks:
            runs = pool.map(partial(train, name), options.seeds)
            score(name, dict(zip(options.seeds, runs, strict=True)), root)


if __name__ == "__main__":
    main()
