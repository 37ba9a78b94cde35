import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import lit_rl
from lit_rl.envs.backends import Backend
from lit_rl.envs.recipe import EnvRecipe
from tests.helpers import assert_same_run
from tests.jobs import interrupted, write_config

SHARED = {
    "forward_reward_weight": 2.0,
    "ctrl_cost_weight": 0.3,
    "reset_noise_scale": 0.02,
    "frame_skip": 3,
    "exclude_current_positions_from_observation": False,
}
HEALTH = {"healthy_reward": 0.5, "healthy_z_range": [0.6, 1.24]}
ANT = {"contact_cost_weight": 0.1, "contact_force_range": [-2, 3], "main_body": "aux_1"}
HUMANOID = {
    "contact_cost_range": [0.001, 0.1],
    "include_cinert_in_observation": False,
    "include_qfrc_actuator_in_observation": False,
    "terminate_when_unhealthy": False,
}
CASES = [
    *[
        (f"{name}-v5", {})
        for name in ("HalfCheetah", "Hopper", "Walker2d", "Ant", "Humanoid", "Swimmer")
    ],
    ("InvertedPendulum-v5", {}),
    ("HalfCheetah-v5", SHARED),
    ("Hopper-v5", SHARED | HEALTH | {"healthy_state_range": [-3, 3]}),
    ("Walker2d-v5", SHARED | HEALTH | {"healthy_angle_range": [-0.3, 0.3]}),
    ("Walker2d-v5", {"terminate_when_unhealthy": False}),
    ("Ant-v5", SHARED | HEALTH | ANT),
    ("Ant-v5", {"include_cfrc_ext_in_observation": False, "terminate_when_unhealthy": False}),
    ("Swimmer-v5", SHARED),
    ("Humanoid-v5", SHARED | HUMANOID),
    ("Ant-v5", {"xml_file": "humanoid.xml", "healthy_z_range": [0.8, 2]}),
    ("HalfCheetah-v5", {"xml_file": "walker2d_v5.xml"}),
]


@pytest.mark.parametrize(("env", "kwargs"), CASES)
def test_native_envs_equal_gymnasiums_bit_for_bit(env, kwargs):
    recipe = EnvRecipe(env, kwargs | {"max_episode_steps": 60})
    native, plain = Backend().open(recipe, 3, 2), Backend("in_process").open(recipe, 3, 1)
    assert (native.name, plain.name) == ("mujoco", "gymnasium")
    np.testing.assert_equal(native.reset([5, 6, 7]), plain.reset([5, 6, 7]))
    rng, episodes = np.random.default_rng(0), 0
    for step in range(125):
        samples = rng.normal(size=(3, *native.action_space.shape)).astype(np.float32)
        ours, theirs = native.step(samples), plain.step(samples)
        for name in ("observation", "next_observation", "reward", "terminated", "truncated"):
            np.testing.assert_equal(getattr(ours, name), getattr(theirs, name))
        # An info may hold a norm, whose last bit depends on the CPU's BLAS kernel.
        infos = {index: pytest.approx(end.info) for index, end in theirs.ends.items()}
        assert {index: end.info for index, end in ours.ends.items()} == infos
        episodes += len(ours.ends)
        if step % 20 == 0:  # as when another program comes and goes
            native.use_cores(1 if step % 40 else 2)
    assert episodes >= 6
    assert list(Path().iterdir()) == []  # no MUJOCO_LOG.TXT


def test_a_model_with_state_that_the_batch_would_not_keep_takes_the_plain_path():
    stock = (Path(gym.__file__).parent / "envs/mujoco/assets/hopper.xml").read_text()
    flags = '<option><flag override="enable"/></option></mujoco>'
    Path("own.xml").write_text(stock.replace("</mujoco>", flags))
    envs = Backend().open(EnvRecipe("Hopper-v5", {"xml_file": "./own.xml"}), 1, 1)
    assert envs.name == "gymnasium"
    assert "flags" in envs.summary


def test_a_run_that_began_on_the_plain_path_stays_there(monkeypatch, notices):
    settings = {"env": "Swimmer-v5", "total_steps": 128, "eval_every": 0}
    with monkeypatch.context() as as_released:
        as_released.setattr("lit_rl.envs.backends.TASKS", {})
        reference = lit_rl.train(write_config("unbroken", **settings))
        interrupted(config := write_config(**settings), 64)
    assert_same_run(lit_rl.train(config), reference)
    assert "one by one, as earlier in this run" in notices.text


def test_an_older_mujoco_takes_the_plain_path(monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco.batch", None)
    envs = Backend().open(EnvRecipe("Hopper-v5"), 1, 1)
    assert "MuJoCo 4.2" in envs.summary


@pytest.mark.parametrize(
    ("recipe", "reason"),
    [
        (EnvRecipe("Reacher-v5"), "Reacher-v5"),
        (EnvRecipe("Hopper-v5", {"render_mode": "rgb_array"}), "render_mode"),
        (EnvRecipe("Hopper-v5", wrappers=["gymnasium.wrappers.ClipAction"]), "wrappers"),
    ],
)
def test_the_plain_path_says_why(recipe, reason):
    envs = Backend().open(recipe, 1, 1)
    assert envs.name == "gymnasium"
    assert reason in envs.summary
