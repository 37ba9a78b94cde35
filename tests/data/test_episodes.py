import numpy as np
import pytest

from lit_rl.data.episodes import EpisodeTracker
from lit_rl.data.layout import tensordict
from lit_rl.utils.totals import Totals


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
                expected.append((sum(rewards[env]), len(rewards[env])))
                rewards[env] = []
        ended = tracker.ended_in(tensordict({"reward": reward, "done": done}, (envs, steps)))
        assert [(x.total_reward, x.length) for x in ended] == expected


@pytest.mark.parametrize("seed", range(5))
def test_merged_totals_equal_numpys_on_all_the_values(seed):
    rng = np.random.default_rng(seed)
    parts = [rng.normal(1e6, 1, size).tolist() for size in rng.integers(1, 9, 6)]
    totals, values = Totals.merged(list(map(Totals.of, parts))), np.concatenate(parts)
    assert (totals.mean, totals.std) == pytest.approx((values.mean(), values.std()))
