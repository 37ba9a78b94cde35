import math

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from benchmarks.scripted import cover_by_safe_walk, cover_nearest_first
from lit_rl.tasks.cover_world import CoverWorld, DirectionToHeading


@pytest.mark.filterwarnings("ignore:.*(symmetric and normalized|infinity)")
@pytest.mark.parametrize("name", ["CoverWorld-v0", "LeafHop-v0", "OpenSpiel-v0"])
def test_each_task_passes_gymnasiums_checker(name):
    check_env(gym.make(f"lit_rl.tasks:{name}").unwrapped)


@pytest.mark.parametrize(("width", "height"), [(10, 10), (20, 20), (7, 12)])
def test_the_region_is_connected_and_new_each_time(width, height):
    env, regions = CoverWorld(width, height), set()
    for seed in range(10):
        env.reset(seed=seed)
        reached = [(width // 2, height // 2)]
        for point in reached:
            reached += [x for x in env.region if math.dist(x, point) == 1 and x not in reached]
        assert len(reached) == len(env.region) == round(0.6 * width * height)
        regions.add(frozenset(reached))
    assert len(regions) == 10


@pytest.mark.parametrize("seed", range(3))
def test_the_graph_and_the_rewards_equal_brute_force(seed):
    env, rng = CoverWorld(14, 14), np.random.default_rng(seed)
    env.reset(seed=seed)
    place = np.array([7.5, 7.5])
    covered = {x for x in env.region if math.dist(x, place) <= 1.8}
    for _ in range(20):
        (heading,) = cover_by_safe_walk(env, rng)
        graph, reward, *_, info = env.step([heading])
        direction = np.array([math.cos(heading), math.sin(heading)])
        place += 1.42 * direction
        near = {x for x in env.region if math.dist(x, place) <= 1.8}
        assert reward == pytest.approx(len(near - covered) - 0.1)
        covered |= near
        assert info["coverage"] == len(covered) / len(env.region)
        points = ["robot", *(tuple(x) for x in (graph.nodes[1:, :2] + place).round().astype(int))]
        seen = {x for x in env.region if math.dist(x, place) <= 6}
        assert dict(zip(points, graph.nodes[:, 2], strict=True)) == {"robot": 0} | {
            x: -1 if x in covered else 1 for x in seen
        }
        assert np.allclose(graph.nodes[:, 3:], direction)
        edges = {(a, b): 1 for a in seen for b in seen if math.dist(a, b) == 1}
        edges |= {pair: math.dist(x, place) for x in near for pair in ((x, "robot"), ("robot", x))}
        pairs = [(points[a], points[b]) for a, b in graph.edge_links]
        assert len(pairs) == len(edges)
        assert dict(zip(pairs, graph.edges[:, 0], strict=True)) == pytest.approx(edges)


def play(choose):
    env, total, ends = CoverWorld(), 0, (False, False)
    env.reset(seed=0)
    while not any(ends):
        _, reward, *ends, info = env.step(choose(env))
        total += reward
    return total, ends, info, env


def test_the_three_endings_and_that_a_crash_never_pays():
    total, ends, info, env = play(lambda env: cover_nearest_first(env, None))
    assert (ends, info["coverage"]) == ([True, False], 1)
    idle, ends, _, env = play(lambda env: [np.pi * (len(env.path) % 2)])
    assert (ends, len(env.path)) == ([False, True], 201)
    idle -= env.covered.sum()
    crash, ends, info, env = play(lambda env: [0.0])
    assert (ends, info["collided"]) == ([True, False], True)
    assert crash - env.covered.sum() <= idle + 1e-9 < total - 60


def test_collisions_by_hand():
    env = CoverWorld()
    env.region = {(0, 0): 0, (5, 5): 1}
    targets = [(4.1, 4.1), (5.9, 5.9), (0.2, 0.2), (3.9, 5), (6.1, 5), (-0.1, 0.2)]
    assert [env.collides(np.array(x)) for x in targets] == [False] * 3 + [True] * 3


def test_a_direction_becomes_its_heading():
    assert DirectionToHeading(CoverWorld()).action([-3, 3]) == pytest.approx([0.75 * np.pi])
