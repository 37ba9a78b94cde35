"""How a Box is read, what `fit` says of it, and values that belie its bounds."""

import re
from functools import cache

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import lit_rl
from lit_rl.envs.spaces import parts
from lit_rl.policy.migration import from_format_2
from tests.onnx_checks import assert_same_actions, shaken
from tests.quick_runs import quick_fit, warnings_in
from tests.space_envs import AnySpaces


def policy_for(space, **network):
    return lit_rl.PPO(network=network).build_policy(space, Discrete(2))


def trained(space, values=None, steps=32, layouts=None, **keys):
    class Env(AnySpaces):
        def step(self, action):
            observation, *rest = super().step(action)
            return observation if values is None else values(observation), *rest

        def reset(self, *, seed=None, options=None):
            observation, info = super().reset(seed=seed)
            return observation if values is None else values(observation), info

    model = {"epochs": 1, "network": {"shared": True, "layouts": layouts or {}}}
    return quick_fit(lambda: Env(space, Discrete(2)), steps, model=model, **keys)[0]


@pytest.mark.parametrize(
    ("shape", "layout", "channels"),
    [
        ((14, 10, 9), "channels_first", 14),
        ((10, 9, 14), "channels_last", 14),
        ((7, 6, 7), "channels_first", 7),
        ((2, 3, 3, 5), "channels_last", 10),
        ((4, 4), "grayscale", 1),
    ],
)
def test_an_image_has_its_channels_where_the_key_says(shape, layout, channels):
    policy = policy_for(Box(-1, 1, shape), layouts={"observation": layout})
    first = next(x for x in policy.modules() if isinstance(x, torch.nn.Conv2d))
    assert first.in_channels == channels
    assert policy.act(np.zeros(shape, np.float32)) in (0, 1)


@pytest.mark.parametrize(("layout", "order_matters"), [("set", False), ("sequence", True)])
def test_rows_share_their_statistics_and_only_a_sequence_has_an_order(layout, order_matters):
    policy, rows = (
        policy_for(Box(0, 1, (30, 5)), layouts={"observation": layout}),
        torch.rand(9, 30, 5),
    )
    policy.normalizers.update({"observation": rows})
    torch.testing.assert_close(policy.normalizers[0].mean[0], rows.double().mean((0, 1)))
    first, second = (
        policy.network.value(policy.prepare({"observation": x})) for x in (rows, rows.flip(1))
    )
    assert first.allclose(second, atol=1e-5) != order_matters


@pytest.mark.parametrize(
    ("space", "layout"),
    [
        (Box(-np.inf, np.inf, (80, 100, 3)), "channels_last"),
        (Box(0, np.inf, (16, 16, 1)), "channels_last"),
        (Box(-1, 1, (4, 64, 64)), "channels_first"),
        (Box(-np.inf, np.inf, (20, 17, 3)), "vector"),
        (Box(-np.inf, np.inf, (4, 60, 40)), "vector"),
        (Box(-np.inf, np.inf, (64, 64)), "vector"),
        (Box(-1e30, 1e30, (64, 64, 3)), "vector"),
    ],
)
def test_a_camera_is_known_by_its_shape(space, layout):
    assert policy_for(space).description["layouts"] == {"observation": layout}


@pytest.mark.parametrize("algorithm", [lit_rl.PPO, lit_rl.DQN])
def test_a_run_goes_on_with_the_layout_that_was_guessed_for_it(algorithm, monkeypatch):
    def train(steps, **keys):
        space = Box(-np.inf, np.inf, (16, 16, 3))
        return quick_fit(lambda: AnySpaces(space, Discrete(2)), steps, algorithm=algorithm, **keys)

    with monkeypatch.context() as earlier:
        earlier.setattr(parts, "guess_layout", lambda _: "vector")
        run, _ = train(64, run_dir="run")
    models = [train(96, run_dir="run")[1], train(64, init_from=run)[1]]
    for model in (*models, algorithm.load_from_checkpoint(run.last_checkpoint)):
        assert model.policy.description["layouts"] == {"observation": "vector"}
    assert models[0].updates > models[1].updates > 0


