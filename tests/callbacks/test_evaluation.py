import gymnasium as gym
import pytest

import lit_rl
from lit_rl.runs.checkpoint import read_checkpoint
from lit_rl.seeding import Stream, spawn_seed
from tests.helpers import assert_same_weights, fit, weights


def test_the_cadence_does_not_change_training():
    data = {"wrappers": ["tests.envs.GlobalNoise"]}
    runs = [fit(steps=640, eval_every=every, data=data)[0] for every in (0, 100, 300)]
    for run in runs[1:]:
        assert_same_weights(weights(run), weights(runs[0]))


def test_a_cadence_that_the_batch_does_not_divide_fires_every_time():
    run, _ = fit(
        "Clock-v0", 1100, eval_every=250, model={"rollout_steps": 10}, data={"num_envs": 6}
    )
    evaluated = [row["env_steps"] for row in run.metrics() if "eval_return_mean" in row]
    assert evaluated == [300, 540, 780, 1020, 1140]


def test_short_episodes_are_not_favoured():
    run, _ = fit("ShortOrLong-v0", data={"num_envs": 8})
    env, expected = gym.make("ShortOrLong-v0").unwrapped, []
    for episode in range(20):
        env.reset(seed=spawn_seed(0, Stream.SCORING, episode))
        expected.append(env.terminal)
    assert set(expected) == {10, 1000}
    assert lit_rl.evaluate(run, episodes=20)["lengths"] == expected


def test_an_endless_episode_stops_at_the_cap_and_says_so(notices):
    run, _ = fit("Endless-v0", eval_every=1000, eval_max_steps=50, eval_episodes=3)
    assert run.metrics()[-1]["eval_return_mean"] == 50
    assert "cut 3 of 3 episodes short at its cap of 50 steps" in notices.text
    assert lit_rl.evaluate(run, 1, max_steps=7)["lengths"] == [7]


def test_evaluation_has_its_own_env_arguments():
    data = {"env_kwargs": {"terminal": 2}, "eval_env_kwargs": {"terminal": 4}}
    run, _ = fit("Clock-v0", eval_every=1000, data=data)
    row = run.metrics()[-1]
    assert (row["return_mean"], row["eval_return_mean"]) == (2, 4)
    assert (row["info/time"], row["eval_info/time"]) == (2, 4)
    assert lit_rl.evaluate(run)["info"] == {"time": 4, "success": 1}


@pytest.mark.parametrize(("every", "column"), [(128, "eval_return_mean"), (0, "return_mean")])
def test_the_best_checkpoint_is_the_best_row(every, column):
    worse = lit_rl.Curriculum("g", {0: 0.0, 1024: 1000.0}, envs="both")
    run, _ = fit("Pendulum-v1", 2048, eval_every=every, eval_episodes=1, callbacks=[worse])
    best = max((row for row in run.metrics() if column in row), key=lambda row: row[column])
    assert read_checkpoint(run.best_checkpoint)["env_steps"] == best["env_steps"] < 2048
    assert_same_weights(
        lit_rl.load(run).state_dict(), lit_rl.load(run.best_checkpoint).state_dict()
    )
