import numpy as np
import pytest

from lit_rl.data.episodes import EpisodeTracker
from lit_rl.data.layout import tensordict


@pytest.mark.parametrize("seed", range(10))
def test_episodes_over_batch_edges_equal_brute_force(seed):
    rng, envs = np.random.default_rng(seed), 3
    tracker, rewards = EpisodeTracker(np.zeros(envs), np.zeros(envs, int)), [[], [], []]
    for steps in rng.integers(1, 9, 20).tolist():
        reward, done = rng.integers(9, size=(envs, steps, 1)), rng.random((envs, steps, 1)) < 0.2
        expected = []
        for env, step in np.ndindex(envs, steps):
            rewards[env].append(reward[env, step, 0])
            if done[env, step, 0]:
                expected.append((step, sum(rewards[env]), len(rewards[env])))
                rewards[env] = []
        ended = tracker.ended_in(tensordict({"reward": reward, "done": done}, (envs, steps)))
        assert [(step, x.total_reward, x.length) for step, x in ended] == expected
