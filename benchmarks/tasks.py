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
from lit_rl.policy.playing import Episode, summarize
from lit_rl.policy.recorded_task import recorded_recipe
from lit_rl.tasks.leaf_hop import ACTIONS
from lit_rl.tasks.open_spiel import OpenSpielGame
from lit_rl.utils.processes.cores import own_cores
from lit_rl.utils.seeding import Stream, spawn_seed

Player = Callable[[Any, np.random.Generator], Any]


class Task(NamedTuple):
    config: str
    episodes: int
    players: list[Player]


def _always(action: int) -> Player:
    def player(env: Any, rng: np.random.Generator) -> int:
        return action

    player.__name__ = f"always {ACTIONS[action]}"
    return player


_COVERERS = [scripted.cover_at_random, scripted.cover_by_safe_walk, scripted.cover_nearest_first]
_HOPPERS = [scripted.hop_at_random, *map(_always, range(len(ACTIONS))), scripted.hop_by_rule]
_LANDLORDS = [scripted.play_at_random, scripted.never_bid, scripted.shed_most_cards]
_MOVERS = [scripted.play_at_random, scripted.leave_fewest_blots]
TASKS = {
    "coverworld": Task("ppo_coverworld", 500, list(_COVERERS)),
    "compass": Task("ppo_coverworld_compass", 500, list(_COVERERS)),
    "dou_dizhu": Task("ppo_cards", 1000, list(_LANDLORDS)),
    "dou_dizhu_self_play": Task("ppo_dou_dizhu_self_play", 1000, list(_LANDLORDS)),
    "backgammon": Task("ppo_backgammon", 500, list(_MOVERS)),
    "backgammon_self_play": Task("ppo_backgammon_self_play", 500, list(_MOVERS)),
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


def at_the_table(game: str, player: Player, others: Player, games: int) -> dict[str, Any]:
    """`player` takes one seat of an OpenSpiel game, and `others` the rest."""
    env, rng = OpenSpielGame(game), np.random.default_rng(1)
    env.set_opponents([lambda _: others(env, rng)])
    return play(EnvRecipe(lambda: env), player, games)


def seated(run: lit_rl.Run) -> Player:
    loaded = lit_rl.load(run.last_checkpoint)
    policy = loaded["player"] if isinstance(loaded, lit_rl.Policies) else loaded
    return lambda env, _: policy.act(env.observe(env.state.current_player()))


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


def label(seed: int, run: lit_rl.Run) -> str:
    last = run.metrics()[-1]
    return f"seed {seed} ({last['elapsed_s'] / 60:.1f} min, train {last['return_mean']:.3g})"


def score_game(name: str, game: str, runs: dict[int, lit_rl.Run]) -> None:
    """Each policy and simple player, against random players and against the game's script."""
    task = TASKS[name]
    players = {label(seed, run): seated(run) for seed, run in runs.items()}
    for others in (scripted.play_at_random, task.players[-1]):
        for title, player in (players | {x.__name__: x for x in task.players}).items():
            result = at_the_table(game, player, others, task.episodes)
            show(f"{name}, against {others.__name__}", title, result)


def score(name: str, runs: dict[int, lit_rl.Run], folder: Path) -> None:
    task, first = TASKS[name], next(iter(runs.values()))
    recipe = recorded_recipe(data := first.config()["data"])
    draw({name: runs}, folder / f"{name}_curve.png")
    if game := data["env_kwargs"].get("game"):
        score_game(name, game, runs)
        return
    maps: dict[str, dict[str, int]] = {name: {}}
    if "CoverWorld" in data["env"]:
        maps[f"{name}, 20 x 20"] = {"width": 20, "height": 20}
    for title, sizes in maps.items():
        for seed, run in runs.items():
            result = lit_rl.evaluate(run.last_checkpoint, task.episodes, env_kwargs=sizes)
            show(title, label(seed, run), result)
        for player in task.players:
            show(title, player.__name__, play(recipe.overlaid(sizes), player, task.episodes))
    steps = 150 if name == "leafhop" else 12
    photograph(recipe, lit_rl.load(first.last_checkpoint), steps, folder / f"{name}.png")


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
        finish(start([*FIT, *keys, "--run_dir=run"], folder), folder)
        return lit_rl.Run(folder / "run")

    print("| Task | Player | Return ± standard error | Length | Means |\n|---|---|---|---|---|")
    with ThreadPoolExecutor(options.jobs) as pool:
        for name in options.tasks:
            runs = pool.map(partial(train, name), options.seeds)
            score(name, dict(zip(options.seeds, runs, strict=True)), root)


if __name__ == "__main__":
    main()