def test_format_1_which_recorded_no_layouts_read_a_camera_as_a_vector():
    space = Dict(camera=Box(-np.inf, np.inf, (16, 16, 3)), map=Box(0, 1, (6, 6, 3)))
    saved = policy_for(space, layouts={"camera": "vector"}).to_checkpoint()
    layouts = saved["description"].pop("layouts")
    old = {"policy": saved, "config": {"data": {}, "eval_max_steps": None}}
    assert from_format_2(old)["policy"]["description"]["layouts"] == layouts


def test_a_checkpoint_and_its_export_keep_the_layouts_and_the_guesses(notices, monkeypatch):
    space = Dict(window=Box(0, 1, (60, 30)), cars=Box(-1, 1, (5, 5)), map=Box(0, 1, (6, 6, 3)))
    run = trained(space, layouts={"window": "sequence", "cars": "set"})
    assert not warnings_in(notices)
    assert re.search("map.*channels_last", notices.text)
    assert "window" not in notices.text
    monkeypatch.setattr(parts, "guess_layout", lambda _: "vector")
    space.seed(0)
    assert_same_actions(shaken(run), [[space.sample() for _ in range(count)] for count in (1, 4)])


@pytest.mark.parametrize(
    ("shape", "guess"),
    [((60, 30), "grayscale"), ((10, 9, 14), "channels_first"), ((7, 6, 7), "channels_last")],
)
def test_a_doubtful_guess_gets_a_warning_with_the_key(shape, guess, notices):
    trained(Box(0, 1, shape))
    (warning,) = warnings_in(notices)
    assert guess in warning
    assert "model.network.layouts.observation" in warning


@pytest.mark.parametrize(
    ("network", "message"),
    [
        ({"layouts": {"car": "set"}}, r"layouts.* car\b.*cars"),
        ({"layouts": {"gear": "set"}}, "layouts.*gear"),
        (
            {"layouts": {"cars": "channels_last"}},
            "layouts.cars.*vector, grayscale, set, sequence",
        ),
        ({"encoders": {"cars": "set"}}, "model.network.layouts.cars"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(network, message):
    with pytest.raises(lit_rl.InputError, match=message):
        policy_for(Dict(cars=Box(0, 1, (5, 5)), gear=Discrete(3)), **network)


@pytest.mark.parametrize(
    ("space", "factor", "expected"),
    [
        (Box(0, 255, (36, 36, 1)), 1 / 255, "upper bound of 255, but its values only reach 1"),
        (Box(0, 1, (36, 36, 1)), 255, "far outside its declared range of 0 to 1. An image"),
        (Box(-1, 1, (3,)), 50, "far outside its declared range of -1 to 1"),
        (Box(-1, 1, (3,)), 1.5, None),
        (Box(0, 255, (7, 7, 3)), 1 / 255, None),  # a small one is normalised
        (Box(-np.inf, np.inf, (3,)), 1e9, None),
    ],
)
def test_values_far_from_the_declared_range_get_one_warning(space, factor, expected, notices):
    trained(space, lambda x: x * factor, steps=256, data={"num_envs": 16})
    assert [expected in x for x in warnings_in(notices)] == [True] * bool(expected)


@pytest.mark.parametrize(("low", "high"), [(0, 1e-3), (1000, 1001)])
def test_an_image_that_stays_without_contrast_is_refused(low, high):
    model = {"learning_starts": 10_000, "network": {"layouts": {"observation": "grayscale"}}}
    space = Box(low, high, (36, 36))
    space.sample = cache(space.sample)
    with pytest.raises(lit_rl.InputError, match="sees almost nothing"):
        quick_fit(
            lambda: AnySpaces(space, Discrete(2)),
            5000,
            algorithm=lit_rl.DQN,
            model=model,
            data={"num_envs": 32},
        )


def test_a_resume_takes_other_bounds_and_keeps_its_reading():
    trained(Box(-1, 1, (6, 6, 3)), run_dir="run")
    assert trained(Box(-2, 2, (6, 6, 3)), steps=64, run_dir="run").metrics()[-1]["env_steps"] == 64
    run = trained(Box(0, 1, (6, 6, 3)), steps=96, run_dir="run")
    assert lit_rl.load(run.last_checkpoint).description["layouts"] == {"observation": "vector"}
