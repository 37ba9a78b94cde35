"""Random nested spaces, through collecting, updating, saving, loading and acting."""

import math

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

import lit_rl
from tests.helpers import slow
from tests.quick_runs import quick_fit
from tests.space_envs import AnySpaces, assert_member

KEYS = ["a", "b", "a/b", "a.b", "", "next", "reward", "keys", "training", "é", "a:present", "0"]


def choose(rng, options):
    return options[rng.integers(len(options))]


def fixed_space(rng, images):
    shape = tuple(rng.integers(1, 4, rng.integers(0, 4)).tolist())
    options = [
        spaces.Box(
            -2, 5, shape, choose(rng, [np.float16, np.float32, np.float64, np.int8, np.int64])
        ),
        spaces.Box(0, 1, shape, np.bool_),
        spaces.Box(0, np.inf, shape, np.int32),
        spaces.Box(choose(rng, [-np.inf, 3]), choose(rng, [np.inf, 4]), shape),
        spaces.Discrete(choose(rng, [1, 3, 600]), start=rng.integers(-3, 3)),
        spaces.MultiDiscrete(rng.integers(1, 5, shape or 1), start=rng.integers(-2, 2, shape or 1)),
        spaces.MultiBinary(list(shape) or 2),
    ]
    sides = rng.integers(8, 45, 2).tolist()
    layout = choose(rng, [sides, [3, *sides], [*sides, 1], [2, *sides, 3]])
    return choose(rng, options + [spaces.Box(0, 255, layout, np.uint8)] * images)


def nested(rng, leaf, depth):
    kind = rng.integers(3) if depth else 0
    if kind == 0:
        return leaf()
    members = [nested(rng, leaf, depth - 1) for _ in range(rng.integers(1, 4))]
    if kind == 1:
        return spaces.Tuple(members)
    keys = choose(rng, [rng.permutation(KEYS).tolist(), [3, 1, 2]])
    return spaces.Dict(list(zip(keys, members, strict=False)))


def observation_leaf(rng):
    def row():
        return nested(rng, lambda: fixed_space(rng, images=False), depth=1)

    kind = rng.integers(5)
    if kind == 0:
        return spaces.Sequence(row(), stack=bool(rng.integers(2)))
    if kind == 1:
        return spaces.Graph(row(), choose(rng, [None, row()]))
    return fixed_space(rng, images=True)


@pytest.mark.parametrize("seed", [*range(7), *map(slow, range(7, 40))])
def test_a_random_pair_of_spaces(seed):
    rng = np.random.default_rng(seed)
    observation_space = nested(rng, lambda: observation_leaf(rng), depth=3)
    action_space = nested(rng, lambda: fixed_space(rng, images=False), depth=2)
    model = {"rollout_steps": 6, "hidden_sizes": [8], "network": {"shared": seed % 2 == 0}}
    run, ppo = quick_fit(
        lambda: AnySpaces(observation_space, action_space), 24, model=model, data={"num_envs": 2}
    )
    assert all(math.isfinite(row["loss"]) and not row["skipped_updates"] for row in run.metrics())
    policy = lit_rl.load(run.last_checkpoint)
    assert (policy.observation_space, policy.action_space) == (observation_space, action_space)
    for _ in range(3):
        observation = observation_space.sample()
        assert data_equivalence(policy.act(observation), ppo.policy.act(observation), exact=True)
        assert_member(policy.act(observation, greedy=False), action_space)


@pytest.mark.parametrize("seed", [*range(3), *map(slow, range(3, 12))])
def test_off_policy_algorithms_take_a_random_observation_space(seed):
    rng = np.random.default_rng(seed)
    space, actions = (
        nested(rng, lambda: observation_leaf(rng), depth=3),
        spaces.Discrete(3, start=-1),
    )
    algorithm = [lit_rl.DQN, lit_rl.SAC, lit_rl.TD7][seed % 3]
    actions = actions if algorithm is lit_rl.DQN else spaces.Dict(a=spaces.Box(2, 5, (2, 1)))
    model = {
        "updates_per_step": 0.25,
        "learning_starts": 8,
        "batch_size": 4,
        "buffer_size": 30,
        "replay": {"n_step": 2},
    }
    run, _ = quick_fit(
        lambda: AnySpaces(space, actions),
        32,
        algorithm=algorithm,
        model=model,
        data={"num_envs": 2},
    )
    assert run.metrics()[-1]["updates"] == 6
    assert_member(lit_rl.load(run.last_checkpoint).act(space.sample()), actions)


def test_keys_that_read_alike_stay_apart():
    box = spaces.Box(0, 9, (1,))
    space = spaces.Dict(
        {"a/b": box, "a": spaces.Dict(b=box), "s": spaces.Sequence(box), "s:present": box}
    )
    policy = lit_rl.PPO().build_policy(space, spaces.Discrete(2))
    arrays = policy.observations.encode(
        {"a/b": [1], "a": {"b": [2]}, "s": ([3],), "s:present": [4]}
    )
    assert sorted(x.item() for x in arrays.values() if x.dtype != bool) == [1, 2, 3, 4]
