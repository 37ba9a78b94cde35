import time

import numpy as np
import pytest

from benchmarks.scripted import hop_at_random, hop_by_rule
from lit_rl.tasks.leaf_hop import ACTIONS, LeafHop
from lit_rl.tasks.leaf_world import Stem
from tests.quick_runs import quick_fit

NOTHING, JUMP, GRAB = (ACTIONS.index(x) for x in ((0, 0, 0), (0, 1, 0), (0, 0, 1)))


def started(**arguments):
    env = LeafHop(**arguments)
    return env, env.reset(seed=0)[0]


def legal(observation):
    """Whether it may jump, and whether it may grab."""
    mask = observation["action_mask"].reshape(3, 3)
    assert mask[:, 0].all()
    assert (mask == mask[0]).all()
    return mask[0, 1:].tolist()


def test_the_mask_on_the_ground_in_the_air_and_on_a_stem():
    env, observation = started()
    assert legal(observation) == [1, 0]
    assert legal(env.step(JUMP)[0]) == [0, 1]
    env.world.stems.insert(0, Stem(env.world.x, bottom=0))
    height = env.world.y
    assert [legal(env.step(GRAB)[0]) for _ in range(5)] == [[1, 1]] * 5
    assert env.world.y == height
    env.step(NOTHING)
    assert env.world.y < height


def test_a_leaf_vanishes_after_it_is_touched():
    env, _ = started()
    env.world.ground.vanishes = True
    env.step(JUMP)
    while not (result := env.step(NOTHING))[2]:
        pass
    assert result[4] == {"fell": True}


@pytest.mark.parametrize(("player", "seconds"), [(hop_at_random, (1, 4)), (hop_by_rule, (40, 100))])
def test_the_score_is_the_time_survived_and_skill_pays(player, seconds):
    env, rng, scores = LeafHop(), np.random.default_rng(0), []
    for seed in range(4):
        env.reset(seed=seed)
        rewards, over = [], False
        while not over:
            observation, reward, over, *_ = env.step(player(env, rng))
            rewards.append(reward)
            assert len(observation["entities"]) <= 16
        assert observation in env.observation_space
        assert sum(rewards) == pytest.approx(env.world.time)
        scores.append(sum(rewards))
    assert seconds[0] < np.mean(scores) < seconds[1]


def test_real_time_keeps_to_13_steps_a_second():
    before = time.monotonic()
    env, _ = started(real_time=True)
    for _ in range(4):
        env.step(NOTHING)
    assert time.monotonic() - before >= 4 / 13


def test_only_one_training_env_is_watched(monkeypatch):
    import pygame

    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    shown, flip = [], pygame.display.flip
    monkeypatch.setattr(pygame.display, "flip", lambda: shown.append(flip()))
    data = {"env_kwargs": {"render_mode": "human"}}
    quick_fit("lit_rl.tasks:LeafHop-v0", 8, model={"rollout_steps": 2}, data=data, eval_every=8)
    assert len(shown) == 3  # the reset and two steps
