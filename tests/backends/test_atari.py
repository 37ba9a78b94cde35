from contextlib import closing

import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import VectorEnv

import lit_rl
from lit_rl.envs.backends import Backend
from lit_rl.envs.recipe import EnvRecipe
from tests.helpers import Batches
from tests.quick_runs import quick_fit

SMALL_SCREEN = {"img_height": 36, "img_width": 36}


def test_the_native_path_equals_the_plain_one_and_rendering_changes_nothing():
    settings, rng = {"max_num_frames_per_episode": 600}, np.random.default_rng(0)
    recipe = EnvRecipe("ALE/Breakout-v5", settings)
    native = Backend().open(recipe, 2, cores=2)
    plain = Backend().open(recipe.overlaid({"render_mode": "rgb_array"}), 2, cores=1)
    with closing(native), closing(plain):
        assert (native.name, plain.name) == ("atari", "gymnasium")
        assert native.stacked_frames == plain.stacked_frames == 4
        latest = native.reset([1, 2])
        assert data_equivalence(latest, plain.reset([1, 2]), exact=True)
        ends = lives = 0
        for _ in range(170):
            actions = rng.integers(4, size=(2, 1)).astype(np.float32)
            ours, theirs = native.step(actions), plain.step(actions)
            for name in ("observation", "next_observation", "reward", "ends", "life_lost"):
                np.testing.assert_equal(getattr(ours, name), getattr(theirs, name))
            assert (
                ours.next_observation["observation"][:, :3] == latest["observation"][:, 1:]
            ).all()
            latest, ends, lives = (
                ours.observation,
                ends + len(ours.ends),
                lives + ours.life_lost.sum(),
            )
        assert ends >= 2
        assert lives >= 4


def paddle_in(row):
    """The brightest stretch between the walls, which the ball is too narrow to be."""
    width = len(row) // 12
    return np.convolve(row[width:-width].astype(int), np.ones(width), "same").argmax() / len(row)


def test_the_rendering_is_the_same_game_in_colour():
    with EnvRecipe("ALE/Breakout-v5", {"render_mode": "rgb_array"}).make() as env:
        env.reset(seed=0)
        paddles = []
        for action in [2] * 6 + [3] * 12:
            frames = env.step(action)[0]
            screen = env.render()
            paddles.append([paddle_in(frames[-1, 76]), paddle_in(screen[190, :, 0])])
    assert screen.shape == (210, 160, 3)
    assert np.ptp(paddles, axis=0).min() > 0.4
    assert np.abs(np.diff(paddles)).max() < 0.06


def test_learning_sees_clipped_rewards_and_lives_while_the_score_is_raw_and_whole():
    def play(**data):
        batches = Batches()
        model = {"learning_starts": 10**6, "rollout_steps": 300, "buffer_size": 2000}
        data |= {"num_envs": 1, "env_kwargs": {"frameskip": 12} | SMALL_SCREEN}
        keys = {"model": model, "data": data, "callbacks": [batches]}
        run, _ = quick_fit("ALE/SpaceInvaders-v5", 300, algorithm=lit_rl.DQN, **keys)
        return run.metrics()[-1], batches.seen[0]["next"], run.dir / "replay"

    raw_row, raw, _ = play()
    row, shaped, replay = play(clip_rewards=True, life_loss_terminals=True)
    assert torch.equal(shaped["observation"], raw["observation"])  # the game goes on
    assert torch.equal(shaped["reward"], raw["reward"].sign())
    assert raw["reward"].max() >= 10
    game_over = int(raw["done"].nonzero()[-1, 1]) + 1
    assert shaped["terminated"][0, :game_over].sum() == 3 * row["episodes"] > 0
    assert (
        row["return_mean"]
        == raw_row["return_mean"]
        == raw["reward"][0, :game_over].sum() / row["episodes"]
    )
    stored = sum(x.stat().st_size for x in replay.rglob("*") if x.is_file())
    assert 1 <= stored / (300 * 36 * 36) < 2  # a byte a pixel, and each frame of a stack once


def test_obs_type_gives_the_emulators_own_observations():
    with EnvRecipe("ALE/Pong-v5", {"obs_type": "ram"}).make() as env:
        assert env.observation_space.shape == (128,)


@pytest.mark.parametrize(
    ("env", "data", "expected"),
    [
        ("ALE/Pong-v5", {"env_kwargs": {"reward_clipping": True}}, "data.clip_rewards"),
        ("ALE/Pong-v5", {"env_kwargs": {"frame_skip": 2}}, "frame_skip.*frameskip"),
        (
            "ALE/Pong-v5",
            {"env_kwargs": {"repeat_action_probability": 25}},
            "repeat_action_probability",
        ),
        ("CartPole-v1", {"life_loss_terminals": True}, "life_loss_terminals.*lives"),
    ],
)
def test_a_bad_setting_is_named(env, data, expected):
    with pytest.raises(lit_rl.InputError, match=expected):
        quick_fit(env, data=data)


def test_other_vector_envs_do_not_inherit_the_emulators_autoreset_mode():
    Backend().open(EnvRecipe("ALE/Pong-v5"), 1, cores=1).close()
    assert "autoreset_mode" not in VectorEnv.metadata
