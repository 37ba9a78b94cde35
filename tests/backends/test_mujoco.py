import sys
from pathlib import Path

import numpy as np
import pytest

from lit_rl.envs.backends import Backend
from lit_rl.envs.mujoco_batch import MujocoEnvs
from lit_rl.envs.recipe import EnvRecipe

SHARED = {
    "forward_reward_weight": 2.0,
    "ctrl_cost_weight": 0.3,
    "reset_noise_scale": 0.02,
    "frame_skip": 3,
    "exclude_current_positions_from_observation": False,
}
HEALTH = {"healthy_reward": 0.5, "healthy_z_range": [0.6, 1.24]}
ANT = {"contact_cost_weight": 0.1, "contact_force_range": [-2, 3], "main_body": "aux_1"}
CASES = [
    *[(f"{name}-v5", {}) for name in ("HalfCheetah", "Hopper", "Walker2d", "Ant")],
    ("InvertedPendulum-v5", {}),
    ("HalfCheetah-v5", SHARED),
    ("Hopper-v5", SHARED | HEALTH | {"healthy_state_range": [-3, 3]}),
    ("Walker2d-v5", SHARED | HEALTH | {"healthy_angle_range": [-0.3, 0.3]}),
    ("Walker2d-v5", {"terminate_when_unhealthy": False}),
    ("Ant-v5", SHARED | HEALTH | ANT),
    ("Ant-v5", {"include_cfrc_ext_in_observation": False, "terminate_when_unhealthy": False}),
]


@pytest.mark.parametrize(("env", "kwargs"), CASES)
def test_native_envs_equal_gymnasiums_bit_for_bit(env, kwargs):
    recipe = EnvRecipe(env, kwargs | {"max_episode_steps": 60})
    native, plain = Backend().open(recipe, 3, 2), Backend("in_process").open(recipe, 3, 1)
    assert isinstance(native, MujocoEnvs)
    assert not isinstance(plain, MujocoEnvs)
    np.testing.assert_equal(native.reset([5, 6, 7]), plain.reset([5, 6, 7]))
    rng, episodes = np.random.default_rng(0), 0
    for _ in range(200):
        samples = rng.normal(size=(3, *native.action_space.shape)).astype(np.float32)
        ours, theirs = native.step(samples), plain.step(samples)
        # An info may hold a norm, whose last bit depends on the CPU's BLAS kernel.
        np.testing.assert_equal(ours._replace(final_info={}), theirs._replace(final_info={}))
        assert ours.final_info == {i: pytest.approx(x) for i, x in theirs.final_info.items()}
        episodes += len(ours.final_info)
    assert episodes >= 9
    assert list(Path().iterdir()) == []  # no MUJOCO_LOG.TXT


def test_an_older_mujoco_takes_the_plain_path(monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco.batch", None)
    envs = Backend().open(EnvRecipe("Hopper-v5"), 1, 1)
    assert "needs MuJoCo 4.2" in envs.summary


@pytest.mark.parametrize(
    ("recipe", "reason"),
    [
        (EnvRecipe("Swimmer-v5"), "Swimmer-v5 has no native version"),
        (EnvRecipe("Hopper-v5", {"xml_file": "hopper.xml"}), "can't honour xml_file"),
        (EnvRecipe("Hopper-v5", wrappers=["gymnasium.wrappers.ClipAction"]), "wrappers"),
    ],
)
def test_the_plain_path_says_why(recipe, reason):
    envs = Backend().open(recipe, 1, 1)
    assert not isinstance(envs, MujocoEnvs)
    assert reason in envs.summary
