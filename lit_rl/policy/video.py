"""One episode as an MP4 or a GIF, made without a display."""

import io
import re
from collections.abc import Iterator
from contextlib import closing, suppress
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image

from lit_rl.envs.commands import Command
from lit_rl.envs.recipe import EnvRecipe, NotGymnasium
from lit_rl.envs.single import SingleEnv, codecs_for
from lit_rl.policy.headless import GL_REMEDY, has_no_display
from lit_rl.policy.multi_agent_actor import Player
from lit_rl.utils.errors import InputError, first_line
from lit_rl.utils.extras import import_extra, install_hint
from lit_rl.utils.files import write_atomically
from lit_rl.utils.notices import log

MAX_FRAMES = 2000
_MOST_FPS = 50  # browsers slow down faster GIFs, so faster envs skip frames
_SHORTEST_SIDE = 200  # a smaller picture is magnified


def film(
    policy: Player,
    recipe: EnvRecipe,
    settings: list[Command],
    seed: int,
    max_steps: int,
    path: Path,
    greedy: bool,
) -> None:
    encode = _as_gif if path.suffix.lower() == ".gif" else _as_mp4
    try:
        env = recipe.overlaid({"render_mode": "rgb_array"}).make()
    except NotGymnasium:
        raise InputError("Video needs a single Gymnasium env. Give one with --env.") from None
    except InputError as error:
        raise InputError(f"Video needs render_mode rgb_array. {error}") from None
    with closing(env):
        if not {"camera_id", "camera_name", "default_camera_config"} & recipe.kwargs.keys():
            follow_the_robot(env)
        fps = env.metadata.get("render_fps") or 30
        stride = -int(-fps // _MOST_FPS)
        codecs = codecs_for(env.observation_space, env.action_space, recipe.ignore_keys)
        single = SingleEnv(env, 0, *codecs)
        for setting in settings:
            setting.apply(env)
        content = encode(_frames(policy, single, seed, max_steps, stride, greedy), fps / stride)
    write_atomically(path, content)


def follow_the_robot(env: gym.Env) -> None:
    """Use a MuJoCo model's tracking camera. A runner soon leaves Gymnasium's default view."""
    renderer = getattr(env.unwrapped, "mujoco_renderer", None)
    if renderer is not None and renderer.camera_id == -1:
        with suppress(KeyError):  # the model has none
            renderer.camera_id = renderer.model.camera("track").id


def _frames(
    policy: Player, env: SingleEnv, seed: int, max_steps: int, stride: int, greedy: bool
) -> Iterator[Image.Image]:
    env.reset(seed)
    policy.reset()
    yield _picture(env.env)
    for step in range(1, max_steps + 1):
        if step >= stride * MAX_FRAMES:
            log.warning(f"The video ends at its limit of {MAX_FRAMES:,} frames.")
            return
        sample = policy.choose_one(env.observation, greedy)
        ended = any(env.step(policy.actions.decode(sample[None])[0])[2:])
        if ended or step % stride == 0:
            yield _picture(env.env)
        if ended:
            return


def _picture(env: gym.Env) -> Image.Image:
    try:
        frame: Any = env.render()
    except gym.error.DependencyNotInstalled as error:
        hint = install_hint("pygame", "video") if "pygame" in str(error) else first_line(error)
        raise InputError(hint) from None
    except NotImplementedError:
        frame = None
    except Exception as error:
        if not (has_no_display() and re.search("OpenGL|EGL|GLFW|gladLoad|MUJOCO_GL", str(error))):
            raise
        raise InputError(f"The env can't draw: {first_line(error)}. {GL_REMEDY}") from None
    if np.ndim(frame) != 3 or frame.shape[2] not in (3, 4):
        raise InputError("For video, the env's render() must return an [height, width, 3] array")
    if frame.dtype.kind == "f" and frame.max() <= 1:
        frame = frame * 255
    picture = Image.fromarray(frame[..., :3].astype(np.uint8))
    scale = max(1, _SHORTEST_SIDE // min(picture.size))
    return picture.resize((picture.width * scale, picture.height * scale), Image.Resampling.NEAREST)


def _as_gif(frames: Iterator[Image.Image], fps: float) -> bytes:
    content = io.BytesIO()
    first, *rest = (frame.quantize(method=Image.Quantize.FASTOCTREE) for frame in frames)
    first.save(content, "GIF", save_all=True, append_images=rest, duration=1000 / fps, loop=0)
    return content.getvalue()


def _as_mp4(frames: Iterator[Image.Image], fps: float) -> bytes:
    av, content = import_extra("av", "video"), io.BytesIO()
    first = next(frames)
    with av.open(content, "w", format="mp4") as file:
        stream = file.add_stream("libx264", Fraction(fps).limit_denominator(100))
        stream.width, stream.height = (side + side % 2 for side in first.size)  # H.264 needs even
        stream.pix_fmt = "yuv420p"
        for frame in chain([first], frames):
            file.mux(stream.encode(av.VideoFrame.from_image(frame)))
        file.mux(stream.encode())
    return content.getvalue()
