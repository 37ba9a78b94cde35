import ctypes.util
import os
import sys

import av
import gymnasium as gym
import numpy as np
import pytest
from PIL import Image

import lit_rl
from lit_rl.policy.video import follow_the_robot
from tests.envs import Clock
from tests.helpers import fit

TINY = {"model": {"rollout_steps": 2, "hidden_sizes": [4]}, "data": {"num_envs": 1}}
NO_GL = sys.platform == "linux" and not any(map(ctypes.util.find_library, ["EGL", "OSMesa"]))


@pytest.mark.parametrize(
    ("env", "suffix", "stride"),
    [
        pytest.param("Hopper-v5", "mp4", 3, marks=pytest.mark.skipif(NO_GL, reason="needs EGL")),
        ("ALE/SpaceInvaders-v5", "mp4", 1),
        ("CartPole-v1", "gif", 1),
        ("lit_rl.tasks:LeafHop-v0", "gif", 1),
        ("lit_rl.tasks:CoverWorld-v0", "mp4", 1),
        ("lit_rl.tasks:OpenSpiel-v0", "mp4", 1),
    ],
)
def test_the_first_episode_is_filmed_without_a_display(env, suffix, stride, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    run, _ = fit(env, 2, **TINY)
    (length,) = lit_rl.evaluate(run, 1, max_steps=9, video=f"films/é 1.{suffix}")["lengths"]
    with av.open(f"films/é 1.{suffix}") as file:
        frames = [frame.to_ndarray(format="rgb24").astype(int) for frame in file.decode(video=0)]
        seconds = file.duration / av.time_base
    fps = {"Hopper-v5": 125, "ALE/SpaceInvaders-v5": 15}.get(env)
    fps = fps or gym.make(env).metadata["render_fps"]
    assert seconds == pytest.approx((1 + length // stride) * stride / fps, rel=0.1)
    assert frames[0].std() > 10
    assert np.abs(frames[-1] - frames[0]).max() > 30


@pytest.mark.parametrize(
    ("env", "file", "missing", "expected"),
    [
        ("CartPole-v1", "a.avi", None, r"\.mp4.*\.gif"),
        ("Clock-v0", "a.gif", None, "render_mode.*rgb_array"),
        ("CartPole-v1", "a.mp4", "av", r"\bav\b.*\[video\]"),
        ("CartPole-v1", "a.gif", "pygame", r"pygame.*\[video\]"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*render_mode")
def test_what_is_missing_is_named(env, file, missing, expected, monkeypatch):
    run, _ = fit(env, 2, **TINY)
    monkeypatch.setitem(sys.modules, missing or "nothing", None)
    with pytest.raises(lit_rl.InputError, match=expected):
        lit_rl.evaluate(run, 1, video=file)


class Screen(Clock):
    """Draws as highway-env and dm_control do, by what the variables say."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, render_mode=None):
        super().__init__(terminal=2)
        self.gl = os.environ.get("MUJOCO_GL")

    def render(self):
        if self.gl not in ("egl", "osmesa"):
            raise RuntimeError("an OpenGL platform library has not been loaded")
        return np.full((8, 8, 3), 0 if os.environ["SDL_VIDEODRIVER"] == "dummy" else 200, np.uint8)


@pytest.mark.skipif(NO_GL or sys.platform != "linux", reason="needs EGL")
def test_any_env_is_told_how_to_draw_without_a_display(monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    run, _ = fit(Screen, 2, **TINY)
    lit_rl.evaluate(run, 1, env=Screen, video="a.gif")
    assert np.array(Image.open("a.gif").convert("RGB")).min() == 200
    assert "SDL_VIDEODRIVER" not in os.environ
    monkeypatch.setenv("MUJOCO_GL", "glfw")
    with pytest.raises(lit_rl.InputError, match="MUJOCO_GL=egl"):
        lit_rl.evaluate(run, 1, env=Screen, video="a.gif")


@pytest.mark.parametrize(("name", "camera"), [("HalfCheetah-v5", 0), ("Reacher-v5", -1)])
def test_a_robot_that_runs_is_followed(name, camera):
    follow_the_robot(env := gym.make(name))
    assert env.unwrapped.mujoco_renderer.camera_id == camera
