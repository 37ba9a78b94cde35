import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

import lit_rl
from lit_rl.policy.exporting.acting import inputs_of
from tests.helpers import Watched
from tests.space_envs import Legal


def play_games(policy, games=32):
    env, episodes = Legal("list"), []
    for _ in range(games):
        (observation, _), done, steps = env.reset(seed=next(SEEDS)), False, []
        while not done:
            action = policy.act(observation, greedy=False)
            following, reward, done, _, _ = env.step(action)
            steps.append(
                {"observation": observation, "action": action, "reward": reward, "done": done}
            )
            observation = following
        episodes.append(steps)
    return episodes


SEEDS = iter(range(10**9))
ENV = Legal("list")


def train(play, steps=1, **model):
    ppo = Watched(**{"lr": 3e-3, "epochs": 4} | model)
    source = lit_rl.RecordedEpisodes(play, ENV.observation_space, ENV.action_space)
    return lit_rl.Trainer(steps, accelerator="cpu", threads=1).fit(ppo, source), ppo


def step(action=2, reward=0, done=False, legal=(2, 5), **more):
    observation = {"state": 0, "legal_actions": legal}
    return {"observation": observation, "action": action, "reward": reward, "done": done, **more}


def test_a_game_is_learnt_from_the_users_own_loop():
    run, _ = train(play_games, 2000, gamma=0.5)
    assert run.metrics()[0]["return_mean"] < 0.8 < 0.95 < run.metrics()[-1]["return_mean"]
    assert lit_rl.load(run).act({"state": 1, "legal_actions": (3, 4, 5)}) == 4


def test_log_probabilities_and_returns_by_hand():
    cut = step(reward=8, next_observation={"state": 0, "legal_actions": ()})
    episodes = [[step(reward=1, legal=(2, 3, 4, 5)), step(reward=2, done=True)], [cut]]
    plain = {"advantages": {"gae_lambda": 1}, "normalize": {"value_targets": False}}
    run, ppo = train(lambda _: episodes, gamma=0.5, **plain)
    samples, _ = ppo.seen[0]
    assert samples.old_log_prob.tolist() == pytest.approx(
        [-math.log(n) for n in (4, 2, 2)], abs=0.02
    )
    assert samples.value_target.tolist() == pytest.approx(
        [2, 2, 8 + samples.old_value[0].item() / 2]
    )
    assert (run.metrics()[0]["env_steps"], run.metrics()[0]["return_mean"]) == (3, 5.5)


@pytest.mark.parametrize(
    ("episode", "message"),
    [
        ([step(), step(action=3, done=True)], "step 1: the action 3 is not legal"),
        ([step(action=99, done=True)], "step 0: the action 99 is not in"),
        ([step(done=True), step(done=True)], "step 0: it is done, but"),
        ([step()], "step 0: the last step must be done"),
        ([step(reward=math.nan, done=True)], "reward is NaN"),
        ([(0, (2, 5), 2, 0, True)], "list of dicts"),
        ([], "no steps"),
    ],
)
def test_a_bad_episode_is_named(episode, message):
    with pytest.raises(lit_rl.InputError, match=message):
        train(lambda _: [episode])


def test_the_old_log_probability_is_that_of_the_recorded_action():
    def play(policy):
        torch.nn.init.normal_(policy.network.action_head.query.bias, std=2)
        draws = [policy.act(step()["observation"], greedy=False) for _ in range(1000)]
        shares.extend(draws.count(action) / 1000 for action in (5, 2))
        return [[step(action=5), step(action=2, done=True)]]

    shares = []
    samples, _ = train(play)[1].seen[0]
    assert abs(shares[0] - 0.5) > 0.1
    assert samples.old_log_prob.exp().tolist() == pytest.approx(shares, abs=0.05)


def test_greedy_play_is_refused():
    with pytest.raises(lit_rl.InputError, match="greedy=False"):
        train(lambda policy: [[step(action=policy.act(step()["observation"]), done=True)]])


def test_a_box_action_is_learnt_from_as_it_was_drawn_and_not_as_it_was_clipped():
    def play(policy):
        actions.extend(policy.act(0, greedy=False) for _ in range(200))
        actions.append({"push": np.float32([13]), "gear": 2})  # one of the user's own
        return [[{"observation": 0, "action": x, "reward": 0, "done": True}] for x in actions]

    actions, ppo = [], Watched(network={"log_std_init": 0})
    space = spaces.Dict(push=spaces.Box(10, 14), gear=spaces.Discrete(2, start=1))
    source = lit_rl.RecordedEpisodes(play, spaces.Discrete(2), space)
    lit_rl.Trainer(1, accelerator="cpu", threads=1).fit(ppo, source)
    learnt = ppo.seen[0][0].action
    assert (learnt[:, 0].abs() > 1).float().mean() == pytest.approx(0.32, abs=0.1)
    played = [[x["push"].item(), x["gear"]] for x in actions]
    decoded = torch.stack([12 + 2 * learnt[:, 0].clamp(-1, 1), learnt[:, 1] + 1], 1)
    torch.testing.assert_close(decoded, torch.tensor(played))


def test_dqn_learns_from_recorded_episodes_too():
    dqn = lit_rl.DQN(
        lr=3e-3, gamma=0.5, hidden_sizes=[32], learning_starts=100, updates_per_step=0.1
    )
    source = lit_rl.RecordedEpisodes(play_games, ENV.observation_space, ENV.action_space)
    run = lit_rl.Trainer(1500, accelerator="cpu", threads=1).fit(dqn, source)
    assert run.metrics()[-1]["return_mean"] > 0.95


def test_a_loop_that_masks_some_steps_exports_a_mask_input_and_acts_without_one():
    def play(policy):
        free = {"observation": 0, "action": policy.act(0, greedy=False), "reward": 0, "done": False}
        return [[free, free | {"action": 1, "action_mask": [0, 1], "done": True}]]

    source = lit_rl.RecordedEpisodes(play, spaces.Discrete(2), spaces.Discrete(2))
    run = lit_rl.Trainer(4, accelerator="cpu", threads=1).fit(lit_rl.PPO(), source)
    assert "action_mask" in inputs_of(policy := lit_rl.load(run))
    assert policy.act(0) in (0, 1)


def test_a_loop_that_acts_greedily_on_a_batch_is_refused():
    def play(policy):
        (action,) = policy.act_batch(np.zeros(1, np.int64))
        return [[{"observation": 0, "action": action, "reward": 0, "done": True}]]

    source = lit_rl.RecordedEpisodes(play, spaces.Discrete(2), spaces.Discrete(2))
    with pytest.raises(lit_rl.InputError, match="needs sampled actions"):
        lit_rl.Trainer(4, accelerator="cpu", threads=1).fit(lit_rl.PPO(), source)
