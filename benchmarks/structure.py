"""How time grows with the action set and the graph, and what workers give slow envs.

Each figure is the median of three short runs, less their first batch. Run it on an idle machine.
"""

import logging
import tempfile
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import lit_rl
from benchmarks.processes import steady_speed
from lit_rl.utils.notices import log


class Synthetic(gym.Env):
    """Pays at random, and costs next to nothing itself."""

    def observe(self) -> Any:
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        return self.observe(), self.np_random.random(), self.np_random.random() < 0.02, False, {}


class Cards(Synthetic):
    def __init__(self, actions: int) -> None:
        self.actions, self.action_space = actions, spaces.Discrete(actions)
        legal = spaces.Sequence(self.action_space, stack=True)
        self.observation_space = spaces.Dict(state=spaces.Box(0, 1, (300,)), legal_actions=legal)

    def observe(self) -> Any:
        legal = self.np_random.choice(self.actions, 20, replace=False)
        return {"state": self.np_random.random(300, np.float32), "legal_actions": legal}


class RandomGraph(Synthetic):
    def __init__(self, nodes: int) -> None:
        self.nodes, self.action_space = nodes, spaces.Discrete(4)
        self.observation_space = spaces.Graph(spaces.Box(0, 1, (5,)), spaces.Box(0, 1, (1,)))

    def observe(self) -> Any:
        rng, edges = self.np_random, 4 * self.nodes
        links = rng.integers(self.nodes, size=(edges, 2))
        return spaces.GraphInstance(rng.random((self.nodes, 5)), rng.random((edges, 1)), links)


def sleepy() -> gym.Env:
    def wait(reward: Any) -> Any:
        time.sleep(0.02)
        return reward

    return gym.wrappers.TransformReward(gym.make("CartPole-v1"), wait)


def speed(env: Callable[[], gym.Env], backend: Any = "auto", **model: Any) -> float:
    batch = 8 * model["rollout_steps"]
    with tempfile.TemporaryDirectory() as folder:
        trainer = lit_rl.Trainer(
            3 * batch, run_dir=folder, eval_every=0, accelerator="cpu", enable_progress_bar=False
        )
        envs = lit_rl.EnvDataModule(env, num_envs=8, backend=backend)
        return steady_speed(trainer.fit(lit_rl.PPO(compile=False, **model), envs), batch)


def compare(title: str, first: Callable[[], float], second: Callable[[], float]) -> None:
    one, other = map(median, zip(*[(first(), second()) for _ in range(3)], strict=True))
    print(f"{title}: {one:,.0f} and {other:,.0f} steps/s, a ratio of {one / other:.2f}", flush=True)


def main() -> None:
    log.setLevel(logging.WARNING)
    wide = {"hidden_sizes": [768, 768], "minibatch_size": 768, "rollout_steps": 96}
    compare(
        "20 legal actions of 1,000, and of 26,000",
        lambda: speed(lambda: Cards(1000), **wide),
        lambda: speed(lambda: Cards(26_000), **wide),
    )
    compare(
        "Graphs of 30 nodes, and of 300",
        lambda: speed(lambda: RandomGraph(30), rollout_steps=8),
        lambda: speed(lambda: RandomGraph(300), rollout_steps=8),
    )
    compare(
        "Eight envs that sleep 20 ms, in workers and in one process",
        lambda: speed(sleepy, "workers", rollout_steps=16, epochs=1, minibatch_size=128),
        lambda: speed(sleepy, rollout_steps=16, epochs=1, minibatch_size=128),
    )


if __name__ == "__main__":
    main()
